"""A rank's heartbeat: it reports its steps to its launcher, and leaves promptly on failure. Needs no JAX."""

import contextlib
import itertools
import json
import math
import os
import signal
import socket
import sys
import threading
import time

from shunter.launch.distributed.protocol import Message

# What a failed rank's threads and exit handlers get, to flush their logs.
EXIT_SECONDS = 4.0
_SECONDS_BETWEEN_SIGNS = 1.0

# Requests to save and stop. SIGHUP is a closed terminal, and the last three are schedulers' warnings.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)

_steps = itertools.count(1)
_channel: socket.socket | None = None
_failure: int | None = None
_last_sign = -math.inf


def progress(step: int | None = None) -> None:
    """Tells `shunter launch --stall` that this rank has finished a step. Without a launcher it does nothing.

    It never waits, neither for the device nor for the launcher.

    Args:
        step: The number to show if the job stalls. By default the calls are counted.
    """
    if _channel is not None:
        report({"step": next(_steps) if step is None else int(step)})


def preparing() -> None:
    """Starts the first step's deadline afresh. It is cheap enough to call for each item of a long task."""
    global _last_sign
    if _channel is not None and time.monotonic() - _last_sign > _SECONDS_BETWEEN_SIGNS:
        _last_sign = time.monotonic()
        report({"step": None})


def heeded_stop_signals() -> list[signal.Signals]:
    """Leaves out those that this process was told to ignore, as `nohup` does with SIGHUP."""
    always = (signal.SIGTERM, signal.SIGINT)  # A shell ignores SIGINT in whatever it starts with `&`.
    return [
        number for number in STOP_SIGNALS if number in always or signal.getsignal(number) != signal.SIG_IGN
    ]


def connect(descriptor: int) -> None:
    global _channel
    _channel = socket.socket(fileno=descriptor)
    _channel.setblocking(False)
    _channel.set_inheritable(False)


def report(message: Message) -> None:
    if _channel is not None:
        with contextlib.suppress(OSError):
            _channel.send(json.dumps(message).encode())


def abandon(status: int) -> None:
    """Makes sure that this process, which is about to exit with a failure, does not wait for its peers."""
    global _failure
    if _failure is None:
        _failure = status
        report({"failed": status, "time": time.time()})
        timer = threading.Timer(EXIT_SECONDS, leave_if_abandoned)
        timer.daemon = True
        timer.start()


def leave_if_abandoned() -> None:
    if _failure is not None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(_failure)
