"""Sizes XLA's pool of pinned host memory for the trainer's state, and fills it while the step compiles."""

import contextlib
import math
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from shunter.runtime.memory import pinned_pool

# The host's bytes for each parameter.
_STATE = 10  # Moments and remainders.
_CHECKPOINT = 12  # A copy, so that a save can go on beside training.
_IN_PASSING = 2  # Not pinned: the weights, while the trainer moves them together on the device.

_PIECE_BYTES = 256 << 20


def make_room(parameters: int, *, perhaps: bool) -> None:
    """Sets the pool's limit, unless the user has. A pool doubles up to its limit, whatever the host has.

    `perhaps` says that the trainer offloads only if it must, and only what the limit holds.
    """
    if perhaps and pinned_pool.preallocates():
        return
    state, with_a_copy = (parameters * size / 2**30 for size in (_STATE, _STATE + _CHECKPOINT))
    ample = max(pinned_pool.limit_to_hold(with_a_copy), pinned_pool.XLA_DEFAULT_GIB)
    share = pinned_pool.host_share() / 2**30 * _STATE / (_STATE + _IN_PASSING)
    most = max(share, 1 if perhaps else state + 2)
    os.environ.setdefault(pinned_pool.VARIABLE, str(int(min(ample, most))))


@contextlib.contextmanager
def meanwhile(state: Any) -> Iterator[None]:
    """Grows XLA's pools towards what the abstract `state` has on the host. A pool never unpins anything.

    For an 8B model that takes as long as compiling. It is only a head start: whoever makes the state pins
    the rest, and reports any failure.
    """
    leaves = [leaf for leaf in jax.tree.leaves(state) if leaf.sharding.memory_kind == "pinned_host"]
    size = sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)
    pieces = size // _PIECE_BYTES if size < pinned_pool.limit_gib() * 2**30 else 0
    ended = threading.Event()

    def grow(device: jax.Device) -> None:
        # Nothing is compiled here, since ranks must compile in the same order.
        piece = jax.device_put(np.zeros(_PIECE_BYTES, np.uint8), device)
        host = piece.sharding.with_memory_kind("pinned_host")
        held: list[jax.Array] = []
        while len(held) < pieces and not ended.is_set():
            held.append(jax.device_put(piece, host).block_until_ready())

    with ThreadPoolExecutor() as pool:
        for device in leaves[0].sharding.addressable_devices if pieces else ():
            pool.submit(grow, device)
        try:
            yield
        finally:
            ended.set()
