"""The trainer's own folder for JAX's compile cache."""

import contextlib
import time
from pathlib import Path

from shunter.runtime import storage

_UNUSED_SECONDS = 30 * 24 * 3600
_ENTRIES = ("*-cache", "cute_kernels/" + "[0-9a-f]" * 64)


def folder() -> Path:
    """Makes it private, since programs hold paths and source lines, and removes those long unused."""
    path = storage.cache_folder("compiled")
    with contextlib.suppress(OSError):  # A cache that cannot be written costs only the compiling.
        storage.make_folder(path)
    for entry in (entry for pattern in _ENTRIES for entry in path.glob(pattern)):
        with contextlib.suppress(OSError):  # Another rank may have removed it.
            status = entry.stat()
            if time.time() - max(status.st_atime, status.st_mtime) > _UNUSED_SECONDS:
                entry.unlink()
    return path
