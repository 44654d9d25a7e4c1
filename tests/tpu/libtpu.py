"""Finds libtpu, and loads it in one process of its own that has no network.

libtpu asks the cloud's metadata address for its settings unless told not to. This file must import nothing
that starts a thread: only a process with one thread can enter a user namespace.
"""

import importlib.util
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

INSTALL = "uv pip install --target .venv/libtpu --no-deps -c constraints.txt libtpu"


def library():
    """In the environment's folder but off its path, so that no other test's JAX finds it."""
    installed = importlib.util.find_spec("libtpu")
    folder = Path(installed.origin).parent if installed else Path(sys.prefix, "libtpu", "libtpu")
    path = Path(os.environ.get("TPU_LIBRARY_PATH") or folder / "libtpu.so")
    return path if path.is_file() else None


def isolate():
    """What `unshare --net` does, with `--map-current-user` for a user who is not root."""
    try:
        os.unshare(os.CLONE_NEWNET)
    except PermissionError:
        user, group = os.getuid(), os.getgid()
        os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNET)
        for name, text in (
            ("setgroups", "deny"),
            ("uid_map", f"{user} {user} 1"),
            ("gid_map", f"{group} {group} 1"),
        ):
            Path("/proc/self", name).write_text(text)


def _start(path):
    isolate()
    os.environ.update(TPU_SKIP_MDS_QUERY="1", JAX_PLATFORMS="cpu", TPU_LIBRARY_PATH=str(path))
    os.environ.update(TPU_LOG_DIR="disabled", JAX_NUM_CPU_DEVICES="4")
    os.environ.update(JAX_DISABLE_MOST_OPTIMIZATIONS="0", XLA_FLAGS="")  # It compiles as it does for users.


def process(initializer=None, *args):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer, args)


def can_isolate():
    with process() as trial:
        return hasattr(os, "unshare") and trial.submit(isolate).exception() is None


def compiler():
    """An executor for the functions of programs.py."""
    return process(_start, library())
