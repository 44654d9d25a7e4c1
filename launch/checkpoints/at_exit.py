"""Finishes the saves that a program has not waited for when it ends."""

import concurrent.futures.thread  # noqa: F401 (its exit hook must be older than ours, and so run later)
import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable

# Orbax starts threads throughout a save, which Python 3.12.0 to 3.12.2 refuse once the program has ended.
CAN_FINISH = sys.version_info >= (3, 12, 3)

waits: set[Callable[[], object]] = set()  # One for each save that is yet to be waited for.


def _finish() -> None:
    failed = False
    for wait in list(waits):
        try:
            wait()
        except BaseException as error:
            logging.getLogger("shunter").error("A save was not finished: %s", str(error) or repr(error))
            failed = True
    if failed:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)  # An exception here would leave the exit status at 0.


# By the time of `atexit`, thread pools take no more work.
threading._register_atexit(_finish)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=waits.clear)
