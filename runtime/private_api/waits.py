"""The places where a thread waits for a device. Each function here patches JAX, so call it once."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from shunter.runtime.private_api.patching import patch

# `float`, `print`, `tolist`, `device_get` and the like go through `_value`. NumPy tries `__buffer__` first.
_METHODS = ("__buffer__", "__dlpack__", "block_until_ready", "unsafe_buffer_pointer")
_PROPERTIES = ("_value", "__cuda_array_interface__")


def before_each_read(check: Callable[[Any], None]) -> None:
    """Calls `check(array)` before anything that may wait for an array to be computed."""
    from jax._src.array import ArrayImpl
    from jax._src.lib import xla_client

    def checked(read: Any) -> Any:
        @functools.wraps(read, assigned=("__doc__",), updated=())
        def checked_read(self: Any, *args: Any, **kwargs: Any) -> Any:
            check(self)
            return read(self, *args, **kwargs)

        return checked_read

    for name in _METHODS:
        setattr(ArrayImpl, name, checked(getattr(ArrayImpl, name)))
    for name in _PROPERTIES:
        setattr(ArrayImpl, name, property(checked(getattr(ArrayImpl, name).fget)))

    block = xla_client.batched_block_until_ready

    def checked_block(arrays: Sequence[Any]) -> None:
        for array in arrays:
            check(array)
        block(arrays)

    xla_client.batched_block_until_ready = checked_block  # type: ignore[assignment]


def before_a_first_launch(check: Callable[[Sequence[Any]], None]) -> None:
    """Calls `check(devices)` before a program starts, until it has started once with the same settings."""
    from jax._src.interpreters.pxla import ExecuteReplicated

    @patch(ExecuteReplicated, "__call__", reads=("self",))
    def launch(unchecked: Any, self: Any, *args: Any) -> Any:
        check(self._local_devices)
        return unchecked(self, *args)


def last_programs_of_other_threads() -> dict[Any, Any]:
    """Kept up to date: for each device, the token of the last program with effects from a thread but main."""
    from jax._src.dispatch import RuntimeTokenSet

    tokens = {}

    @patch(RuntimeTokenSet, "set_output_runtime_token", reads=("self", "device", "token"))
    def remember(for_its_thread: Any, self: Any, device: Any, token: Any) -> None:
        if threading.current_thread() is not threading.main_thread():
            tokens[device] = token
        for_its_thread(self, device, token)

    return tokens
