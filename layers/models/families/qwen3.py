"""Qwen3: Qwen2 with a norm on each head's queries and keys in place of the biases."""

from shunter.layers.models.families import keys
from shunter.layers.models.families.qwen2 import Qwen2

_QWEN_3 = {
    "vocab_size": 151936, "kv_heads": 8, "head_dim": 128, "epsilon": 1e-6, "rope_theta": 1000000.0,
    "max_length": 40960,
}  # fmt: skip


class Qwen3(Qwen2):
    model_type = "qwen3"
    architectures = ("Qwen3ForCausalLM", "Qwen3Model")
    settings = Qwen2.settings | {"attention_bias": keys.switch}
    copied = Qwen2.copied | {"qkv_bias": "attention_bias", "output_bias": "attention_bias"}
    fixed = {"qk_norm": "head"}
    presets = {
        "qwen3-0.6b": {**_QWEN_3, "features": 1024, "layers": 28, "heads": 16, "hidden_features": 3072},
        "qwen3-1.7b": {**_QWEN_3, "features": 2048, "layers": 28, "heads": 16, "hidden_features": 6144},
        "qwen3-8b": {
            **_QWEN_3, "features": 4096, "layers": 36, "heads": 32, "hidden_features": 12288, "tied": False,
        },
    }  # fmt: skip
