"""Holds torch's autograd graphs from a forward pass to its backward pass, which JAX links by a number.

A program does not say when it is done with that number. So a tape that has been used waits for the function's
next forward pass, since a Jacobian uses it many times. Few are never used: where a program ignores the
number, the forward pass records nothing.
"""

import collections
import dataclasses
import itertools
import threading
import weakref
from typing import Any

from shunter.runtime.host.calls import Execution

# Outside `jit`, `grad` may run this many programs that call a function before it starts to go back.
MOST_WAITING_PROGRAMS = 1024


@dataclasses.dataclass
class Tape:
    inputs: list[Any]
    outputs: list[Any]
    made: Execution
    is_held: bool = False


class Tapes:
    """Those of one function. No tape has the number 0."""

    def __init__(self) -> None:
        self._tapes: dict[int, Tape] = {}
        self._count, self._lock = itertools.count(), threading.RLock()  # A finalizer may run at any time.
        # The numbers of the tapes that nothing holds: the used ones by device, and the rest by program.
        self._spent: dict[int, set[int]] = collections.defaultdict(set)
        self._waiting: dict[int, set[int]] = {}

    def make_room(self, device: int) -> None:
        with self._lock:
            numbers = self._spent.pop(device, set())
            if len(self._waiting) > MOST_WAITING_PROGRAMS:
                numbers |= self._waiting.pop(next(iter(self._waiting)))
            for number in numbers:
                self._tapes.pop(number, None)

    def add(self, tape: Tape) -> int:
        with self._lock:
            number = next(self._count) % (2**31 - 1) + 1
            self._tapes[number] = tape
            self._waiting.setdefault(tape.made.run, set()).add(number)
            return number

    def use(self, number: int) -> Tape | None:
        with self._lock:
            if (tape := self._stop_waiting(number)) and not tape.is_held:
                self._spent[tape.made.device].add(number)
            return tape

    def hold(self, number: int, owner: Any) -> None:
        """Keeps a tape while `owner` lives. By then a backward pass may be queued, so it is only spent."""

        def release(tape: Tape) -> None:
            tape.is_held = False
            self.use(number)

        with self._lock:
            if tape := self._stop_waiting(number):
                tape.is_held = True
                weakref.finalize(owner, release, tape).atexit = False

    def _stop_waiting(self, number: int) -> Tape | None:
        if (tape := self._tapes.get(number)) and tape.made.run in self._waiting:
            self._waiting[tape.made.run].discard(number)
            if not self._waiting[tape.made.run]:
                del self._waiting[tape.made.run]
        return tape
