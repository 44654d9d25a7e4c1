"""The places where a thread waits for a device. They are checked only on a thread that runs a callback."""

import contextlib
import operator
import threading
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from shunter.runtime.private_api.patches.installing import Change, around
from shunter.runtime.private_api.patches.probes import scalar

# `float`, `print`, `tolist`, `device_get` and the like go through `_value`. NumPy tries `__buffer__` first.
_METHODS = ("__buffer__", "__dlpack__", "block_until_ready", "unsafe_buffer_pointer")
_PROPERTIES = ("_value", "__cuda_array_interface__")


class _Thread(threading.local):
    caller: Any = None  # In a callback, what has `before_read(array)` and `before_launch(devices)`.


thread = _Thread()


def check_waits() -> Iterator[Change]:
    from jax._src.array import ArrayImpl
    from jax._src.interpreters.pxla import ExecuteReplicated
    from jax._src.lib import xla_client

    def checked(stock: Any) -> Any:
        def read(array: Any, *args: Any, **kwargs: Any) -> Any:
            if thread.caller is not None:
                thread.caller.before_read(array)
            return stock(array, *args, **kwargs)

        read.__doc__ = stock.__doc__
        return read

    def block(stock: Any, arrays: Sequence[Any]) -> None:
        for array in arrays if thread.caller is not None else ():
            thread.caller.before_read(array)
        stock(arrays)

    # JAX launches from C++ once a program has started with the same settings, and a callback's are its own.
    def launch(stock: Any, program: Any, *args: Any) -> Any:
        if thread.caller is not None:
            thread.caller.before_launch(program._local_devices)
        return stock(program, *args)

    yield from ((ArrayImpl, name, checked) for name in _METHODS)
    yield from ((ArrayImpl, name, lambda stock: property(checked(stock.fget))) for name in _PROPERTIES)
    yield xla_client, "batched_block_until_ready", around(block)
    yield ExecuteReplicated, "__call__", around(launch)


def waits_are_checked() -> bool:
    def stop(_: Any) -> None:
        raise InterruptedError

    def is_stopped(wait: Any) -> bool:
        array = scalar()
        thread.caller = SimpleNamespace(before_read=stop, before_launch=stop)
        with contextlib.suppress(InterruptedError):
            wait(array)
            return False
        return True

    waits = [
        float,
        np.asarray,
        *map(operator.methodcaller, _METHODS[1:]),
        operator.attrgetter("__cuda_array_interface__"),
        lambda x: jax.block_until_ready([x, x]),
        jax.jit(lambda x: -x),
    ]
    return all(map(is_stopped, waits))
