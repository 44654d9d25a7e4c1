"""Moves arrays between the device's memory and the host's."""

import contextlib
from typing import Any

import jax
import numpy as np

from shunter.runtime.private_api import patches
from shunter.runtime.records import HOST_MEMORY, Region, mark

HOST = jax.memory.Space.Host
DEVICE = jax.memory.Space.Device


def allow_host_memory() -> None:
    """Call this while tracing a program that has arrays in the host's memory."""
    patches.HOST_ORDER.install()
    patches.HOST_DONATION.install()


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def moved(array: Any, space: Any) -> Any:
    if HOST in (source := jax.typeof(array).memory_space, space):
        allow_host_memory()
    return array if source == space else jax.device_put(array, space)


def offloading(name: str) -> contextlib.AbstractContextManager[Any]:
    """Marks the block's moves to the host, so that `explain` can tell whether the compiler kept them."""
    allow_host_memory()
    return mark(Region(where=HOST_MEMORY, name=name))


def offloaded(state: Any) -> Any:
    """State on the host. XLA refuses to move a program's argument there unless a barrier comes first."""
    is_there = jax.typeof(state).memory_space == HOST
    return moved(state if is_there else jax.lax.optimization_barrier(state), HOST)
