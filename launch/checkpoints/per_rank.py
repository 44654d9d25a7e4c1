"""Leaves that each rank holds alone and that differ between ranks, such as a loader's position."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

from shunter.launch.checkpoints import leaves
from shunter.launch.distributed import ranks
from shunter.launch.errors import UsageError


def split(named: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any], list[bytes]]:
    """Returns every leaf's description, the leaves that are stored once, and the bytes of this rank's own.

    A leaf that differs is described as `{"ranks": [...]}`, with one description for each rank.
    """
    described = {name: leaves.describe(leaf) for name, leaf in named.items()}
    if jax.process_count() == 1:
        return described, named, []
    local = {name: leaf for name, leaf in named.items() if getattr(leaf, "is_fully_addressable", True)}
    digests = ranks.gather({name: _digest(described[name], leaf) for name, leaf in local.items()})
    for rank, theirs in enumerate(digests):
        if odd := sorted(theirs.keys() ^ digests[0].keys()):
            raise UsageError(
                f"Cannot store {odd[0]}, which only one of ranks 0 and {rank} holds. "
                "Give every rank a tree with the same keys."
            )
    differing = [name for name in digests[0] if len({theirs[name] for theirs in digests}) > 1]
    pieces, offset = [], 0
    for name in (name for name in differing if "shape" in described[name]):
        array = leaves.on_host(local[name])
        described[name] |= {"offset": offset, "stored": [array.dtype.name, list(array.shape)]}
        pieces.append(array.tobytes())
        offset += array.nbytes
    everyones = ranks.gather([described[name] for name in differing]) if differing else []
    for index, name in enumerate(differing):
        described[name] = {"ranks": [theirs[index] for theirs in everyones]}
    return described, {name: leaf for name, leaf in named.items() if name not in differing}, pieces


def _digest(description: dict[str, Any], leaf: Any) -> str:
    digest = hashlib.sha256(json.dumps(description).encode())
    if "shape" in description:
        digest.update(leaves.on_host(leaf).tobytes())
    return digest.hexdigest()[:32]


def write(folder: Path, pieces: list[bytes]) -> list[Path]:
    """Returns the files that it wrote."""
    if not pieces:
        return []
    with (path := _path(folder)).open("wb") as file:
        file.writelines(pieces)
    return [path]


def own(saved: dict[str, dict[str, Any]], wanted: dict[str, Any], folder: Path) -> dict[str, dict[str, Any]]:
    """The descriptions as this rank saved them."""
    chosen = dict(saved)
    for name in (name for name in wanted if "ranks" in saved.get(name, {})):
        if (count := len(saved[name]["ranks"])) != jax.process_count():
            raise UsageError(
                f"{folder} holds a different {name} for each of {count} ranks, and this job has "
                f"{jax.process_count()}. Restore on {count} ranks, or leave it out and give partial=True."
            )
        if not getattr(leaves.sharding_of(wanted[name]), "is_fully_addressable", True):
            raise UsageError(
                f"{folder} holds a different {name} for each rank, and here it is one array over several. "
                "Give each rank its own, or leave it out and give partial=True."
            )
        chosen[name] = saved[name]["ranks"][jax.process_index()]
    return chosen


def read(folder: Path, saved: dict[str, dict[str, Any]], wanted: dict[str, Any]) -> dict[str, np.ndarray]:
    """This rank's own arrays. `saved` is what `own` returned."""

    def array(offset: int, dtype: str, shape: list[int]) -> np.ndarray:
        return np.fromfile(_path(folder), dtype, math.prod(shape), offset=offset).reshape(shape)

    return {
        name: array(saved[name]["offset"], *saved[name]["stored"])
        for name in wanted
        if "offset" in saved[name]
    }


def _path(folder: Path) -> Path:
    return folder / f"rank.{jax.process_index()}"
