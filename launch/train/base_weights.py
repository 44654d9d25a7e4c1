"""Notices that `--model` now names other weights than those that a run began with."""

import hashlib
import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import shunter
from shunter.launch import ranks
from shunter.launch.errors import UsageError, as_usage_errors
from shunter.launch.train.model_source import ModelSource, Parameters
from shunter.launch.train.step import State, Step


def files(source: ModelSource) -> list[Path]:
    """Those of a model in a folder of the user's."""
    if not (source.pretrained and os.path.isdir(source.name)):
        return []
    return sorted(path for path in Path(source.name).iterdir() if path.is_file())


def _stamp(source: ModelSource) -> str:
    """Stays the same for as long as the model's files do, and costs no reading of them."""
    if os.path.isdir(source.name):
        stats = ((path.name, path.stat()) for path in files(source))
        own = str([(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats])
    else:
        with as_usage_errors():
            own = shunter.Llama.locate(source.name).name  # The hub's folders are named by their commit.
    return _digest(sorted(set(ranks.gather(_digest(own)))))


def _checksum_of_all(parameters: Parameters) -> str:
    """Of the values as they were loaded, so it is the same on any mesh and however they were saved."""
    return _digest({path: int(_checksum(parameters[path])) for path in sorted(parameters)})


def first_state(step: Step) -> tuple[State, dict[str, str] | None]:
    """The state of a new run, and what to record of its weights unless they follow from the seed."""
    if not step.source.pretrained:
        return step.first_state(), None
    stamp = _stamp(step.source)
    state = step.first_state()
    return state, {"stamp": stamp, "checksum": _checksum_of_all(state["params"])}


def check(recorded: dict[str, str] | None, step: Step, folder: Path) -> dict[str, str] | None:
    """Refuses weights that differ from the `recorded` ones, and returns what to record from now on."""
    source, found = step.source, None
    if source.pretrained:
        if (now := _stamp(source)) == (recorded or {}).get("stamp"):
            return recorded
        try:
            parameters = source.first_parameters(step.abstract_state["params"], step.mesh, 0)
        except UsageError:
            parameters = {}
        # A resumed run needs no weights but its checkpoint's, so the first ones may have been deleted.
        if not all(ranks.gather(bool(parameters))):
            return recorded
        found = {"stamp": now, "checksum": _checksum_of_all(parameters)}
    if recorded and recorded["checksum"] != (found or {}).get("checksum"):
        raise UsageError(
            f"{folder} holds another run: it began with other weights than {source.name} has now. "
            "Put those back, or give another --out."
        )
    return found


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


@jax.jit
def _checksum(values: jax.Array) -> jax.Array:
    """Mixes each value's bits with its position. A sum that wraps is the same in any order."""
    mixed = jax.lax.bitcast_convert_type(values.astype(jnp.float32), jnp.uint32)
    for axis in range(values.ndim):
        mixed = (mixed + jax.lax.broadcasted_iota(jnp.uint32, values.shape, axis)) * np.uint32(0x9E3779B1)
        mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA77)
        mixed ^= mixed >> 13
    return mixed.sum(dtype=jnp.uint32)
