"""Machines made of Linux namespaces: a disk that can fill, and two nodes whose cable can be pulled."""

import contextlib
import functools
import os
import subprocess
from pathlib import Path

NEEDS = "needs iproute2, util-linux, and a kernel that lets this user make namespaces"
COORDINATOR = "10.0.0.1:29400"
CABLE = "cable"
IP = ["env", f"PATH={os.environ['PATH']}:/usr/sbin:/sbin", "ip"]

_OWN_USER = ["--user", "--map-root-user"]


@functools.cache
def available():
    trial = ["unshare", *_OWN_USER, "--net", "--mount", *IP, "link", "add", "type", "veth"]
    try:
        return subprocess.run(trial, capture_output=True).returncode == 0
    except OSError:
        return False


class Machine:
    """A network and a set of mounts of its own. A command that starts with `prefix` runs in them."""

    def __init__(self, beside=None):
        unshare = [*beside.prefix, "unshare"] if beside else ["unshare", *_OWN_USER]
        # The namespaces last until this process's input ends.
        self._holder = subprocess.Popen(
            [*unshare, "--net", "--mount", "sh", "-c", "echo; read _"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline(), NEEDS
        self.pid = self._holder.pid
        self.prefix = ["nsenter", f"--target={self.pid}", "--user", "--net", "--mount", "--wd=."]
        self.prefix.append("--preserve-credentials")
        self.run(*IP, "link", "set", "lo", "up")

    def run(self, *command):
        subprocess.run([*self.prefix, *map(str, command)], check=True)

    def view(self, path):
        """An absolute path as this machine sees it."""
        return Path(f"/proc/{self.pid}/root{path}")

    def close(self):
        self._holder.communicate()


@contextlib.contextmanager
def two_nodes():
    """Joined by one cable and to nothing else. The first has the address in `COORDINATOR`."""
    with contextlib.closing(Machine()) as first, contextlib.closing(Machine(beside=first)) as second:
        first.run(
            *IP, "link", "add", "name", CABLE, "type", "veth", "peer", "name", CABLE, "netns", second.pid
        )
        for number, node in enumerate((first, second), 1):
            node.run(*IP, "address", "add", f"10.0.0.{number}/24", "dev", CABLE)
            node.run(*IP, "link", "set", CABLE, "up")
        yield first, second
