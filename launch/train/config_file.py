"""`--config FILE.toml`: the flags of `shunter train` as keys."""

import dataclasses
import json
import re
import tomllib
from pathlib import Path
from typing import Any

from shunter.launch.errors import UsageError
from shunter.launch.train import settings
from shunter.launch.train.settings import Settings

LARGEST_FILE = 16 << 20  # Bytes: enough to list a hundred thousand data files.

_KEYS = tuple(field.name for field in dataclasses.fields(Settings))
_TEXT = ("model", "text_field", "precision", "out")
_SWITCHES = ("pack", "remat", "stock")


def read(path: Path) -> dict[str, Any]:
    """Returns arguments for `Settings`."""
    values: dict[str, Any] = {}
    text, content = _parse(path)
    for key, value in content.items():
        name, place = key.replace("-", "_"), _place(path, text, key)
        where = f"{place}: {key}"
        settings.require_known(place, [name], (*_KEYS, "no_pack"))
        for inner in value if isinstance(value, dict) else ():
            if inner.replace("-", "_") in _KEYS and inner not in settings.MESH_AXES:
                raise UsageError(
                    f"{place}: {inner} comes after [{key}], and so is part of it. Move it above."
                )
        if name == "no_pack":
            name, value = "pack", not _converted("pack", value, where)
        if name in values:
            raise UsageError(f"{where} is set twice, in different spellings. Remove one.")
        values[name] = _converted(name, value, where)
        settings.check(name, values[name], where)
    return values


def _place(path: Path, text: str, key: str) -> str:
    """The file, and the line that sets `key`, which tomllib does not keep."""
    found = re.search(rf"""^[ \t\["']*{re.escape(key)}[ \t"']*[=.\]]""", text, re.MULTILINE)
    return f"{path}, line {text.count('\n', 0, found.start()) + 1}" if found else str(path)


def _parse(path: Path) -> tuple[str, dict[str, Any]]:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise UsageError(
                f"--config {path} is over the limit of {LARGEST_FILE >> 20} MiB. Name a TOML file."
            )
        content = path.read_bytes()
        text = re.sub("\r\n?", "\n", content.decode(json.detect_encoding(content)))
        return text, tomllib.loads(text.rstrip("\x1a"))
    except OSError as error:
        raise UsageError(f"Cannot read --config {path}: {error.strerror}. Name a TOML file.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: it is not UTF-8 text. Save the file as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(
            f"{path} is not TOML: {error}. Write lines like steps = 100, with paths in 'single quotes'."
        ) from None


def _converted(name: str, value: Any, where: str) -> Any:
    def require(holds: bool, wanted: str) -> None:
        if not holds:
            raise UsageError(f"{where} is {value!r}. It must be {wanted}.")

    if name in _TEXT:
        require(isinstance(value, str), "text in quotes")
    elif name in _SWITCHES:
        require(isinstance(value, bool), "true or false, with no quotes")
    elif name in settings.NUMBERS:
        require(type(value) in (int, float), "a number, with no quotes")
        return float(value)
    elif name in ("data", "offload"):
        if isinstance(value, str):
            return (value,) if name == "data" else settings.parse_list(value)
        require(
            isinstance(value, list) and all(isinstance(item, str) for item in value), "text, or a list of it"
        )
        return tuple(value)
    elif name in ("mesh", "implementation"):
        parse, kind = (settings.parse_mesh, int) if name == "mesh" else (settings.parse_implementation, str)
        if isinstance(value, str):
            return parse(value, where)
        example = "{ fsdp = 2 }" if name == "mesh" else '{ attention = "cudnn" }'
        require(
            isinstance(value, dict) and all(type(v) is kind for v in value.values()),
            f"a table like {example}",
        )
    else:
        require(
            type(value) is int or (type(value) is float and value.is_integer()),
            "a whole number, with no quotes",
        )
        return int(value)
    return value
