"""Loads the native library, registers its handlers with XLA, and gives it the functions that they call."""

import collections
import functools
import hashlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from shunter import _native
from shunter.runtime import private_api

PLATFORMS = ("cpu", "cuda")

_registered: collections.Counter[str] = collections.Counter()
_lock = threading.Lock()


def load() -> None:
    """Registers the handlers. Call it before compiling a program that names one."""
    with _lock:
        _register_handlers()


@functools.cache
def _register_handlers() -> None:
    # Until a CPU client exists jaxlib queues what is registered, and then takes handlers before their types.
    private_api.side_device()
    for platform, cuda in (("cpu", False), ("CUDA", True)):
        jax.ffi.register_ffi_type(f"shunter_site_{platform}", _native.state_type(cuda), platform=platform)
        for name, stages in _native.targets(cuda).items():
            jax.ffi.register_ffi_target(name, stages, platform=platform)


class Registration:
    """Programs that name `id` can be compiled while this lives. They then keep the function themselves.

    The id follows from `name` and from how often it came before. So a script lowers to the same text in each
    run, and finds its programs in the persistent compile cache.
    """

    def __init__(
        self,
        name: str,
        run: Callable[..., Any],
        argument_dtypes: Sequence[np.dtype],
        *,
        result_count: int = 0,
        on_device: bool = False,
        has_peers: bool = False,
        muted_devices: Sequence[int] = (),
    ) -> None:
        self._handle = None
        while self._handle is None:
            with _lock:
                _registered[name] += 1
                digest = hashlib.sha256(f"{name} {_registered[name]}".encode()).digest()
            self.id = int.from_bytes(digest[:7])
            self._handle = _native.register(
                self.id, run, argument_dtypes, result_count, on_device, has_peers, muted_devices
            )
