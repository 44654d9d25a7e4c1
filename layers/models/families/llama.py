"""Llama 2 and 3, and the many models that share their shape, such as SmolLM2."""

from shunter.layers.models.families import keys
from shunter.layers.models.families.family import Family, Settings

BIAS_SETTINGS = {"attention_bias": keys.switch, "mlp_bias": keys.switch}
BIASES = {"qkv_bias": "attention_bias", "output_bias": "attention_bias", "mlp_bias": "mlp_bias"}

_LLAMA_3 = {"vocab_size": 128256, "kv_heads": 8, "rope_theta": 500000.0, "max_length": 131072}


class Llama(Family):
    model_type = "llama"
    architectures = ("LlamaForCausalLM", "LlamaModel")
    # `transformers` would pass over a window, and the model may have been trained with it.
    settings = Family.settings | BIAS_SETTINGS | {"sliding_window": keys.absent}
    copied = Family.copied | BIASES
    presets = {
        "tiny": {
            "vocab_size": 256, "features": 128, "layers": 2, "heads": 4, "kv_heads": 2, "head_dim": 64,
            "hidden_features": 384, "tied": True,
        },
        "llama-1b": {
            **_LLAMA_3, "features": 2048, "layers": 16, "heads": 32, "head_dim": 64,
            "hidden_features": 8192, "tied": True, "rope_scaling": (32.0, 1.0, 4.0, 8192),
        },
        "llama-3b": {
            **_LLAMA_3, "features": 3072, "layers": 28, "heads": 24, "head_dim": 128,
            "hidden_features": 8192, "tied": True, "rope_scaling": (32.0, 1.0, 4.0, 8192),
        },
        "llama-8b": {
            **_LLAMA_3, "features": 4096, "layers": 32, "heads": 32, "head_dim": 128,
            "hidden_features": 14336, "tied": False, "rope_scaling": (8.0, 1.0, 4.0, 8192),
        },
    }  # fmt: skip

    def prepare(self, content: Settings) -> Settings:
        switched_off = content.get("use_sliding_window") is False and "sliding_window" in content
        return content | {"sliding_window": None} if switched_off else content
