"""Translates between a Hugging Face `config.json` and the fields of `LlamaConfig`."""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING, Any

from shunter.layers.llama import hub

if TYPE_CHECKING:
    from shunter.layers.llama.config import LlamaConfig

# Our name, theirs, and the default in `transformers`, which leaves defaults out of some files it writes.
_NUMBERS = (
    ("vocab_size", "vocab_size", 32000),
    ("features", "hidden_size", 4096),
    ("layers", "num_hidden_layers", 32),
    ("heads", "num_attention_heads", 32),
    ("hidden_features", "intermediate_size", 11008),
    ("max_length", "max_position_embeddings", 2048),
    ("epsilon", "rms_norm_eps", 1e-6),
)
_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")

# Options that change the mathematics, with the values that this model implements.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "attention_dropout": (0.0,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1.0,),
    "rope_interleaved": (False,),
    "sliding_window": (),
    "quantization_config": (),
    "auto_map": (),
}


def read(source: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns the arguments of `LlamaConfig` for a folder or hub id."""
    content = hub.read_json(hub.locate(source, hub.CONFIG) / "config.json")
    try:
        return _fields(_without_nulls(content))
    except ValueError as error:
        raise ValueError(f"Cannot load {os.fspath(source)}: {error}") from None


def write(config: LlamaConfig, dtype: str) -> dict[str, Any]:
    """Returns the content of `config.json`, in the spelling that both `transformers` 4 and 5 read."""
    scaling = config.rope_scaling and dict(
        zip(_SCALING, config.rope_scaling, strict=True), rope_type="llama3"
    )
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **{theirs: getattr(config, ours) for ours, theirs, _ in _NUMBERS},
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "hidden_act": "silu",
        "tie_word_embeddings": config.tied,
        "rope_theta": config.rope_theta,
        "rope_scaling": scaling,
        "bos_token_id": config.bos_token_id,
        "eos_token_id": config.eos_token_id,
        "torch_dtype": dtype,
    }


def _fields(content: dict[str, Any]) -> dict[str, Any]:
    _check_architecture(content)
    rope = content.get("rope_scaling") or content.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise ValueError(f"its rotary settings must be a JSON object, and are {rope!r}.")
    rope = _without_nulls(rope)
    for name, supported in _SUPPORTED.items():
        for value in (group[name] for group in (content, rope) if name in group):
            if value not in supported:
                instead = f"{name}={supported[0]!r}" if supported else f"no {name}"
                shown = name if isinstance(value, dict) else f"{name}={value!r}"
                raise ValueError(f"{shown} is not supported. Choose a checkpoint with {instead}.")

    fields = {ours: _number(content, theirs, default) for ours, theirs, default in _NUMBERS}
    return fields | {
        "kv_heads": _number(content, "num_key_value_heads", fields["heads"]),
        "head_dim": _number(content, "head_dim", fields["features"] // fields["heads"]),
        "tied": bool(content.get("tie_word_embeddings", False)),
        "rope_theta": _number(content | rope, "rope_theta", 10000.0),
        "rope_scaling": _rope_scaling(rope, fields["max_length"]),
        "bos_token_id": _first(content.get("bos_token_id")),
        "eos_token_id": _first(content.get("eos_token_id")),
    }


def _check_architecture(content: dict[str, Any]) -> None:
    kind, architectures = content.get("model_type"), content.get("architectures", [])
    names = [architectures] if isinstance(architectures, str) else list(architectures)
    others = [name for name in names if str(name).lower() not in ("llamaforcausallm", "llamamodel")]
    if kind not in ("llama", None) or others or not (kind or names):
        found = " ".join(map(str, [*others, f"(model_type {kind!r})"]))
        raise ValueError(f"the architecture {found} is not supported. Choose a LlamaForCausalLM checkpoint.")


def _rope_scaling(rope: dict[str, Any], max_length: int) -> tuple[float, ...] | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    if kind != "llama3":
        raise ValueError(f"rope_type={kind!r} is not supported. Choose a checkpoint with 'llama3' or none.")
    if missing := [name for name in _SCALING[:3] if name not in rope]:
        raise ValueError(f"its 'llama3' rotary scaling lacks {', '.join(missing)}. Add it to config.json.")
    return (*(_number(rope, name, 1.0) for name in _SCALING[:3]), _number(rope, _SCALING[3], max_length))


def _number(content: dict[str, Any], name: str, default: float) -> Any:
    """The value as the type of `default`, since tools write both 2048.0 and 10000 for either."""
    value, kind = content.get(name, default), type(default)
    if type(value) not in (int, float) or not 0 < value < math.inf or kind(value) != value:
        wanted = "integer" if kind is int else "number"
        raise ValueError(f"{name} must be a positive {wanted}, and is {value!r}. Mend config.json.")
    return kind(value)


def _first(token_ids: int | list[int] | None) -> int | None:
    return next(iter(token_ids), None) if isinstance(token_ids, list) else token_ids


def _without_nulls(content: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in content.items() if value is not None}
