"""The first meeting of a job's ranks, or of its launchers: who is missing, and whose settings differ.

JAX's own start-up aborts the process on a port in use or a late rank, and compares nothing.
"""

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shunter.launch.distributed.protocol import Address, Link, Message, free_port, listen, readable
from shunter.launch.errors import UsageError

_DEFAULT_SECONDS = 300.0
_RETRY_SECONDS = 0.1
_LONGEST_SHOWN_VALUE = 120


def join_seconds() -> float:
    """How long the members of a job wait for each other."""
    text = os.environ.get("SHUNTER_JOIN_TIMEOUT", _DEFAULT_SECONDS)
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise UsageError(f"SHUNTER_JOIN_TIMEOUT={text} is not a time. Give a number of seconds, such as 300.")


def name_all(noun: str, numbers: Iterable[int]) -> str:
    """'rank 3', or 'ranks 1, 4-7'."""
    numbers = sorted(numbers)
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{noun}{'s' * (len(numbers) > 1)} {listed}"


@dataclass(frozen=True)
class Rendezvous:
    noun: str  # "rank" or "node"
    number: int
    count: int
    address: Address
    job: str
    settings: Mapping[str, Any]
    seconds: float
    report: Any = None  # What this member tells member 0 of itself, as JSON.

    def lead(self, welcome_for: Callable[[list[Any]], Message]) -> tuple[dict[int, Link], Message]:
        """As member 0, waits for the others, and sends each the reason for failing, or else the welcome
        for their reports, with a "port" that is free on this machine."""
        links: dict[int, Link] = {}
        try:
            reports = self._admit(links)
            welcome = welcome_for([reports[number] for number in range(self.count)])
        except UsageError as error:
            for link in links.values():
                link.send({"error": str(error)})
                link.close()
            raise
        welcome = {**welcome, "port": free_port(self.address.host)}
        for link in links.values():
            link.send(welcome)
        return links, welcome

    def answer(self) -> tuple[Link, list[Message]]:
        """As another member, returns the link to member 0 and what it has sent, the welcome first."""
        deadline = time.monotonic() + self.seconds
        while not (answer := self._ask(self._connect())):
            # A node may be replaced, as after a preemption. A rank's starter would start all of them again.
            if self.noun == "rank" or time.monotonic() > deadline:
                raise UsageError(
                    f"No answer came from {self.noun} 0 at {self.address}. Either it has ended, or another "
                    f"program has port {self.address.port}. See its output, or name another port."
                )
            time.sleep(_RETRY_SECONDS)
        return answer

    def _ask(self, link: Link) -> tuple[Link, list[Message]] | None:
        link.send(self._hello())
        # Member 0 was listening before this began, so its deadline, which names the culprit, comes first.
        deadline = time.monotonic() + self.seconds + 5
        while not link.closed and readable([link], deadline - time.monotonic()):
            if messages := link.receive():
                if "error" not in messages[0]:
                    return link, messages
                link.close()
                raise UsageError(str(messages[0]["error"]))
        link.close()
        return None

    def _hello(self) -> Message:
        settings = self._all_settings()
        return {"job": self.job, "number": self.number, "settings": settings, "report": self.report}

    def _all_settings(self) -> dict[str, str]:
        settings = {f"number of {self.noun}s": self.count, **self.settings}
        return {name: json.dumps(_comparable(value)) for name, value in settings.items()}

    def _connect(self) -> Link:
        deadline = time.monotonic() + self.seconds
        while True:
            try:
                connection = socket.create_connection(self.address, timeout=min(self.seconds, 5))
                # Retrying a closed port on one's own machine can end in a connection to oneself.
                if connection.getsockname() != connection.getpeername():
                    return Link(connection)
                connection.close()
            except OSError as error:
                if time.monotonic() > deadline:
                    raise UsageError(
                        f"{self.noun.capitalize()} 0 did not arrive at {self.address} within "
                        f"{self.seconds:g} s ({error.strerror or error}). Check that it was started and that "
                        "this address reaches it, or raise SHUNTER_JOIN_TIMEOUT."
                    ) from None
            time.sleep(_RETRY_SECONDS)

    def _admit(self, links: dict[int, Link]) -> dict[int, Any]:
        reports = {0: self.report}
        deadline = time.monotonic() + self.seconds
        differences: dict[int, str] = {}
        connected: list[Link] = []
        with listen(self.address) as server:
            bound = server.getsockname()[0]
            while len(links) < self.count - 1 and time.monotonic() < deadline:
                for link in readable([server, *connected], deadline - time.monotonic()):
                    if link is server:
                        connected.append(Link(server.accept()[0]))
                    elif (hello := link.receive()) and link not in links.values():
                        if not self._accepts(hello[0], link, links):
                            link.close()
                            continue
                        number = hello[0]["number"]
                        links[number], reports[number] = link, hello[0].get("report")
                        if difference := self._difference(number, hello[0]["settings"]):
                            differences[number] = difference
                            # Long enough to tell the others, but a wrong count may never be reached.
                            deadline = min(deadline, time.monotonic() + 5)
                # A member may leave, as a pod that is preempted while it waits. Another may take its place.
                for number in [number for number, link in links.items() if link.closed]:
                    del links[number]
                connected = [link for link in connected if not link.closed]
        if differences:
            raise UsageError(differences[min(differences)])
        if missing := set(range(1, self.count)) - set(links):
            # Debian and Ubuntu give a machine's own name to 127.0.1.1.
            hint = f" Here that name means {bound}, which no other machine reaches: give an IP address."
            raise UsageError(
                f"{name_all(self.noun, missing).capitalize()} of {self.count} did not arrive at "
                f"{self.address} within {self.seconds:g} s. Check that each {self.noun} was started and can "
                "reach that address, or raise SHUNTER_JOIN_TIMEOUT."
                + hint
                * (bound.startswith("127.") and bound != self.address.host)
            )
        return reports

    def _accepts(self, hello: Message, link: Link, links: Mapping[int, Link]) -> bool:
        number = hello.get("number")
        if hello.get("job") != self.job or type(number) is not int or type(hello.get("settings")) is not dict:
            link.send({"error": f"Another job is using {self.address}. Name another port."})
        elif number in links and not links[number].closed:
            link.send({"error": f"The job already has a {self.noun} {number}. Give each its own number."})
        else:
            return True
        return False

    def _difference(self, number: int, theirs: Mapping[str, Any]) -> str | None:
        def shown(settings: Mapping[str, Any], name: str) -> str:
            return str(settings.get(name, "nothing"))[:_LONGEST_SHOWN_VALUE]

        ours = self._all_settings()
        names = [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
        if not names:
            return None
        listed = "; ".join(f"{name} is {shown(theirs, name)}, not {shown(ours, name)}" for name in names)
        return (
            f"The settings of {self.noun} {number} differ from those of {self.noun} 0: {listed}. "
            f"Start every {self.noun} with the same."
        )


def _comparable(value: Any) -> Any:
    """As JSON that does not depend on the process, as a set's order and a function's address do."""
    if isinstance(value, Mapping):
        return {str(key): _comparable(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_comparable, value), key=str)
    if isinstance(value, bool | int | float | str | None):
        return value
    return getattr(value, "__qualname__", None) or str(value)
