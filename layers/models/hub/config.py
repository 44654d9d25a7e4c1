"""Translates between a Hugging Face `config.json` and the fields of `LlamaConfig`."""

from __future__ import annotations

import copy
import dataclasses
import difflib
import logging
import os
import re
from collections.abc import Callable
from typing import Any, Protocol

from shunter.layers.models.hub import files as hub_files
from shunter.layers.models.hub import library as hub_library


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(Protocol):
    """What this folder reads from a model's config, besides the numbers that `_NUMBERS` names."""

    vocab_size: int
    tied: bool
    rope_theta: float
    rope_scaling: tuple[float, ...] | None
    bos_token_id: int | None
    eos_token_id: int | None
    other_eos_token_ids: tuple[int, ...]
    pad_token_id: int | None


# Our name, the one in `transformers`, and the type.
_NUMBERS = (
    ("vocab_size", "vocab_size", int),
    ("features", "hidden_size", int),
    ("layers", "num_hidden_layers", int),
    ("heads", "num_attention_heads", int),
    ("kv_heads", "num_key_value_heads", int),
    ("head_dim", "head_dim", int),
    ("hidden_features", "intermediate_size", int),
    ("max_length", "max_position_embeddings", int),
    ("epsilon", "rms_norm_eps", float),
)
_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")

# Options that change the mathematics, with the values that this model implements.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "attention_dropout": (0.0,),
    "is_causal": (True,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1.0,),
    "rope_interleaved": (False,),
    "sliding_window": (),
    "per_layer_config": (),
    "quantization_config": (),
    "auto_map": (),
    "configuration_files": (),
    "transformers_weights": hub_files.WEIGHTS,
}
_SWITCHES = ("tie_word_embeddings", "use_sliding_window")
_SETTINGS = (
    *(theirs for _, theirs, _ in _NUMBERS),
    *_SUPPORTED,
    *_SWITCHES,
    *("rope_theta", "rope_scaling", "rope_parameters"),
)


