"""The processes of one node in one attempt: starting, observing and ending them."""

import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable

import psutil

from shunter.launch.distributed import gpus, heartbeat
from shunter.launch.launcher import entry
from shunter.launch.launcher.children import module_command
from shunter.launch.launcher.diagnosis import RankState
from shunter.launch.launcher.job import Attempt, Job, rank_environment
from shunter.launch.launcher.orphans import Descendants
from shunter.launch.launcher.output import RankOutput

# Leads the ranks' process group, and kills the group when its input ends. That happens however the launcher
# dies, and reaches stopped ranks and the ranks' own children too.
_GUARD = ["/bin/sh", "-c", f"trap '' {' '.join(map(str, heartbeat.STOP_SIGNALS))}; read _; kill -s KILL 0"]

_LONGEST_TRACE = 2**16
_DRAIN_SECONDS = 3.0


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


class Rank:
    def __init__(self, job: Job, attempt: Attempt, local_rank: int, cores: set[int], group: int) -> None:
        self.state = RankState(job.rank(local_rank), socket.gethostname())
        self.last_heard = time.monotonic()
        self._traces = tempfile.TemporaryFile()  # noqa: SIM115
        self.channel, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        self.channel.setblocking(False)
        setup = {
            "channel": theirs.fileno(),
            "traces": self._traces.fileno(),
            "cores": sorted(cores),
            "is_module": job.is_module,
        }
        with theirs:
            self.process = subprocess.Popen(
                [*module_command(entry.__name__), json.dumps(setup), *job.command],
                env=rank_environment(job, attempt, local_rank, os.environ),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=(theirs.fileno(), self._traces.fileno()),
                process_group=group,
            )
        assert self.process.stdout and self.process.stderr
        log = job.logs / f"rank-{self.state.rank}.log"
        self.output = RankOutput(self.state.rank, self.process.stdout, self.process.stderr, log)

    @property
    def running(self) -> bool:
        return self.process.returncode is None

    def refresh(self) -> None:
        # In this order, so that whatever it said before it ended has been read by the time that is known.
        state, status = self.state, self.process.poll()
        with contextlib.suppress(OSError):
            while data := self.channel.recv(4096):
                message = json.loads(data)
                state.joining |= "joining" in message
                if "step" in message:
                    state.step, self.last_heard = message["step"], time.monotonic()
                if "failed" in message:
                    state.announced, state.status, state.ended_at = True, message["failed"], message["time"]
        if status is not None and state.status is None:
            state.status, state.ended_at = status, time.time()

    def is_suspended(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return self.running and psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
        return False

    def trace(self) -> str:
        """Its traceback, or the stacks that it wrote when it crashed or was asked."""
        start = max(0, os.fstat(self._traces.fileno()).st_size - _LONGEST_TRACE)
        return os.pread(self._traces.fileno(), _LONGEST_TRACE, start).decode(errors="replace").strip()

    def close(self) -> None:
        if not self.state.announced and (trace := self.trace()):
            self.output.keep(f"{trace}\n".encode())
        self.channel.close()
        self._traces.close()


class NodeRanks:
    def __init__(self, job: Job, attempt: Attempt) -> None:
        self._descendants = Descendants()
        self._guard = subprocess.Popen(
            _GUARD,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        cores = gpus.share_cores(job.gpus, gpus.allowed_cores()) or [set()] * job.ranks_per_node
        self.all = [Rank(job, attempt, i, cores[i], self._guard.pid) for i in range(job.ranks_per_node)]

    def refresh(self) -> None:
        for rank in self.all:
            rank.refresh()
        self._descendants.bury_orphans(
            {self._guard.pid, *(rank.process.pid for rank in self.all if rank.running)}
        )

    def terminate(self) -> None:
        """Asks the ranks alone, since their loaders' workers may be needed for one more step."""
        for rank in self.all:
            rank.process.terminate()

    def end(self, *, with_stacks: bool) -> list[RankState]:
        """Kills every process, and returns how the ranks stood just before."""
        self.refresh()
        states = [dataclasses.replace(rank.state, suspended=rank.is_suspended()) for rank in self.all]
        if with_stacks:
            self._collect_stacks()
        failing = [rank.process for rank in self.all if rank.state.announced]
        _wait_until(lambda: all(p.poll() is not None for p in failing), heartbeat.EXIT_SECONDS)
        self._kill()
        deadline = time.monotonic() + _DRAIN_SECONDS
        for rank, state in zip(self.all, states, strict=True):
            rank.output.drain(deadline)
            state.trace = rank.trace() or ("" if state.status is None else rank.output.last_errors().strip())
            rank.close()
        return states

    def _collect_stacks(self) -> None:
        running = [rank for rank in self.all if rank.running]
        for rank in running:
            rank.process.send_signal(entry.STACK_SIGNAL)
            rank.process.send_signal(signal.SIGCONT)  # A suspended rank answers once it runs.
        _wait_until(lambda: all(rank.trace() for rank in running), 3)
        time.sleep(0.2)  # A stack is written piece by piece.

    def _kill(self) -> None:
        self._descendants.kill()
        # For any that were started meanwhile.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        self._guard.communicate()
        # A process stuck in a driver outlives SIGKILL, and must not hold the launcher too.
        _wait_until(lambda: all(rank.process.poll() is not None for rank in self.all), 30)
