"""The measurements of `shunter.tune`, in one JSON file for each card and set of library versions."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shunter.runtime.hardware import Hardware

_FORMAT = 1
_LIBRARIES = (
    "shunter",
    "jax",
    "jaxlib",
    "nvidia-cutlass-dsl",
    "nvidia-cudnn-cu12",
    "nvidia-cudnn-cu13",
    "libtpu",
)


@dataclasses.dataclass(frozen=True)
class Entry:
    backend: str
    tilings: dict[str, str]  # The `repr` of each backend's fastest tiling.
    milliseconds: dict[str, float]


_loaded: dict[Path, dict[str, Entry]] = {}


def call_key(op: str, shards: Sequence[str], static: Mapping[str, Any]) -> str:
    arguments = [*shards, *(f"{name}={value!r}" for name, value in sorted(static.items()))]
    # A function's address differs from run to run.
    return re.sub(r" at 0x[0-9a-f]+", "", f"{op}({', '.join(arguments)})")


@functools.cache
def _versions() -> dict[str, str]:
    versions = {}
    for library in _LIBRARIES:
        try:
            versions[library] = importlib.metadata.version(library)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


def path_for(hardware: Hardware) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shunter"
    digest = hashlib.sha256(json.dumps([_FORMAT, _versions()]).encode()).hexdigest()[:12]
    card = re.sub(r"\W+", "-", hardware.kind).lower()
    return Path(os.environ.get("SHUNTER_CACHE_DIR") or default) / "tuning" / f"{card}-{digest}.json"


def lookup(hardware: Hardware, key: str) -> Entry | None:
    return _entries(hardware).get(key)


def _entries(hardware: Hardware) -> dict[str, Entry]:
    path = path_for(hardware)
    if path not in _loaded:
        _loaded[path] = _read(path)
    return _loaded[path]


def _read(path: Path) -> dict[str, Entry]:
    try:
        return _parse(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        warnings.warn(
            f"Ignoring the damaged tuning cache {path} ({error}). Run `shunter tune` to write it again.",
            stacklevel=2,
        )
        return {}


def _parse(text: str) -> dict[str, Entry]:
    return {
        key: Entry(str(entry["backend"]), dict(entry["tilings"]), dict(entry["milliseconds"]))
        for key, entry in json.loads(text)["calls"].items()
    }
