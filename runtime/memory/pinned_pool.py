"""XLA's limit on pinned host memory. It holds for each GPU, and is read once, when the backend starts.

`import shunter` runs this, so it imports nothing heavy.
"""

import os
import sys
from pathlib import Path

from shunter.runtime.memory import cgroups

VARIABLE, XLA_DEFAULT_GIB = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64

# A pool doubles as it grows, up to its limit, so a limit of all memory would leave none for the rest.
_SHARE_OF_MEMORY = 0.75
_ROOT = Path("/")
# Tells a child process that the limit is not the user's.
_WIDENED_TO = "SHUNTER_WIDENED_HOST_MEMORY_LIMIT_GB"


def limit_gib() -> float:
    return float(os.environ.get(VARIABLE) or XLA_DEFAULT_GIB)


def limit_to_hold(gib: float) -> int:
    """With a margin for the pool's other users."""
    return int(1.1 * gib) + 8


def preallocates() -> bool:
    """Whether all of the limit is pinned at once."""
    return os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE", "").lower() in ("1", "true")


def widen() -> None:
    """Lets the pools grow into the host's memory, unless the user has chosen or it is too late."""
    if sys.platform != "linux" or VARIABLE in os.environ or preallocates():
        return
    gpus = max(1, len(list(_ROOT.glob("dev/nvidia[0-9]*"))))
    gib = int(host_share() / gpus / 2**30)
    if gib > XLA_DEFAULT_GIB and not _has_started():
        os.environ[VARIABLE] = os.environ[_WIDENED_TO] = str(gib)


def forget_widening() -> None:
    """For a program that knows what it will pin, and sets a closer limit."""
    if os.environ.pop(_WIDENED_TO, None) == os.environ.get(VARIABLE):
        os.environ.pop(VARIABLE, None)


def host_share() -> float:
    """The bytes that the pools of all this host's GPUs may take together."""
    return _SHARE_OF_MEMORY * usable_bytes()


def usable_bytes() -> int:
    """The machine's memory, or the least limit of the cgroups that hold this process."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(group.limit for group in cgroups.memory(_ROOT))])


def _has_started() -> bool:
    if "jax" not in sys.modules:
        return False
    from shunter.runtime.private_api import backends_have_started

    return backends_have_started()
