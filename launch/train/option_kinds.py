"""The kinds of value that a trainer option takes, and how each is read from a flag or a config file."""

import difflib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from shunter.launch.errors import UsageError

_LARGEST = 2**31 - 1  # Steps and positions are int32 on the device.


class Kind(NamedTuple):
    """`read(value, where)` checks a value and returns it as `Settings` holds it. Errors name `where`."""

    metavar: str | None  # What stands for the value in `--help`.
    flag_type: Any  # What the command line makes of the flag, before `read`.
    read: Callable[[Any, str], Any]


def text(metavar: str, choices: Sequence[str] | None = None) -> Kind:
    def read(value: Any, where: str) -> str:
        _require(isinstance(value, str), value, where, "text in quotes")
        if choices:
            require_known(where, [value], choices)
        return value

    return Kind(metavar, str, read)


def switch() -> Kind:
    def read(value: Any, where: str) -> bool:
        _require(isinstance(value, bool), value, where, "true or false, with no quotes")
        return value

    return Kind(None, bool, read)


def integer(least: int) -> Kind:
    def read(value: Any, where: str) -> int:
        is_whole = type(value) in (int, float) and value.is_integer()
        _require(is_whole, value, where, "a whole number, with no quotes")
        if not least <= value <= _LARGEST:
            raise UsageError(f"{where} is {int(value)}. Give a number from {least} to {_LARGEST}.")
        return int(value)

    return Kind("N", int, read)


def number() -> Kind:
    def read(value: Any, where: str) -> float:
        _require(type(value) in (int, float), value, where, "a number, with no quotes")
        if not 0 <= value <= sys.float_info.max:
            raise UsageError(f"{where} is {value}. Give a finite number that is not negative.")
        return float(value)

    return Kind("X", float, read)


def paths() -> Kind:
    """The flag is repeated, since a path may hold a comma."""

    def read(value: Any, where: str) -> tuple[str, ...]:
        return _strings([value] if isinstance(value, str) else value, where)

    return Kind("PATH", list[str], read)


def names(metavar: str, choices: Sequence[str] | None = None) -> Kind:
    def read(value: Any, where: str) -> tuple[str, ...]:
        found = _strings(_split(value) if isinstance(value, str) else value, where)
        if choices:
            require_known(where, found, choices)
        return found

    return Kind(metavar, str, read)


def table(metavar: str, of: type, example: Mapping[str, Any], keys: Sequence[str] | None = None) -> Kind:
    """`name=value,name=value`, or a TOML table. The values are `of` one type, `int` or `str`."""
    as_flag = ",".join(f"{name}={value}" for name, value in example.items())
    as_toml = ", ".join(f"{name} = {value!r}" for name, value in example.items())

    def parse(written: str, where: str) -> dict[str, Any]:
        def refusal(problem: str) -> UsageError:
            return UsageError(f"{where}: {problem}. Write it like {as_flag}.")

        pairs = {}
        for item in _split(written):
            name, _, value = (part.strip() for part in item.partition("="))
            if not name or not value:
                raise refusal(f"{item!r} is not NAME=VALUE")
            if name in pairs:
                raise refusal(f"{name!r} is there twice")
            try:
                pairs[name] = of(value)
            except ValueError:
                raise refusal(f"the sizes in {written!r} must be whole numbers") from None
        return pairs

    def read(value: Any, where: str) -> Mapping[str, Any]:
        pairs = parse(value, where) if isinstance(value, str) else value
        is_table = isinstance(pairs, Mapping) and all(type(each) is of for each in pairs.values())
        _require(is_table, value, where, f"a table like {{ {as_toml} }}")
        if keys:
            require_known(where, pairs, keys)
        return pairs

    return Kind(metavar, str, read)


def require_known(where: str, names: Iterable[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name.lower(), known, n=1)
            fix = f"Did you mean {near[0]!r}?" if near else f"Choose from {', '.join(known)}."
            raise UsageError(f"{where}: {name!r} is not known. {fix}")


def _require(holds: bool, value: Any, where: str, wanted: str) -> None:
    if not holds:
        raise UsageError(f"{where} is {value!r}. It must be {wanted}.")


def _split(written: str) -> list[str]:
    return [item.strip() for item in written.split(",") if item.strip()]


def _strings(value: Any, where: str) -> tuple[str, ...]:
    are_strings = isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
    _require(are_strings, value, where, "text, or a list of it")
    return tuple(value)
