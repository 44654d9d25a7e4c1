"""Phi-3, Phi-3.5 and Phi-4: stacked projections, LongRoPE, and RoPE on a part of each head."""

from typing import Any

from shunter.layers.models.families import keys
from shunter.layers.models.families.family import Family, Fields, Settings
from shunter.layers.models.families.rope_scaling import FIRST_LENGTH


class Phi3(Family):
    model_type = "phi3"
    architectures = ("Phi3ForCausalLM", "Phi3Model")
    settings = Family.settings | {
        "sliding_window": keys.Nullable(keys.count),
        "partial_rotary_factor": keys.number,
        "resid_pdrop": keys.no_dropout,
        "embd_pdrop": keys.no_dropout,
    }
    modules = {
        **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
        **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    }

    def prepare(self, content: Settings) -> Settings:
        # The published checkpoints still name the code that they needed before `transformers` had it.
        return {key: value for key, value in content.items() if key != "auto_map"}

    def rope(self, content: Settings) -> Settings:
        rope = super().rope(content | {FIRST_LENGTH: content.get(FIRST_LENGTH) or 4096})
        key = "rope_type" if "rope_type" in rope else "type"
        # The other two are older names of LongRoPE.
        name = keys.one_of("default", "longrope", "su", "yarn")(key, rope.get(key, "default"))
        return rope | {key: name if name == "default" else "longrope"}

    def read(self, theirs: Any, content: Settings) -> Fields:
        fields = super().read(theirs, content)
        turned = int(fields["head_dim"] * self.rope(content).get("partial_rotary_factor", 1))
        return fields | {
            "windows": (theirs.sliding_window,),
            "rope_dim": None if turned == fields["head_dim"] else turned,
        }

    def write(self, config: Any) -> Settings:
        written = super().write(config)
        if scaling := written["rope_scaling"]:
            written[FIRST_LENGTH], scaling["type"] = scaling.pop(FIRST_LENGTH, None), scaling.pop("rope_type")
        return written | {
            "sliding_window": config.windows[0],
            "partial_rotary_factor": (config.rope_dim or config.head_dim) / config.head_dim,
        }
