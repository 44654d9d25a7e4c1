"""Lets the devices of one process stop together when a call fails on any of them.

A device that stopped alone would leave the others in their next collective for ever. So after a call each
waits for the rest. That needs no collective, and so cannot hang a program whose devices take different
branches: if some do not come, the others go on, and never wait at that call again.
"""

import dataclasses
import threading

PATIENCE_SECONDS = 3.0

_changed = threading.Condition()
_gathering: dict[int, list["Meeting"]] = {}  # For each run of a program, the meetings that lack a device.


@dataclasses.dataclass
class Peers:
    """The local devices that run one call."""

    count: int
    diverge: bool = False

    def enter(self, run: int, device: int) -> "Meeting":
        """Joins the devices' next calls, whichever they are: each may order independent calls its own way."""
        with _changed:
            if self.diverge:
                return Meeting(self, run, abandoned=True)
            meetings = _gathering.setdefault(run, [])
            meeting = next((meeting for meeting in meetings if device not in meeting.devices), None)
            if meeting is None:
                meetings.append(meeting := Meeting(self, run))
            meeting.devices.add(device)
            if meeting.complete:
                meeting.close()
            return meeting


@dataclasses.dataclass(eq=False)
class Meeting:
    peers: Peers
    run: int
    devices: set[int] = dataclasses.field(default_factory=set)
    finished: int = 0
    failure: BaseException | None = None
    abandoned: bool = False

    @property
    def complete(self) -> bool:
        return len(self.devices) == self.peers.count

    def close(self) -> None:
        _gathering[self.run].remove(self)
        if not _gathering[self.run]:
            del _gathering[self.run]

    def leave(self, failure: BaseException | None) -> BaseException | None:
        """Returns the exception with which all the devices stop. None if they all go on."""
        with _changed:
            self.finished += 1
            if self.failure is None:
                self.failure = failure
            if self.finished == self.peers.count:
                _changed.notify_all()
            while self.finished < self.peers.count and not self.abandoned:
                finished = self.finished
                woken = _changed.wait(PATIENCE_SECONDS)
                # A device that is still in its callback is waited for, however long that takes.
                idle = not woken and finished == self.finished == len(self.devices)
                if idle and not self.complete and not self.abandoned:
                    self.abandoned = self.peers.diverge = True
                    self.close()
                    _changed.notify_all()
            return None if self.abandoned else self.failure
