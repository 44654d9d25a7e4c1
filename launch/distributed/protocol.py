"""Control messages between the processes of a job: one JSON object a line, over a socket.

Nothing here is authenticated, so a message is only ever data, and its size is bounded.
"""

import contextlib
import errno
import json
import selectors
import socket
from typing import Any, NamedTuple, Self

from shunter.launch.errors import UsageError

LOOPBACK = "127.0.0.1"
_LONGEST_MESSAGE = 2**22
_SEND_SECONDS = 5

type Message = dict[str, Any]


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        host, _, port = text.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise UsageError(f"The coordinator {text!r} is not HOST:PORT. Write it like node0:29400.")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Link:
    """One end of a connection. A peer that goes away, or talks nonsense, leaves it `closed`."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_SEND_SECONDS)
        self.connection = connection
        self.closed = False
        self._unfinished = b""

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, message: Message) -> None:
        # A peer that has gone shows when it is next read.
        with contextlib.suppress(OSError):
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Message]:
        """Reads once, so call it when the socket is readable."""
        try:
            data = self.connection.recv(2**16)
            *lines, self._unfinished = (self._unfinished + data).split(b"\n")
            messages = [json.loads(line) for line in lines]
        except (OSError, ValueError):
            data, messages = b"", []
        if data and len(self._unfinished) <= _LONGEST_MESSAGE and all(type(m) is dict for m in messages):
            return messages
        self.close()
        return []

    def close(self) -> None:
        self.closed = True
        self.connection.close()


def readable(ends: list[Any], seconds: float) -> list[Any]:
    """Waits until any of these links, sockets or pipes can be read, and returns those that can."""
    with selectors.DefaultSelector() as selector:
        for end in ends:
            selector.register(end, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(seconds)]


def listen(address: Address) -> socket.socket:
    """Listens on that address and no other."""
    try:
        family, *_, resolved = min(socket.getaddrinfo(*address, type=socket.SOCK_STREAM))  # IPv4 first
        return socket.create_server(resolved, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UsageError(
                f"Port {address.port} on {address.host} is in use. End the job that holds it, or name "
                "another port in --coordinator or SHUNTER_COORDINATOR."
            ) from None
        raise UsageError(
            f"Cannot listen on {address}: {error.strerror}. The coordinator must be an address of the "
            "machine that runs rank 0; set it with --coordinator or SHUNTER_COORDINATOR."
        ) from None


def free_port(host: str) -> int:
    with listen(Address(host, 0)) as server:
        return int(server.getsockname()[1])
