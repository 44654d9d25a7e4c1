"""The measurements of `shunter.tune`, in one JSON file for each GPU and set of library versions.

The ranks of a job may have different files. Whichever reads its own first shares it with the others.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import itertools
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from shunter.runtime import private_api, storage
from shunter.runtime.hardware import Hardware, hardware_of

_FORMAT = 1
_LIBRARIES = (
    "shunter",
    "jax",
    "jaxlib",
    "nvidia-cutlass-dsl",
    "nvidia-cublas",
    "nvidia-cudnn-cu12",
    "nvidia-cudnn-cu13",
    "libtpu",
)
_PATIENCE_MS = 3_600_000  # For the slowest rank to finish measuring.


@dataclasses.dataclass(frozen=True)
class Entry:
    backend: str
    tilings: dict[str, str]  # The `repr` of each backend's fastest tiling.
    milliseconds: dict[str, float]
    backward: bool = False  # Whether gradients were checked and timed too.


_loaded: dict[Path, dict[str, Entry]] = {}
_stores = itertools.count()


def call_key(op: str, shards: Sequence[str], static: Mapping[str, Any]) -> str:
    arguments = [*shards, *(f"{name}={value!r}" for name, value in sorted(static.items()))]
    # A function's address differs from run to run.
    return re.sub(r" at 0x[0-9a-f]+", "", f"{op}({', '.join(arguments)})")


@functools.cache
def _versions() -> dict[str, str]:
    versions = {}
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return versions


def path_for(hardware: Hardware) -> Path:
    digest = hashlib.sha256(json.dumps([_FORMAT, _versions()]).encode()).hexdigest()[:12]
    device_kind = re.sub(r"\W+", "-", hardware.kind).lower()
    return storage.cache_folder("tuning") / f"{device_kind}-{digest}.json"


def lookup(hardware: Hardware, key: str) -> Entry | None:
    return _entries(hardware).get(key)


def store(measured: Mapping[Hardware, Mapping[str, Entry]]) -> None:
    """Adds to the file and to this process's choices. In a job, every rank calls it and keeps rank 0's."""
    number = next(_stores)
    client = private_api.coordinator_client()
    if client:
        if jax.process_index() == 0:
            shared = {hardware.platform: _as_json(entries) for hardware, entries in measured.items()}
            client.key_value_set(f"shunter/tuned/{number}", json.dumps(shared))
        shared = json.loads(client.blocking_key_value_get(f"shunter/tuned/{number}", _PATIENCE_MS))
        devices = {platform: jax.local_devices(backend=platform)[0] for platform in shared}
        measured = {hardware_of(devices[platform]): _parsed(calls) for platform, calls in shared.items()}
    for hardware, entries in measured.items():
        _loaded[path_for(hardware)] = _merged(_entries(hardware), entries)
        _save(path_for(hardware), entries)


def _merged(old: Mapping[str, Entry], new: Mapping[str, Entry]) -> dict[str, Entry]:
    """Tuning an evaluation step must not bring back a backend whose gradient was found wrong or slow."""
    kept = {
        key: entry for key, entry in old.items() if entry.backward and key in new and not new[key].backward
    }
    return {**old, **new, **kept}


def _save(path: Path, entries: Mapping[str, Entry]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with storage.locked(path.with_suffix(".lock")):
            storage.write_json(path, _as_json(_merged(_read(path, quietly=True), entries)))
    except OSError as error:
        warnings.warn(
            f"Cannot write the tuning cache {path} ({error.strerror}), so only this process has the "
            "measurements. Set SHUNTER_CACHE_DIR to a folder that can be written.",
            stacklevel=4,
        )


def _entries(hardware: Hardware) -> dict[str, Entry]:
    path = path_for(hardware)
    if path not in _loaded:
        _loaded[path] = _read(path)
        if client := private_api.coordinator_client():
            # No rank waits for another here: some may never trace an op.
            key = f"shunter/tuning/{hardware.platform}"
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another rank was first.
                client.key_value_set(key, json.dumps(_as_json(_loaded[path])))
            _loaded[path] = _parsed(json.loads(client.blocking_key_value_get(key, _PATIENCE_MS)))
    return _loaded[path]


def _read(path: Path, quietly: bool = False) -> dict[str, Entry]:
    try:
        return _parsed(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        if not quietly:
            warnings.warn(
                f"Ignoring the damaged tuning cache {path} ({error}). Run `shunter tune` to write it again.",
                stacklevel=2,
            )
        return {}


def _as_json(entries: Mapping[str, Entry]) -> dict[str, Any]:
    return {"versions": _versions(), "calls": {key: dataclasses.asdict(one) for key, one in entries.items()}}


def _parsed(stored: Any) -> dict[str, Entry]:
    return {
        key: Entry(
            str(entry["backend"]),
            dict(entry["tilings"]),
            {name: float(taken) for name, taken in entry["milliseconds"].items()},
            bool(entry.get("backward")),
        )
        for key, entry in stored["calls"].items()
    }
