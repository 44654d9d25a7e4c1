"""Gemma 2: GeGLU, `1 + weight` norms on both sides of each part, windows in every other layer, soft caps."""

from typing import Any

from shunter.layers.models.families import keys, windows
from shunter.layers.models.families.family import Family, Fields, Settings


class Gemma2(Family):
    model_type = "gemma2"
    architectures = ("Gemma2ForCausalLM", "Gemma2Model")
    settings = {
        **Family.settings,
        **windows.SETTINGS,
        "attention_bias": keys.switch,
        "query_pre_attn_scalar": keys.count,
        "attn_logit_softcapping": keys.Nullable(keys.number),
        "final_logit_softcapping": keys.Nullable(keys.number),
        "use_bidirectional_attention": keys.one_of(False),
    }
    copied = Family.copied | {
        "qkv_bias": "attention_bias",
        "output_bias": "attention_bias",
        "attention_cap": "attn_logit_softcapping",
        "logit_cap": "final_logit_softcapping",
    }
    fixed = {"norms": "both", "zero_centered_norms": True}
    activation_key = "hidden_activation"
    modules = {
        "attention_output_norm": "post_attention_layernorm",
        "post_attention_layernorm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    }

    def read(self, theirs: Any, content: Settings) -> Fields:
        return {
            **super().read(theirs, content),
            **windows.read(theirs),
            "embedding_scale": theirs.hidden_size**0.5,
            "attention_scale": theirs.query_pre_attn_scalar**-0.5,
        }

    def write(self, config: Any) -> Settings:
        written = super().write(config) | windows.write(config)
        # `transformers` builds a window's mask even where no layer has one.
        written["sliding_window"] = written["sliding_window"] or config.max_length
        scalar = round(config.attention_scale**-2) if config.attention_scale else config.head_dim
        return written | {"query_pre_attn_scalar": scalar}
