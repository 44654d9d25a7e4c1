"""The order in which a compiled program runs its work, on each stream and on the host."""

import dataclasses
import itertools

from shunter.runtime import records
from shunter.runtime.explain.calls import callback_of
from shunter.runtime.explain.rows import Span
from shunter.runtime.hlo.flow import COLLECTIVES, Flow, Step

_NO_WORK = ("bitcast", "constant", "after-all", "partition-id", "call", "async", "while", "conditional")


def schedule(flow: Flow) -> list[Span]:
    """A loop's body appears once. Neighbours that are alike become one span."""
    works = [not step.scope.fused and step.opcode not in _NO_WORK for step in flow.steps]
    position = [0, *itertools.accumulate(works)]
    spans: list[Span] = []
    latest: dict[str, int] = {}
    for step in itertools.compress(flow.steps, works):
        span = Span(*_described(step), position[step.start], position[step.end])
        last = spans[latest[span.lane]] if span.lane in latest else None
        if last and (last.kind, last.label) == (span.kind, span.label) and last.end >= span.start:
            spans[latest[span.lane]] = dataclasses.replace(last, end=max(last.end, span.end))
        else:
            latest[span.lane] = len(spans)
            spans.append(span)
    return spans


def _described(step: Step) -> tuple[str, str, str]:
    turns = f" ×{step.scope.count}" if step.scope.count > 1 else ""
    if step.opcode in COLLECTIVES:
        return "collectives", "collective", step.opcode + turns
    if callback := callback_of(step):
        return "host", "callback", f"{callback.kind} {callback.function}{turns}"
    ends = {value.array.on_host for value in (*step.operands[:2], *step.results) if value.array.size > 1}
    if len(ends) == 2 and step.scope.lane != "host":
        to_host = any(value.array.on_host for value in step.results)
        return "transfers", "transfer", ("to the host" if to_host else "to the device") + turns
    marks = records.records_in(step.name)
    if kernel := next((mark for mark in marks if isinstance(mark, records.KernelCall)), None):
        kind = "fallback" if kernel.fallback else "kernel"
        return step.scope.lane, kind, f"{kernel.op}: {kernel.implementation}{turns}"
    regions = [mark.name for mark in marks if isinstance(mark, records.Region)]
    return step.scope.lane, "other", (regions[-1] if regions else "XLA") + turns
