"""Keeps a callback from waiting for ever for a device that is waiting for it.

A thread that waits inside XLA cannot be interrupted. So JAX's reads and launches are checked before they
start, on a callback's thread alone. Nothing here limits how long a callback takes.
"""

import dataclasses
import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from shunter.runtime import private_api
from shunter.runtime.private_api import waits

PATIENCE_SECONDS = 20.0

# Where JAX work inside a callback runs. No program outside one waits for it, or is waited for by it.
side_device = functools.cache(private_api.separate_cpu_device)


@dataclasses.dataclass(frozen=True)
class Caller:
    """The program that a callback runs for."""

    on_cpu: bool
    is_waiting: Callable[[], bool] = lambda: True

    def may_hold(self, devices: Iterable[Any]) -> bool:
        return any((d.platform == "cpu") == self.on_cpu and d != side_device() for d in devices)


class _Thread(threading.local):
    caller: Caller | None = None
    given_up_on: Callable[[], Any] | None = None


thread = _Thread()


@functools.cache
def watch() -> None:
    waits.before_each_read(wait_for)
    waits.before_a_first_launch(_check_launch)


def wait_for(array: Any) -> None:
    """In a callback, returns once reading `array` is safe, or raises."""
    if (caller := thread.caller) is None or _is_settled(array) or not caller.may_hold(array.devices()):
        return
    # NumPy swallows the first error and tries another way, which must not take as long again.
    again = thread.given_up_on is not None and thread.given_up_on() is array
    deadline = time.monotonic() + (0 if again else PATIENCE_SECONDS)
    while not _is_settled(array):
        if not caller.is_waiting():
            deadline = time.monotonic() + PATIENCE_SECONDS
        elif time.monotonic() >= deadline:
            thread.given_up_on = weakref.ref(array)
            raise RuntimeError(
                "A callback uses a JAX array that is still not computed, perhaps by a step that is waiting "
                "for the callback. Pass the array to the callback as an argument."
            )
        time.sleep(0.001)


def _is_settled(array: Any) -> bool:
    return array.is_deleted() or array.is_ready()


def _check_launch(devices: Sequence[Any]) -> None:
    """The launch itself waits once the steps queued behind the callback reach XLA's limit.

    Not so on one GPU: there the thread that would queue them is the one that waits for the callback.
    """
    caller = thread.caller
    if caller is not None and caller.may_hold(devices) and [d.platform for d in devices] != ["gpu"]:
        raise RuntimeError(
            f"A callback starts a program on {devices[0]}, which may be waiting for the callback. Call a "
            "plain jax.jit function, with no shardings, mesh or default device, or start it outside."
        )
