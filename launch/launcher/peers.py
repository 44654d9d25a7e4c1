"""The links between a job's launchers during one attempt. Node 0 has one to each other node."""

import secrets
import time
from collections.abc import Iterable
from typing import Any

from shunter.launch.distributed import protocol
from shunter.launch.distributed.protocol import Address, Link, Message
from shunter.launch.distributed.rendezvous import Rendezvous, join_seconds
from shunter.launch.launcher.job import Attempt, Job

SILENCE_SECONDS = 8.0
_HEARTBEAT_SECONDS = 0.5


class Peers:
    """A node that closes its link, or stays silent too long, moves from `links` to `lost`."""

    def __init__(self, links: dict[int, Link], unread: Iterable[Message] = ()) -> None:
        self.links = links
        self.lost: dict[int, str] = {}
        self._unread = [(0, message) for message in unread]
        self._heard = dict.fromkeys(links, time.monotonic())
        self._beaten = 0.0

    def send(self, message: Message) -> None:
        for link in self.links.values():
            link.send(message)

    def receive(self, seconds: float, wake_on: Iterable[Any] = ()) -> list[tuple[int, Message]]:
        """Waits for messages, or for one of the sockets `wake_on`. Calling it keeps the links alive."""
        if time.monotonic() - self._beaten > _HEARTBEAT_SECONDS:
            self._beaten = time.monotonic()
            self.send({})
        messages, self._unread = self._unread, []
        # Taken before looking, so that this launcher's own pauses are not held against a peer.
        now = time.monotonic()
        ready = protocol.readable([*self.links.values(), *wake_on], seconds)
        for node, link in list(self.links.items()):
            if link in ready:
                self._heard[node] = time.monotonic()
                messages += [(node, message) for message in link.receive() if message]
            if link.closed:
                self._lose(node, "its launcher has gone")
            elif now - self._heard[node] > SILENCE_SECONDS:
                self._lose(node, f"nothing has come from it for {SILENCE_SECONDS:g} s")
        return messages

    def close(self) -> None:
        for link in self.links.values():
            link.close()

    def _lose(self, node: int, why: str) -> None:
        self.links.pop(node).close()
        self.lost[node] = why


def meet(job: Job, number: int) -> tuple[Attempt, Peers]:
    """Every attempt starts with a new rendezvous, so a node that was cut off or replaced can come back."""
    name = secrets.token_hex(8)
    if job.nodes == 1:
        host = protocol.LOOPBACK
        if job.coordinator:
            protocol.listen(job.coordinator).close()
        return Attempt(number, name, job.coordinator or Address(host, protocol.free_port(host))), Peers({})
    assert job.coordinator
    host = job.coordinator.host
    settings = {"-n": job.ranks_per_node, "--restarts": job.restarts, "--stall": job.stall_seconds}
    rendezvous = Rendezvous(
        "node", job.node, job.nodes, job.coordinator, "launchers", settings, join_seconds()
    )
    if job.node == 0:
        links, welcome = rendezvous.lead(lambda _: {"number": number, "name": name})
        peers = Peers(links)
    else:
        link, (welcome, *unread) = rendezvous.answer()
        peers = Peers({0: link}, unread)
    return Attempt(welcome["number"], welcome["name"], Address(host, welcome["port"])), peers
