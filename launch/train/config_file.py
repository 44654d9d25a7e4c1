"""`--config FILE.toml`: the flags of `shunter train` as keys."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from shunter.launch.errors import UsageError
from shunter.launch.train.option_kinds import require_known
from shunter.launch.train.settings import OPTIONS
from shunter.runtime.sharding.axes import MESH_AXES

LARGEST_FILE = 16 << 20  # Bytes: enough to list a hundred thousand data files.


def under(flags: dict[str, Any], path: Path | None) -> dict[str, Any]:
    """The flags, and what the file at `path` adds to them."""
    given = read(path) if path else {}
    for each in (given, flags):
        if {"epochs", "steps"} <= {*each}:
            raise UsageError("--epochs and --steps both say how long to train. Give one of them.")
    if {"epochs", "steps"} & {*flags}:
        given = {name: value for name, value in given.items() if name not in ("epochs", "steps")}
    return given | flags


def read(path: Path) -> dict[str, Any]:
    """Returns arguments for `Settings`."""
    values: dict[str, Any] = {}
    text, content = _parse(path)
    for key, value in content.items():
        name, place = key.replace("-", "_"), _place(path, text, key)
        where = f"{place}: {key}"
        require_known(place, [name], (*OPTIONS, "no_pack"))
        for inner in value if isinstance(value, dict) else ():
            if inner.replace("-", "_") in OPTIONS and inner not in MESH_AXES:
                raise UsageError(
                    f"{place}: {inner} comes after [{key}], and so is part of it. Move it above."
                )
        if name == "no_pack":
            name, value = "pack", not OPTIONS["pack"].kind.read(value, where)
        if name in values:
            raise UsageError(f"{where} is set twice, in different spellings. Remove one.")
        values[name] = OPTIONS[name].kind.read(value, where)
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
