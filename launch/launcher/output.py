"""Copies each rank's output to the terminal, prefixed, and to the rank's own file."""

import collections
import contextlib
import os
import re
import sys
import threading
import time
from pathlib import Path
from typing import IO

_STDOUT, _STDERR = 1, 2
_LONGEST_LINE = 2**20
# A progress bar ends its lines with a bare carriage return.
_LINE_END = re.compile(rb"(?<=\n)|(?<=\r)(?!\n)")

_terminal = threading.Lock()


def say(message: str) -> None:
    """Prints a message of the launcher's own."""
    sys.stderr.flush()
    _show(_STDERR, f"shunter: {message}\n".encode(errors="backslashreplace"))


def _show(descriptor: int, data: bytes) -> None:
    # A closed terminal or pipe is no reason to lose a run.
    with _terminal, contextlib.suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]


class RankOutput:
    """Works in threads, so that a terminal that blocks cannot hold up supervision."""

    def __init__(self, rank: int, stdout: IO[bytes], stderr: IO[bytes], log: Path) -> None:
        self._prefix = f"[rank {rank}] ".encode()
        self._log = log
        self._log_failed = False
        self._last_errors: collections.deque[bytes] = collections.deque(maxlen=10)
        self._threads = [
            threading.Thread(target=self._copy, args=ends, daemon=True)
            for ends in ((stdout, _STDOUT), (stderr, _STDERR))
        ]
        for thread in self._threads:
            thread.start()

    def drain(self, deadline: float) -> None:
        """Waits for the pipes to end. Past the deadline it waits only for a slow terminal."""
        for thread in self._threads:
            while thread.is_alive() and (time.monotonic() < deadline or _terminal.locked()):
                thread.join(0.2)

    def last_errors(self) -> str:
        lines = [line.decode(errors="replace") for line in self._last_errors.copy()]
        # Our own one-line errors explain themselves, without the warnings that came before.
        return lines[-1] if lines and lines[-1].startswith("shunter: ") else "".join(lines)

    def keep(self, data: bytes) -> None:
        """Appends to the rank's file."""
        try:
            with self._log.open("ab") as log:
                log.write(data)
        except OSError as error:
            if not self._log_failed:
                self._log_failed = True
                say(f"Cannot write {self._log}: {error.strerror}. The job goes on, and that log has a gap.")

    def _copy(self, pipe: IO[bytes], descriptor: int) -> None:
        unfinished = b""
        with pipe:
            while data := os.read(pipe.fileno(), 2**16):
                self.keep(data)
                *lines, unfinished = _LINE_END.split(unfinished + data)
                if len(unfinished) > _LONGEST_LINE:
                    lines, unfinished = [*lines, unfinished + b"\n"], b""
                self._pass_on(lines, descriptor)
        if unfinished:
            self._pass_on([unfinished + b"\n"], descriptor)

    def _pass_on(self, lines: list[bytes], descriptor: int) -> None:
        if descriptor == _STDERR:
            self._last_errors.extend(lines)
        _show(descriptor, b"".join(self._prefix + line for line in lines))
