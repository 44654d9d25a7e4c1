"""The surroundings in which a user's function runs."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import set_current_trace

from shunter.runtime import private_api

PATIENCE_SECONDS = 20.0


class _Thread(threading.local):
    depth = 0


_thread = _Thread()

# The program's own devices may be waiting for the callback, so JAX work queued there might never start.
side_device = functools.cache(private_api.separate_cpu_device)


def _wait_for(x: Any) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not x.is_ready():
        if time.monotonic() > deadline:
            raise RuntimeError(
                "A callback uses a JAX array that is still not computed, perhaps by a step that is waiting "
                "for the callback. Pass the array to the callback as an argument."
            )
        time.sleep(0.001)


def _on_side_device(x: Any) -> Any:
    if not isinstance(x, jax.Array) or x.sharding.device_set == {side_device()}:
        return x
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(_on_side_device(jax.random.key_data(x)), impl=jax.random.key_impl(x))
    _wait_for(x)
    return jax.device_put(np.asarray(x), side_device()) if x.committed else x


_moving_trace = private_api.eager_trace_that_maps(_on_side_device)


def in_callback() -> bool:
    return _thread.depth > 0


def run(function: Callable[..., Any], *args: Any) -> Any:
    _thread.depth += 1
    try:
        with jax.default_device(side_device()), set_current_trace(_moving_trace):
            if jax.sharding.get_abstract_mesh().empty:
                return function(*args)
            with private_api.no_mesh():
                return function(*args)
    finally:
        _thread.depth -= 1
