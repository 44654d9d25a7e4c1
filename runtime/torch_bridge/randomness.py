"""Finds out whether torch code draws from the global generator."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def state(device: Any) -> bytes:
    """All threads share it."""
    found = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    return found.numpy().tobytes()


class _Watch(TorchDispatchMode):
    def __init__(self, device: Any) -> None:
        super().__init__()
        self._device, self.drew = device, False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Attention has this tag even with no dropout.
        before = state(self._device) if torch.Tag.nondeterministic_seeded in op.tags else None
        result = op(*args, **(kwargs or {}))
        self.drew |= before is not None and state(self._device) != before
        return result


def draws(fn: Callable[[], Any], device: Any) -> bool:
    """Runs `fn`, slowly, and watches the ops of this thread alone."""
    with _Watch(device) as watch:
        fn()
    return watch.drew
