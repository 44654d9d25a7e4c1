"""Runs a job to its end: watches each attempt, ends it on every node, and restarts it.

Any node may raise an alarm, which node 0 passes to all. Each then ends its ranks and sends their states to
node 0, which sends back one diagnosis, so that all launchers print the same cause and restart together.
"""

import dataclasses
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

from shunter.launch.distributed import heartbeat
from shunter.launch.distributed.protocol import Message
from shunter.launch.distributed.rendezvous import name_all
from shunter.launch.launcher.diagnosis import Diagnosis, RankState, after_exit, after_stall, after_stop
from shunter.launch.launcher.entry import STOPPED_STATUSES
from shunter.launch.launcher.job import Attempt, Job
from shunter.launch.launcher.output import say
from shunter.launch.launcher.peers import Peers, meet
from shunter.launch.launcher.ranks import NodeRanks

_TICK_SECONDS = 0.05
# A rank's death is visible a moment after its peers have lost their connections to it.
_SETTLE_SECONDS = 0.25
# After a request to stop, what the others get once one rank has died of it.
_LINGER_SECONDS = 3.0
# The first step follows loading and compiling, so it gets at least this, and ten times --stall.
_FIRST_STEP_SECONDS = 600.0


class _StopRequests:
    """Counts the signals to stop. While there are no ranks to tell, any one ends the launcher."""

    def __init__(self) -> None:
        self.deferred = False
        self.signals: list[int] = []
        for number in heartbeat.heeded_stop_signals():
            signal.signal(number, self._note)

    def _note(self, number: int, _: FrameType | None) -> None:
        if not self.deferred:
            raise SystemExit(128 + number)
        self.signals.append(number)


def supervise(job: Job) -> int:
    """Returns the job's exit status."""
    requests = _StopRequests()
    number = 0
    while True:
        attempt, peers = meet(job, number)
        requests.deferred = True
        diagnosis = _Watch(job, attempt, peers, requests).run()
        requests.deferred = False
        peers.close()
        if diagnosis.message:
            say(diagnosis.message)
        number = attempt.number + 1
        if not diagnosis.restartable or number > job.restarts or requests.signals:
            return diagnosis.status
        say(f"Restart {number} of {job.restarts}.")


class _Watch:
    """One attempt, as one node sees it."""

    def __init__(self, job: Job, attempt: Attempt, peers: Peers, requests: _StopRequests) -> None:
        self._job, self._peers, self._requests = job, peers, requests
        self._leads = job.node == 0
        self._ranks = NodeRanks(job, attempt)
        self._alarm: Message | None = None
        self._stopping_since: float | None = None
        self._first_death: float | None = None
        self._finished: set[int] = set()
        self._states: dict[int, list[RankState]] = {}
        self._diagnosis: Diagnosis | None = None

    def run(self) -> Diagnosis:
        while self._alarm is None:
            self._listen()
            self._ranks.refresh()
            self._check()
        if self._alarm["cause"] != "finished":
            time.sleep(_SETTLE_SECONDS)
        # Ending can take longer than the other nodes put up with silence.
        with ThreadPoolExecutor(1) as pool:
            ending = pool.submit(self._ranks.end, with_stacks=self._alarm["cause"] == "stall")
            while not ending.done():
                self._listen(ranks_too=False)
        return self._decide(ending.result()) if self._leads else self._await_diagnosis(ending.result())

    def _listen(self, *, ranks_too: bool = True) -> None:
        channels = [rank.channel for rank in self._ranks.all] if ranks_too else []
        for node, message in self._peers.receive(_TICK_SECONDS, channels):
            if "stop" in message:
                self._stop()
            elif "cause" in message:
                self._raise_alarm(message)
            elif "finished" in message:
                self._finished.add(node)
            elif "states" in message:
                self._states[node] = [RankState(**state) for state in message["states"]]
            elif "diagnosis" in message:
                self._diagnosis = Diagnosis(**message["diagnosis"])

    def _raise_alarm(self, alarm: Message) -> None:
        if self._alarm is None:
            self._alarm = alarm
            self._peers.send(alarm)

    def _stop(self) -> None:
        if self._stopping_since is None and self._alarm is None:
            self._stopping_since = time.monotonic()
            self._peers.send({"stop": True})
            self._ranks.terminate()

    def _check(self) -> None:
        if self._requests.signals:
            self._stop()
        if self._peers.lost:
            self._raise_alarm({"cause": "node"})
        elif alarm := (self._trouble() if self._stopping_since is None else self._trouble_stopping()):
            self._raise_alarm(alarm)
        elif self._job.node not in self._finished and not any(rank.running for rank in self._ranks.all):
            self._finished.add(self._job.node)
            self._peers.send({"finished": True})
        if self._leads and len(self._finished) == self._job.nodes:
            self._raise_alarm({"cause": "finished"})

    def _someone_never_joined(self) -> bool:
        ranks = self._ranks.all
        return any(r.running and r.state.joining for r in ranks) and any(
            not (r.running or r.state.joining) for r in ranks
        )

    def _trouble(self) -> Message | None:
        if any(rank.state.status for rank in self._ranks.all) or self._someone_never_joined():
            return {"cause": "exit"}
        if stall := self._job.stall_seconds:
            for rank in self._ranks.all:
                allowed = max(_FIRST_STEP_SECONDS, 10 * stall) if rank.state.step is None else stall
                if rank.running and time.monotonic() - rank.last_heard > allowed:
                    return {"cause": "stall", "seconds": allowed}
        return None

    def _trouble_stopping(self) -> Message | None:
        assert self._stopping_since is not None
        now = time.monotonic()
        if self._requests.signals.count(signal.SIGINT) > 1:
            return {"cause": "exit"}
        if now - self._stopping_since > self._job.grace_seconds:
            return {"cause": "exit", "grace": self._job.grace_seconds}
        died = any(rank.state.status not in (None, 0, *STOPPED_STATUSES) for rank in self._ranks.all)
        if self._first_death is None and (died or self._someone_never_joined()):
            self._first_death = now
        if self._first_death is not None and now - self._first_death > _LINGER_SECONDS:
            return {"cause": "exit"}
        return None

    def _decide(self, own: list[RankState]) -> Diagnosis:
        assert self._alarm is not None
        while set(self._peers.links) - set(self._states):
            self._listen(ranks_too=False)
        states = own + [state for node in sorted(self._states) for state in self._states[node]]
        if silent := set(self._peers.lost) - set(self._states):
            diagnosis = self._lost(min(silent))
        elif self._stopping_since is not None:
            diagnosis = after_stop(states, self._alarm.get("grace"))
        elif self._alarm["cause"] == "stall":
            diagnosis = after_stall(states, self._alarm["seconds"])
        else:
            diagnosis = after_exit(states)
        self._peers.send({"diagnosis": dataclasses.asdict(diagnosis)})
        # The others hang up first: closing with heartbeats unread resets the link, and loses the diagnosis.
        while self._peers.links:
            self._listen(ranks_too=False)
        return diagnosis

    def _await_diagnosis(self, own: list[RankState]) -> Diagnosis:
        self._peers.send({"states": [dataclasses.asdict(state) for state in own]})
        while self._diagnosis is None and self._peers.links:
            self._listen(ranks_too=False)
        return self._diagnosis or self._lost(0)

    def _lost(self, node: int) -> Diagnosis:
        count = self._job.ranks_per_node
        ranks = name_all("rank", range(node * count, (node + 1) * count))
        message = f"Lost node {node} ({ranks}): {self._peers.lost[node]}. Check that machine and its network."
        return Diagnosis(1, message, restartable=self._stopping_since is None)
