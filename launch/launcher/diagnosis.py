"""Works out, from the state of every rank, why an attempt ended and which rank is to blame."""

import collections
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from shunter.launch.distributed.rendezvous import name_all
from shunter.launch.launcher.entry import STOPPED_STATUSES

STALLED_STATUS = 124  # As timeout(1) has it.
_USAGE_STATUS = 2
_MOST_STACKS = 3


@dataclass
class RankState:
    rank: int
    host: str
    status: int | None = None  # Its exit status, or the one that it is about to have. Negative for a signal.
    announced: bool = False  # It reported its failure itself, as after an exception.
    ended_at: float | None = None
    step: int | None = None
    suspended: bool = False
    joining: bool = False
    trace: str = ""


@dataclass(frozen=True)
class Diagnosis:
    status: int
    message: str = ""
    restartable: bool = False


def after_exit(states: Sequence[RankState]) -> Diagnosis:
    if failed := [state for state in states if state.status]:
        return _blame(min(failed, key=_precedence))
    if any(state.status is None for state in states):
        absent = [state.rank for state in states if state.status == 0 and not state.joining]
        return Diagnosis(
            _USAGE_STATUS,
            f"{name_all('Rank', absent)} ended without calling shunter.init(), where the others wait. "
            "Every rank has to call it.",
        )
    return Diagnosis(0)


def after_stop(states: Sequence[RankState], grace_seconds: float | None) -> Diagnosis:
    """`grace_seconds` is given if the ranks ran out of it."""
    asked = 128 + signal.SIGTERM
    if crashed := [s for s in states if s.status not in (None, 0, -signal.SIGTERM, *STOPPED_STATUSES)]:
        # Once one rank has died of the signal, the others fail for want of it.
        if not any(state.status == -signal.SIGTERM for state in states):
            diagnosis = _blame(min(crashed, key=_precedence))
            return Diagnosis(diagnosis.status, diagnosis.message)
    elif grace_seconds is not None and (late := [state.rank for state in states if state.status is None]):
        return Diagnosis(
            asked,
            f"{name_all('Rank', late)} still ran {grace_seconds:g} s after SIGTERM, and got SIGKILL. "
            "If saving takes longer, raise --grace.",
        )
    return Diagnosis(0 if all(state.status == 0 for state in states) else asked, "The job stopped as asked.")


def after_stall(states: Sequence[RankState], seconds: float) -> Diagnosis:
    running = [state for state in states if state.status is None]
    if not running or any(state.status for state in states):
        return after_exit(states)
    behind = _stragglers(running)
    step = behind[0].step
    where = "before the first shunter.progress()" if step is None else f"after step {step}"
    lines = [f"The job stalled: no progress for {seconds:g} s."]
    if len(behind) == len(running) > 1:
        lines[0] += f" No rank is behind the others: all wait {where}."
    else:
        verb = "is" if len(behind) == 1 else "are"
        lines[0] += f" {name_all('Rank', [state.rank for state in behind])} {verb} behind, {where}."
    alike = collections.defaultdict(list)
    for state in behind:
        alike[_main_stack(state)].append(state)
    for group in list(alike.values())[:_MOST_STACKS]:
        suspended = ", suspended by a signal" if group[0].suspended else ""
        lines.append(f"Stack of rank {group[0].rank} on {group[0].host}{suspended}:")
        lines.append(_main_stack(group[0]) or "  It did not answer, so it is probably stuck in a driver.")
    return Diagnosis(STALLED_STATUS, "\n".join(lines), restartable=True)


def _precedence(state: RankState) -> tuple[bool, float]:
    # Ranks that lose a peer raise or abort, at times before its death is seen. They never just vanish.
    return state.announced or state.status == -signal.SIGABRT, state.ended_at or 0.0


def _blame(state: RankState) -> Diagnosis:
    assert state.status
    how = f"exited with status {state.status}"
    if state.status < 0:
        names = {member.value: member.name for member in signal.Signals}
        how = f"was killed by {names.get(-state.status, f'signal {-state.status}')}"
    message = f"Rank {state.rank} on {state.host} failed first: it {how}."
    if state.status == -signal.SIGKILL:
        message += " If nobody sent that, the machine ran out of memory."
    status = state.status if state.status > 0 else 128 - state.status
    return Diagnosis(status, f"{message}\n{state.trace}".strip(), restartable=status != _USAGE_STATUS)


def _stragglers(states: Sequence[RankState]) -> list[RankState]:
    """Ranks that wait in a collective have often finished as many steps as the one that they wait for."""
    states = [state for state in states if state.suspended or not state.trace] or states
    least = min(-1 if state.step is None else state.step for state in states)
    states = [state for state in states if (-1 if state.step is None else state.step) == least]
    states = [state for state in states if not _waits_in_jax(state)] or states
    counts = collections.Counter(map(_main_stack, states))
    return [state for state in states if counts[_main_stack(state)] == min(counts.values())]


def _main_stack(state: RankState) -> str:
    """The main thread's frames, innermost last. faulthandler lists that thread last, innermost first."""
    frames = [line for line in state.trace.split("\n\n")[-1].splitlines() if line.startswith("  ")]
    return "\n".join(line for line in reversed(frames) if not re.search(r"runpy|launcher/entry\.py", line))


def _waits_in_jax(state: RankState) -> bool:
    return "/jax/" in _main_stack(state).rpartition("\n")[2]
