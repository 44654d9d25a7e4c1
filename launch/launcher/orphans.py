"""Keeps hold of the processes that ranks start, even those that leave their group and outlive their rank."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Container

import psutil

_PR_SET_CHILD_SUBREAPER = 36


class Descendants:
    """The processes that this one starts from now on, and theirs. On Linux it adopts the orphans."""

    def __init__(self) -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._earlier = psutil.Process().children()  # As after `monitor & exec shunter launch`.

    def kill(self) -> None:
        for child in set(psutil.Process().children()) - set(self._earlier):
            family = [child]
            with contextlib.suppress(psutil.Error):
                family += child.children(recursive=True)
            for process in family:
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def bury_orphans(self, awaited: Container[int]) -> None:
        """Collects the children that have ended, but for those whose status someone else is to collect."""
        with contextlib.suppress(ChildProcessError):
            while sys.platform == "linux":
                ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                if ended is None or ended.si_pid in awaited:
                    return
                os.waitpid(ended.si_pid, 0)
