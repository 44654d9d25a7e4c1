"""Translates between a Hugging Face `config.json` and the fields of `DecoderConfig`."""

from __future__ import annotations

import copy
import dataclasses
import json
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shunter.layers.models.families import FAMILIES, INSIDE, keys
from shunter.layers.models.families.family import Family, Fields, Settings, activation
from shunter.layers.models.families.keys import BadKey
from shunter.layers.models.hub import files as hub_files
from shunter.layers.models.hub import library as hub_library

_ROPE = ("rope_scaling", "rope_parameters")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_DTYPES = ("dtype", "torch_dtype")


def read[Config](path: Path, config_class: Callable[..., Config]) -> Config:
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


def write(config: Any, dtype: str) -> Settings:
    """The content of `config.json`: the one that `config` was read from, if that still describes it."""
    family, content = FAMILIES[config.family], json.loads(config.source or "{}")
    if not content or _difference(content, config):
        others = {key: value for key, value in content.items() if key not in (*_kinds(family), *_ROPE)}
        content = others | _described(config, family)
        if problem := _difference(content, config):
            raise ValueError(f"Cannot write a config.json of the family {config.family}: {problem}")
    content |= keys.checked(content, _kinds(family)) | {"architectures": [family.architectures[0]]}
    content = _loadable(content | {"model_type": family.model_type}, family)
    with hub_library.transformers() as library:
        # Without a version, it warns of a fault in Mistral's tokenizer for any large vocabulary.
        content.setdefault("transformers_version", library.__version__)
    return content | dict.fromkeys([key for key in _DTYPES if key in content] or ["torch_dtype"], dtype)


def _described(config: Any, family: Family) -> Settings:
    ends = [config.eos_token_id, *config.other_eos_token_ids]
    return {
        "architectures": [family.architectures[0]],
        "model_type": family.model_type,
        **family.write(config),
        "bos_token_id": config.bos_token_id,
        "eos_token_id": ends if len(ends) > 1 else ends[0],
        "pad_token_id": config.pad_token_id,
    }


def _difference(content: Settings, config: Any) -> str | None:
    """How the model that `content` describes is not `config`, if it is not."""
    try:
        described = type(config)(**_fields(content))
    except ValueError as error:
        return str(error)
    for name in (field.name for field in dataclasses.fields(config) if field.compare):
        if (wanted := getattr(config, name)) != (found := getattr(described, name)):
            return f"{name} is {wanted!r}, and would be read back as {found!r}. Choose a family that has it."
    return None


def _loadable(content: Settings, family: Family) -> Settings:
    """Version 5 refuses files that 4 took. A key that changes no result is left out if it is the cause."""

    def refusal(settings: Settings) -> BadKey | None:
        try:
            _their_config(settings, family)
        except BadKey as error:
            return error
        return None

    if not refusal(content):
        return content
    ids = {key: _token_ids(content, key) for key in _TOKEN_IDS if content.get(key) is not None}
    content |= {key: found if len(found) > 1 else next(iter(found), None) for key, found in ids.items()}
    needed = {key for key in (*_kinds(family), *_ROPE) if content.get(key) is not None}
    needed |= {key for key, kind in family.settings.items() if isinstance(kind, keys.Nullable)}
    content = {key: value for key, value in content.items() if key in needed or not refusal({key: value})}
    if error := refusal(content):
        logging.getLogger("shunter").warning(
            "The model is written, but %s. Load it with shunter, or with transformers 4.57.", error
        )
    return content


def _unambiguous(pairs: list[tuple[str, Any]]) -> Settings:
    content: Settings = {}
    for key, value in pairs:
        if key in content and content[key] != value:
            raise BadKey(key, f"{key} is given twice, as {content[key]!r} and as {value!r}. Remove one.")
        content[key] = value
    return content


def _their_config(content: Settings, family: Family) -> Any:
    with hub_library.transformers() as library:
        try:
            # The weights say what their dtype is, and only torch could check this name for it.
            settings = copy.deepcopy(content) | dict.fromkeys(_DTYPES)
            return library.CONFIG_MAPPING[family.model_type].from_dict(settings)
        except Exception as error:
            cause = hub_library.cause(error)
            raise BadKey(
                next((word for word in re.findall(r"\w+", cause) if word in content), ""),
                f"transformers {library.__version__} refuses its config ({cause})",
            ) from None


def _kinds(family: Family) -> dict[str, keys.Kind]:
    weights = keys.one_of(*hub_files.WEIGHTS)
    return family.settings | {family.activation_key: activation, "transformers_weights": weights}


def _fields(written: Settings) -> Fields:
    family = _family(written)
    content = family.prepare(written)
    keys.check_spelling(content, (*_kinds(family), *_ROPE))
    theirs = _with_defaults(keys.checked(content, _kinds(family)), family)
    # Its defaults for the first two may be ordinary tokens to this model's tokenizer.
    starts, ends, pads = (
        _token_ids({"pad_token_id": theirs.pad_token_id} | content, key) for key in _TOKEN_IDS
    )
    return family.read(theirs, content) | {
        "family": family.model_type,
        "bos_token_id": next(iter(starts), None),
        "eos_token_id": next(iter(ends), None),
        "other_eos_token_ids": ends[1:],
        "pad_token_id": next((pad for pad in pads if 0 <= pad < theirs.vocab_size), None),
        "source": json.dumps(content),
    }


def _with_defaults(settings: Settings, family: Family) -> Any:
    """Version 5 is not shown what it would refuse though the model works, such as heads that leave a rest."""
    kept_back = {key: settings[key] for key in ("initializer_range", "hidden_size") if key in settings}
    shown = settings | {"initializer_range": 0.02}
    if "hidden_size" in settings:
        shown["hidden_size"] -= settings["hidden_size"] % settings.get("num_attention_heads", 1)
    theirs = _their_config(shown, family)
    theirs.__dict__.update(kept_back)
    return theirs


def _family(content: Settings) -> Family:
    kind, architectures = content.get("model_type"), content.get("architectures") or []
    names = [str(name) for name in (architectures if isinstance(architectures, list) else [architectures])]
    if str(kind) in INSIDE:
        return FAMILIES[INSIDE[str(kind)]]
    others = names
    for family in FAMILIES.values():
        if kind == family.model_type or (kind is None and names):
            others = [name for name in names if name.lower() not in map(str.lower, family.architectures)]
            if not others:
                return family
    raise BadKey(
        "architectures" if others else "model_type",
        f"the architecture {' '.join([*others, f'(model_type {kind!r})'])} is not supported. "
        f"Choose a causal language model of one of these families: {', '.join([*FAMILIES, *INSIDE])}.",
    )


def _token_ids(content: Settings, key: str) -> list[int]:
    given = content.get(key)
    ids = given if isinstance(given, list) else [] if given is None else [given]
    if not all(type(one) in (int, float) and one.is_integer() for one in ids):
        raise BadKey(key, f"{key} must be an integer or a list of them, and is {given!r}.")
    return [int(one) for one in ids]
