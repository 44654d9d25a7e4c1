"""Qwen2 and Qwen2.5: biases on the queries, keys and values, and a window from some layer on."""

from typing import Any

from shunter.layers.models.families import keys, windows
from shunter.layers.models.families.family import Family, Fields, Settings


class Qwen2(Family):
    model_type = "qwen2"
    architectures = ("Qwen2ForCausalLM", "Qwen2Model")
    settings = Family.settings | windows.SETTINGS | {"use_sliding_window": keys.switch}
    settings |= {"max_window_layers": keys.index}
    fixed = {"qkv_bias": True}

    def read(self, theirs: Any, content: Settings) -> Fields:
        return super().read(theirs, content) | windows.read(theirs)

    def write(self, config: Any) -> Settings:
        return super().write(config) | windows.write(config) | {"use_sliding_window": any(config.windows)}
