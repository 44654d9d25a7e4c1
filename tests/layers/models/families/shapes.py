"""The config.json of a small model of each family, with all that is special about it switched on."""

import json

from shunter import DecoderConfig

_SIZES = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64, "rope_theta": 100.0,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 4,
}  # fmt: skip
_WINDOW = {"sliding_window": 5}
_GEMMA = _WINDOW | {"head_dim": 8, "query_pre_attn_scalar": 3}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "beta_fast": 2}
# Of the documents in the tests, some are within LongRoPE's first length and some beyond it.
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 3.0, 5.0]}
_SPECIAL = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": _WINDOW,
    "qwen2": _WINDOW | {"use_sliding_window": True, "max_window_layers": 1, "rope_scaling": _YARN},
    "qwen3": {"head_dim": 8, "tie_word_embeddings": True},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA
    | {
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 7.0,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    "phi3": _WINDOW
    | {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 8, "rope_scaling": _LONGROPE},
    "olmo2": {},
    "smollm3": _WINDOW | {"no_rope_layer_interval": 2, "use_sliding_window": True},
    "granite": {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.6,
        "residual_multiplier": 0.22,
        "logits_scaling": 1.5,
    },
}
SMALL = {family: {"model_type": family} | _SIZES | special for family, special in _SPECIAL.items()}
_VISION = {
    "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1,
    "image_size": 4, "patch_size": 2,
}  # fmt: skip
WITH_IMAGES = {
    "model_type": "gemma3",
    "text_config": SMALL["gemma3_text"],
    "vision_config": _VISION,
    "mm_tokens_per_image": 4,
}


def read(folder, settings):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    return DecoderConfig.from_pretrained(folder)
