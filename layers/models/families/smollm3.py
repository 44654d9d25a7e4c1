"""SmolLM3: Llama with no RoPE in some layers, which may then have a window."""

from typing import Any

from shunter.layers.models.families import keys, llama, windows
from shunter.layers.models.families.family import Family, Fields, Settings


class SmolLM3(Family):
    model_type = "smollm3"
    architectures = ("SmolLM3ForCausalLM", "SmolLM3Model")
    settings = {
        **Family.settings,
        **llama.BIAS_SETTINGS,
        **windows.SETTINGS,
        "use_sliding_window": keys.switch,
        "no_rope_layers": keys.list_of(keys.one_of(0, 1)),  # Despite its name, 1 is a layer with RoPE.
        "no_rope_layer_interval": keys.count,
    }
    copied = Family.copied | llama.BIASES
    rope_theta = 2000000.0

    def read(self, theirs: Any, content: Settings) -> Fields:
        if len(theirs.no_rope_layers) < theirs.num_hidden_layers:
            raise keys.BadKey("no_rope_layers", "no_rope_layers must have an entry for every layer.")
        turned = tuple(map(bool, theirs.no_rope_layers))
        return super().read(theirs, content) | windows.read(theirs) | {"rope_layers": turned}

    def write(self, config: Any) -> Settings:
        return {
            **super().write(config),
            **windows.write(config),
            "use_sliding_window": any(config.windows),
            "no_rope_layers": [int(config.has_rope(layer)) for layer in range(config.layers)],
        }
