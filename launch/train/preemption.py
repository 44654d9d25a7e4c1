"""Signals to stop: leave at once while there is nothing to lose, and afterwards ask the loop to save."""

import os
import signal
import socket
import threading
from typing import Any, Self

from shunter.launch.distributed import heartbeat


class Preemption:
    """Watches for the signals while it is entered, which only the main thread may do."""

    def __init__(self) -> None:
        self.signal = 0  # The first that came.
        self._deferred = False

    def defer(self) -> None:
        """From here on there is work to save: a signal is only noted, unless it is a second Ctrl-C."""
        self._deferred = True

    def __enter__(self) -> Self:
        # Python runs a handler only between bytecodes, and a compile can take minutes. The wake-up
        # descriptor is written at once, so a thread does the work.
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._wakeup = signal.set_wakeup_fd(self._writer.fileno())
        heeded = heartbeat.heeded_stop_signals()
        self._handlers = {number: signal.signal(number, lambda *_: None) for number in heeded}
        self._watcher = threading.Thread(target=self._watch, name="shunter-signals", daemon=True)
        self._watcher.start()
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(self._wakeup)
        self._writer.close()
        self._watcher.join()
        self._reader.close()

    def _watch(self) -> None:
        while received := self._reader.recv(1):
            if (number := received[0]) not in self._handlers:
                continue
            name = signal.Signals(number).name
            if not self._deferred:
                _leave(f"stopped by {name} before the first step, with nothing new to save.", number)
            elif self.signal and number == signal.SIGINT:
                _leave(
                    "stopped by a second Ctrl-C. The steps since the last checkpoint are not saved.", number
                )
            self.signal = self.signal or number


def _leave(message: str, number: int) -> None:
    try:
        # A progress bar hides the cursor.
        os.write(2, b"\x1b[?25h\n" * os.isatty(2) + f"shunter: {message}\n".encode())
    finally:
        os._exit(128 + number)
