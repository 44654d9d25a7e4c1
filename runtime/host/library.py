"""Loads the native library, and registers its handlers with XLA."""

import functools
import threading

import jax

from shunter import _native
from shunter.runtime import private_api

PLATFORMS = ("cpu", "cuda")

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
