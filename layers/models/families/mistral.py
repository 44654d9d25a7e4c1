"""Mistral: Llama with a sliding window, in every layer or in those that `layer_types` names."""

from typing import Any

from shunter.layers.models.families import windows
from shunter.layers.models.families.family import Family, Fields, Settings


class Mistral(Family):
    model_type = "mistral"
    architectures = ("MistralForCausalLM", "MistralModel")
    settings = Family.settings | windows.SETTINGS

    def read(self, theirs: Any, content: Settings) -> Fields:
        return super().read(theirs, content) | windows.read(theirs)

    def write(self, config: Any) -> Settings:
        written = windows.write(config)
        if len(set(written["layer_types"])) == 1:
            del written["layer_types"]  # With it, `transformers` takes the model for a Ministral.
        return super().write(config) | written
