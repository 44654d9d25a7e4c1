"""Moves arrays between the device's memory and the host's."""

import contextlib
from typing import Any

import jax
import numpy as np

from shunter.runtime import private_api
from shunter.runtime.records import HOST_MEMORY, Region, mark

HOST = jax.memory.Space.Host
DEVICE = jax.memory.Space.Device

private_api.allow_ordered_effects_with_host_memory()
private_api.donate_within_each_memory()


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def moved(array: Any, space: Any) -> Any:
    return array if jax.typeof(array).memory_space == space else jax.device_put(array, space)


def parking(name: str) -> contextlib.AbstractContextManager[Any]:
    """Marks the block's moves to the host, so that `explain` can tell whether the compiler kept them."""
    return mark(Region(where=HOST_MEMORY, name=name))


def parked(state: Any) -> Any:
    """State on the host. XLA refuses to move a program's argument there unless a barrier comes first."""
    if jax.typeof(state).memory_space == HOST:
        return state
    return jax.device_put(jax.lax.optimization_barrier(state), HOST)
