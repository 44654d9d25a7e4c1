"""Translates between a Hugging Face `config.json` and the fields of `LlamaConfig`."""

from __future__ import annotations

import difflib
import os
from typing import TYPE_CHECKING, Any

from shunter.layers.llama import hub
from shunter.layers.llama.json_file import BadKey, JsonFile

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
_SETTINGS = (
    *(theirs for _, theirs, _ in _NUMBERS),
    *_SUPPORTED,
    *(
        "num_key_value_heads",
        "head_dim",
        "tie_word_embeddings",
        "rope_theta",
        "rope_scaling",
        "rope_parameters",
    ),
)


def read(source: str | os.PathLike[str], config_class: type[LlamaConfig]) -> LlamaConfig:
    """Reads the `config.json` of a folder or hub id."""
    file = JsonFile.open(hub.file_in(hub.locate(source, hub.CONFIG), "config.json"))
    content = file.parse()
    try:
        return config_class(**_fields(content))
    except ValueError as error:
        raise file.explain(error) from None


def write(config: LlamaConfig, dtype: str) -> dict[str, Any]:
    """Returns the content of `config.json`, in the spelling that both `transformers` 4 and 5 read."""
    scaling = config.rope_scaling and dict(
        zip(_SCALING, config.rope_scaling, strict=True), rope_type="llama3"
    )
    ends = [config.eos_token_id, *config.other_eos_token_ids]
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
        "eos_token_id": ends if len(ends) > 1 else ends[0],
        "torch_dtype": dtype,
    }


def _fields(written: dict[str, Any]) -> dict[str, Any]:
    content = _without_nulls(written)
    _check_architecture(content)
    _check_spelling(written, _SETTINGS)
    rope = _rotary_settings(content)
    for name, supported in _SUPPORTED.items():
        for value in (group[name] for group in (content, rope) if name in group):
            if value not in supported:
                instead = f"{name}={supported[0]!r}" if supported else f"no {name}"
                shown = name if isinstance(value, dict) else f"{name}={value!r}"
                raise BadKey(name, f"{shown} is not supported. Choose a checkpoint with {instead}.")
    if not isinstance(tied := content.get("tie_word_embeddings", False), bool):
        raise BadKey("tie_word_embeddings", f"tie_word_embeddings must be true or false, and is {tied!r}.")

    fields = {ours: _number(content, theirs, default) for ours, theirs, default in _NUMBERS}
    starts, ends = _token_ids(content, "bos_token_id"), _token_ids(content, "eos_token_id")
    return fields | {
        "kv_heads": _number(content, "num_key_value_heads", fields["heads"]),
        "head_dim": _number(content, "head_dim", fields["features"] // fields["heads"]),
        "tied": tied,
        "rope_theta": _number(content | rope, "rope_theta", 10000.0),
        "rope_scaling": _rope_scaling(rope, fields["max_length"]),
        "bos_token_id": next(iter(starts), None),
        "eos_token_id": next(iter(ends), None),
        "other_eos_token_ids": ends[1:],
    }


def _check_architecture(content: dict[str, Any]) -> None:
    kind, architectures = content.get("model_type"), content.get("architectures", [])
    names = architectures if isinstance(architectures, list) else [architectures]
    others = [name for name in names if str(name).lower() not in ("llamaforcausallm", "llamamodel")]
    if kind not in ("llama", None) or others or not (kind or names):
        found = " ".join(map(str, [*others, f"(model_type {kind!r})"]))
        raise BadKey(
            "architectures" if others else "model_type",
            f"the architecture {found} is not supported. Choose a LlamaForCausalLM checkpoint.",
        )


def _check_spelling(content: dict[str, Any], settings: tuple[str, ...]) -> None:
    """Unknown keys are common and harmless, unless one is a misspelt setting, whose default would be used."""
    absent = [name for name in settings if name not in content]
    for key in (key for key in content if key not in settings):
        if meant := difflib.get_close_matches(key.strip().lower(), absent, n=1, cutoff=0.85):
            raise BadKey(key, f"there is no setting {key!r}. Did you mean {meant[0]!r}?")


def _rotary_settings(content: dict[str, Any]) -> dict[str, Any]:
    # As in `transformers` 5, the older name wins.
    name = "rope_scaling" if content.get("rope_scaling") else "rope_parameters"
    if not isinstance(rope := content.get(name, {}), dict):
        raise BadKey(name, f"{name} must be a JSON object, and is {rope!r}.")
    _check_spelling(rope, (*_SCALING, "rope_type", "rope_theta"))
    # As there, the first training length is overridden from outside the object.
    return _without_nulls(rope) | {name: content[name] for name in _SCALING[3:] if name in content}


def _rope_scaling(rope: dict[str, Any], max_length: int) -> tuple[float, ...] | None:
    key = "rope_type" if "rope_type" in rope else "type"
    if (kind := rope.get(key, "default")) == "default":
        return None
    if kind != "llama3":
        raise BadKey(key, f"rope_type={kind!r} is not supported. Choose a checkpoint with 'llama3' or none.")
    if missing := [name for name in _SCALING[:3] if name not in rope]:
        raise BadKey(key, f"the 'llama3' rotary scaling lacks {', '.join(missing)}. Add it.")
    factor, low, high = (_number(rope, name, 1.0) for name in _SCALING[:3])
    if high < low:
        raise BadKey("high_freq_factor", f"high_freq_factor is {high}, and must be at least {low}.")
    return factor, low, high, _number(rope, _SCALING[3], max_length)


def _number(content: dict[str, Any], name: str, default: float) -> Any:
    """The value as the type of `default`, since tools write both 2048.0 and 10000 for either."""
    value, kind = content.get(name, default), type(default)
    if type(value) not in (int, float) or not 0 < value < 2**53 or kind(value) != value:
        wanted = "integer" if kind is int else "number"
        raise BadKey(name, f"{name} must be a positive {wanted}, and is {value!r}.")
    return kind(value)


def _token_ids(content: dict[str, Any], name: str) -> list[int]:
    given = content.get(name, [])
    ids = given if isinstance(given, list) else [given]
    if not all(type(one) in (int, float) and one.is_integer() for one in ids):
        raise BadKey(name, f"{name} must be an integer or a list of them, and is {given!r}.")
    return [int(one) for one in ids]


def _without_nulls(content: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in content.items() if value is not None}
