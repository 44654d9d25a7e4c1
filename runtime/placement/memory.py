"""Moves arrays between the device's memory and the host's."""

import contextlib
from typing import Any

import jax
import numpy as np

from shunter.runtime.records import Region, mark

HOST = jax.memory.Space.Host
DEVICE = jax.memory.Space.Device
HOST_MEMORY = "host memory"  # The `where` of an offload, in a report.


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def moved(array: Any, space: jax.memory.Space) -> Any:
    return array if jax.typeof(array).memory_space == space else jax.device_put(array, space)


def parking(name: str) -> contextlib.AbstractContextManager[Any]:
    """Marks the block's moves to the host, so that `explain` can tell whether the compiler kept them."""
    return mark(Region(where=HOST_MEMORY, name=name))