class BadKey(ValueError):
    """A fault in the value of `key`, whose line `read` then names."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def read[Config](source: str | os.PathLike[str], config_class: Callable[..., Config]) -> Config:
    """Reads the `config.json` of a folder or hub id."""
    path = hub_files.file_in(hub_files.locate(source, hub_files.CONFIG), "config.json")
    text = hub_files.read_text(path)
    try:
        fields = _fields(hub_files.parse(path, text, object_pairs_hook=_unambiguous))
    except BadKey as error:
        starts = [found.start() for found in re.finditer(rf'"{re.escape(error.key)}"\s*:', text)]
        line = f", line {hub_files.line_after(text[: starts[-1]])}" if starts else ""
        raise ValueError(f"{path}{line}: {error}") from None
    try:
        return config_class(**fields)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def write(config: ModelConfig, dtype: str) -> dict[str, Any]:
    """Returns the content of `config.json`, in the spelling that both `transformers` 4 and 5 read."""
    scaling = None
    if config.rope_scaling is not None:
        *factors, length = config.rope_scaling
        scaling = dict(zip(_SCALING, [*map(float, factors), int(length)], strict=True), rope_type="llama3")
    ends = [config.eos_token_id, *config.other_eos_token_ids]
    content = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **{theirs: kind(getattr(config, ours)) for ours, theirs, kind in _NUMBERS},
        "hidden_act": "silu",
        "tie_word_embeddings": bool(config.tied),
        "rope_theta": float(config.rope_theta),
        "rope_scaling": scaling,
        "bos_token_id": config.bos_token_id,
        "eos_token_id": ends if len(ends) > 1 else ends[0],
        "pad_token_id": config.pad_token_id,
        "torch_dtype": dtype,
    }
    try:
        _their_config(content)
    except BadKey as error:
        logging.getLogger("shunter").warning(
            "The model is written, but %s. Load it with shunter, or with transformers 4.57.", error
        )
    with hub_library.transformers() as library:
        # Without a version, it warns of a fault in Mistral's tokenizer for any large vocabulary.
        return content | {"transformers_version": library.__version__}


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content and content[key] != value:
            raise BadKey(key, f"{key} is given twice, as {content[key]!r} and as {value!r}. Remove one.")
        content[key] = value
    return content


def _their_config(content: dict[str, Any]) -> Any:
    with hub_library.transformers() as library:
        try:
            # The weights say what their dtype is, and only torch could check this name for it.
            return library.LlamaConfig.from_dict(
                copy.deepcopy(content) | {"dtype": None, "torch_dtype": None}
            )
        except Exception as error:
            cause = hub_library.cause(error)
            raise BadKey(
                next((word for word in re.findall(r"\w+", cause) if word in content), ""),
                f"transformers {library.__version__} refuses its config ({cause})",
            ) from None


def _fields(written: dict[str, Any]) -> dict[str, Any]:
    """`transformers` fills in what is left out. The checks are ours, since version 4 makes next to none."""
    content = _without_nulls(written)
    _check_architecture(content)
    _check_spelling(written, _SETTINGS)
    rope = _rotary_settings(content)
    _check_options(content, rope)
    content |= {name: _number(content, name, kind) for _, name, kind in _NUMBERS if name in content}
    # Its defaults for these are Llama 2's, which are ordinary tokens to any other tokenizer.
    starts, ends, pads = (_take_token_ids(content, f"{name}_token_id") for name in ("bos", "eos", "pad"))
    # Version 5 also refuses what changes no result, such as `"initializer_range": 1`, so that is left out.
    used = {name: content[name] for name in (*(row[1] for row in _NUMBERS), _SWITCHES[0]) if name in content}
    # The same goes for heads that do not divide the features.
    if features := used.get("hidden_size"):
        used["hidden_size"] -= features % used.get("num_attention_heads", 32)
    theirs = _their_config(used | {"rope_scaling": rope, "rope_parameters": None})
    rope = theirs.rope_scaling
    return {ours: getattr(theirs, name) for ours, name, _ in _NUMBERS} | {
        "features": features or theirs.hidden_size,
        "tied": theirs.tie_word_embeddings,
        "rope_theta": rope.get("rope_theta") or theirs.rope_theta,
        "rope_scaling": [rope[name] for name in _SCALING] if rope["rope_type"] == "llama3" else None,
        "bos_token_id": next(iter(starts), None),
        "eos_token_id": next(iter(ends), None),
        "other_eos_token_ids": ends[1:],
        "pad_token_id": next((pad for pad in pads if 0 <= pad < theirs.vocab_size), None),
    }


def _check_options(content: dict[str, Any], rope: dict[str, Any]) -> None:
    for name in _SWITCHES:
        if not isinstance(content.get(name, False), bool):
            raise BadKey(name, f"{name} must be true or false, and is {content[name]!r}.")
    switched_off = () if content.get("use_sliding_window", True) else ("sliding_window",)
    for name, supported in _SUPPORTED.items():
        for value in (group[name] for group in (content, rope) if name in group):
            if value not in supported and name not in switched_off:
                instead = f"{name}={supported[0]!r}" if supported else f"no {name}"
                shown = name if isinstance(value, dict) else f"{name}={value!r}"
                raise BadKey(name, f"{shown} is not supported. Choose a checkpoint with {instead}.")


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
        name = key.strip().lower()
        # A key with a word more, such as `moe_intermediate_size`, is another setting and no slip.
        others = [other for other in absent if not set(other.split("_")) < set(name.split("_"))]
        if meant := difflib.get_close_matches(name, others, n=1, cutoff=0.85):
            raise BadKey(key, f"there is no setting {key!r}. Did you mean {meant[0]!r}?")


def _rotary_settings(content: dict[str, Any]) -> dict[str, Any]:
    """One `rope_scaling` object, since version 4 ignores `rope_parameters`. As in 5, the older name wins."""
    name = "rope_scaling" if content.get("rope_scaling") else "rope_parameters"
    if not isinstance(rope := content.get(name, {}), dict) or dict in map(type, rope.values()):
        raise BadKey(name, f"{name} must be one JSON object of settings, and is {rope!r}.")
    _check_spelling(rope, (*_SCALING, "rope_type", "rope_theta"))
    outer = {name: content[name] for name in ("rope_theta", _SCALING[3]) if name in content}
    # The first training length outside the object overrides the one inside, and the base is the other way.
    rope = outer | _without_nulls(rope) | {name: outer[name] for name in _SCALING[3:] if name in outer}
    key = "rope_type" if "rope_type" in rope else "type"
    if (kind := rope.pop(key, "default")) not in ("default", "llama3"):
        raise BadKey(key, f"rope_type={kind!r} is not supported. Choose a checkpoint with 'llama3' or none.")
    numbers: dict[str, type] = {"rope_theta": float}
    if kind == "llama3":
        numbers |= dict(zip(_SCALING, (float, float, float, int), strict=True))
        if missing := [name for name in _SCALING[:3] if name not in rope]:
            raise BadKey(key, f"the 'llama3' RoPE scaling lacks {', '.join(missing)}. Add it.")
    rope |= {name: _number(rope, name, type_) for name, type_ in numbers.items() if name in rope}
    if kind == "llama3" and (high := rope["high_freq_factor"]) < (low := rope["low_freq_factor"]):
        raise BadKey("high_freq_factor", f"high_freq_factor is {high}, and must be at least {low}.")
    return rope | {"type": kind, "rope_type": kind}


def _number(content: dict[str, Any], name: str, kind: type) -> Any:
    """The value as a `kind`, since tools write both 2048.0 and 10000 for either."""
    value = content[name]
    if type(value) not in (int, float) or not 0 < value < 2**53 or kind(value) != value:
        wanted = "integer" if kind is int else "number"
        raise BadKey(name, f"{name} must be a positive {wanted}, and is {value!r}.")
    return kind(value)


def _take_token_ids(content: dict[str, Any], name: str) -> list[int]:
    given = content.pop(name, [])
    ids = given if isinstance(given, list) else [given]
    if not all(type(one) in (int, float) and one.is_integer() for one in ids):
        raise BadKey(name, f"{name} must be an integer or a list of them, and is {given!r}.")
    return [int(one) for one in ids]


def _without_nulls(content: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in content.items() if value is not None}
