"""The kinds of value that a key of `config.json` may have. The checks are ours: version 4 makes few."""

import difflib
from collections.abc import Callable, Collection
from typing import Any

type Kind = Callable[[str, Any], Any]  # From a key and its value to the value in its proper type.


class BadKey(ValueError):
    """A fault in the value of `key`, whose line the reader then names."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def _numeric(kind: type, wanted: str, allows: Callable[[float], bool]) -> Kind:
    def read(key: str, value: Any) -> Any:
        # Tools write both 2048.0 and 10000 for either kind.
        if type(value) not in (int, float) or not (allows(value) and value < 2**53) or kind(value) != value:
            raise BadKey(key, f"{key} must be {wanted}, and is {value!r}.")
        return kind(value)

    return read


count = _numeric(int, "a positive integer", lambda value: value > 0)
depth = _numeric(int, "a positive integer up to 10000", lambda value: 0 < value <= 10_000)
index = _numeric(int, "an integer that is not negative", lambda value: value >= 0)
number = _numeric(float, "a positive number", lambda value: value > 0)
amount = _numeric(float, "a number that is not negative", lambda value: value >= 0)


def switch(key: str, value: Any) -> bool:
    if value not in (False, True):
        raise BadKey(key, f"{key} must be true or false, and is {value!r}.")
    return bool(value)


def one_of(*choices: Any) -> Kind:
    def read(key: str, value: Any) -> Any:
        if value not in choices:
            raise BadKey(
                key,
                f"{key}={value!r} is not supported. Choose a checkpoint with "
                f"{' or '.join(map(repr, choices))}.",
            )
        return choices[choices.index(value)]

    return read


def absent(key: str, value: Any) -> None:
    shown = key if isinstance(value, dict) else f"{key}={value!r}"
    raise BadKey(key, f"{shown} is not supported. Choose a checkpoint with no {key}.")


def no_dropout(key: str, value: Any) -> float:
    if value != 0:
        raise BadKey(key, f"{key}={value!r} is not supported. Set it to 0, to train without dropout.")
    return 0.0


def list_of(kind: Kind) -> Kind:
    def read(key: str, value: Any) -> list[Any]:
        if not isinstance(value, list):
            raise BadKey(key, f"{key} must be a list, and is {value!r}.")
        return [kind(key, item) for item in value]

    return read


class Nullable:
    """A kind for which `null` means none. For any other, it means the default."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind

    def __call__(self, key: str, value: Any) -> Any:
        return None if value is None else self.kind(key, value)


def checked(content: dict[str, Any], kinds: dict[str, Kind]) -> dict[str, Any]:
    """The values of those keys that have a kind."""
    return {
        key: kind(key, content[key])
        for key, kind in kinds.items()
        if key in content and (content[key] is not None or isinstance(kind, Nullable))
    }


def check_spelling(content: dict[str, Any], settings: Collection[str]) -> None:
    """Unknown keys are common and harmless, unless one is a misspelt setting, whose default would be used."""
    left_out = [name for name in settings if name not in content]
    for key in (key for key in content if key not in settings):
        name = key.strip().lower()
        # A key with a word more, such as `moe_intermediate_size`, is another setting and no slip.
        others = [other for other in left_out if not set(other.split("_")) < set(name.split("_"))]
        if meant := difflib.get_close_matches(name, others, n=1, cutoff=0.85):
            raise BadKey(key, f"there is no setting {key!r}. Did you mean {meant[0]!r}?")
