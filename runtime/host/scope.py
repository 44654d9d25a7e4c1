"""The surroundings in which a user's function runs."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax

from shunter.runtime import private_api


class _Thread(threading.local):
    depth = 0


_thread = _Thread()

# The program's own devices may be waiting for the callback, so JAX work queued there might never start.
side_device = functools.cache(private_api.separate_cpu_device)


def in_callback() -> bool:
    return _thread.depth > 0


def run(function: Callable[..., Any], *args: Any) -> Any:
    _thread.depth += 1
    try:
        with jax.default_device(side_device()):
            if jax.sharding.get_abstract_mesh().empty:
                return function(*args)
            with private_api.no_mesh():
                return function(*args)
    finally:
        _thread.depth -= 1
