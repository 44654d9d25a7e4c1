"""Keeps a callback from waiting for ever for a device that is waiting for it.

A thread that waits inside XLA cannot be interrupted. So JAX's reads and launches are checked before they
start, on a callback's thread alone. Nothing here limits how long a callback takes.
"""

import contextvars
import dataclasses
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from shunter.runtime.private_api import side_device

PATIENCE_SECONDS = 20.0

_given_up_on = contextvars.ContextVar[Callable[[], Any]]("given_up_on", default=lambda: None)


@dataclasses.dataclass(frozen=True)
class Caller:
    """The program that a callback runs for."""

    on_cpu: bool
    is_waiting: Callable[[], bool] = lambda: True

    def _may_hold(self, devices: Iterable[Any]) -> bool:
        return any((d.platform == "cpu") == self.on_cpu and d != side_device() for d in devices)

    def before_read(self, array: Any) -> None:
        """Returns once reading `array` is safe, or raises."""
        if _is_settled(array) or not self._may_hold(array.devices()):
            return
        # NumPy swallows the first error and tries another way, which must not take as long again.
        again = _given_up_on.get()() is array
        deadline = time.monotonic() + (0 if again else PATIENCE_SECONDS)
        while not _is_settled(array):
            if not self.is_waiting():
                deadline = time.monotonic() + PATIENCE_SECONDS
            elif time.monotonic() >= deadline:
                _given_up_on.set(weakref.ref(array))
                raise RuntimeError(
                    "A callback uses a JAX array that is still not computed, perhaps by a step that is "
                    "waiting for the callback. Pass the array to the callback as an argument."
                )
            time.sleep(0.001)

    def before_launch(self, devices: Sequence[Any]) -> None:
        """The launch itself waits once the steps queued behind the callback reach XLA's limit.

        Not so on one GPU: there the thread that would queue them is the one that waits for the callback.
        """
        if self._may_hold(devices) and [d.platform for d in devices] != ["gpu"]:
            raise RuntimeError(
                f"A callback starts a program on {devices[0]}, which may be waiting for the callback. Call a "
                "plain jax.jit function, with no shardings, mesh or default device, or start it outside."
            )


def _is_settled(array: Any) -> bool:
    return array.is_deleted() or array.is_ready()
