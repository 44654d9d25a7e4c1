"""What deserves attention in a report, each with its fix."""

import re
from collections.abc import Iterable, Iterator, Sequence

from shunter.runtime import records
from shunter.runtime.explain import rows
from shunter.runtime.explain.collectives import ACTIVATIONS
from shunter.runtime.explain.compiling import Program
from shunter.runtime.explain.rows import Finding, readable
from shunter.runtime.hlo.flow import Flow, Value, reach
from shunter.runtime.placement.status import PlacementStatus

_WORTH_DONATING = 2**20


def _grouped[Row](pairs: Iterable[tuple[object, Row]]) -> list[list[Row]]:
    groups: dict[object, list[Row]] = {}
    for key, row in pairs:
        groups.setdefault(key, []).append(row)
    return list(groups.values())


def _listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(filter(None, names)))
    return ", ".join(distinct[:3]) + (f" and {len(distinct) - 3} more" if len(distinct) > 3 else "")


def _at(names: Iterable[str]) -> str:
    return f" at {places}" if (places := _listed(names)) else ""


def of_kernels(kernels: Sequence[rows.Kernel], platform: str) -> Iterator[Finding]:
    for same in _grouped(((k.op, k.reason, k.gathered, *k.confirmed.items()), k) for k in kernels):
        first = same[0]
        who = first.op + _at(k.module or k.source for k in same)
        if first.fallback and first.implementation == "stock":
            fix = "Leave out what no kernel serves, or pass the module's path to swap(skip=...)."
            yield Finding("fallback", f"{who} takes the stock path: {first.reason}.", fix)
        elif first.fallback and not (platform == "cpu" and _only_lacks_hardware(first)):
            fix = (
                "Change what the kernel refuses, or accept the fallback with "
                f"shunter.options(implementation={{{first.op!r}: {first.implementation!r}}})."
            )
            yield Finding("fallback", f"{who} falls back to {first.implementation}: {first.reason}.", fix)
        for gathered in first.gathered:
            fix = "Shard that operand along other dimensions, or choose axis sizes that divide it."
            yield Finding("gather", f"In {who}, {gathered}.", fix)
        for what in (what for what, present in first.confirmed.items() if not present):
            fix = "XLA has rewritten it. Try sizes that are multiples of 16, or another implementation."
            yield Finding("unconfirmed", f"{who} expects {what}, and the compiled program has none.", fix)


def of_fusions(calls: Sequence[records.Fusions]) -> Iterator[Finding]:
    for advice in dict.fromkeys(call.advice for call in calls if call.advice and not call.rows):
        yield Finding("fusion", *_problem_and_fix(advice))
    missed = (row for call in calls for row in call.rows if not row.fused)
    for same in _grouped(((row.op, row.reason), row) for row in missed):
        problem, fix = _problem_and_fix(same[0].reason)
        yield Finding("fusion", f"{same[0].op}{_at(row.source for row in same)} is not fused. {problem}", fix)


def _problem_and_fix(sentences: str) -> tuple[str, str]:
    problem, _, fix = sentences.partition(". ")
    return problem.rstrip(".") + ".", fix or "None is needed: it runs as it was written."


def of_a_model(kernels: Sequence[rows.Kernel]) -> Iterator[Finding]:
    """Finds a model that would run no kernel on any hardware. Any other fallback is a finding already."""
    if not any(kernel.is_ours or kernel.rejected or kernel.fallback for kernel in kernels):
        yield Finding(
            "kernels",
            "No kernel of ours runs in this model, so it is no faster than without shunter.",
            "Pass its loss function through shunter.fuse, which also finds layers that are written by hand. "
            "Linear layers have a kernel only with quantize='fp8'.",
        )


def _only_lacks_hardware(kernel: rows.Kernel) -> bool:
    """On a laptop every op runs its reference, and there is nothing to fix."""
    return all(part.endswith("and this call is on cpu") for part in kernel.reason.split("; "))


def of_regions(regions: Sequence[PlacementStatus]) -> Iterator[Finding]:
    for same in _grouped(((r.where, r.reason), r) for r in regions if not r.honoured):
        first, names = same[0], _listed(r.name for r in same) or "A region"
        yield Finding(
            "placement",
            f"{names} is not on {first.where}: {first.reason.rstrip('.')}.",
            "Remove the placement, or check it on the hardware that it is meant for, with target=.",
        )


def of_collectives(collectives: Sequence[rows.Collective]) -> Iterator[Finding]:
    for same in _grouped((c.axes, c) for c in collectives if c.moves == ACTIVATIONS):
        yield Finding(
            "gather",
            f"Activations are gathered over {', '.join(same[0].axes)}{_at(c.source for c in same)}: "
            f"{_listed(c.shape for c in same)}, {readable(sum(c.bytes for c in same))} in all.",
            "Keep them split with jax.lax.with_sharding_constraint. If a custom call causes it, give that "
            "call a rule with shunter.kernel.",
        )


def of_buffers(flow: Flow) -> Iterator[Finding]:
    donated = flow.module.donated
    kept = {p for p in flow.parameters if int(p.instruction.arguments) not in donated and p.array.size > 1}
    updated = []
    for output in flow.outputs:
        if found := next((v for v in _added_into(output) if v in kept and v.array == output.array), None):
            kept.remove(found)
            updated.append(found)
    if (wasted := sum(value.array.bytes for value in updated)) >= _WORTH_DONATING:
        names = _listed(re.split(r"[.\[]", value.instruction.op_name)[0] for value in updated)
        yield Finding(
            "donation",
            f"The step returns new values of {names} and keeps the old ones: {readable(wasted)}.",
            "Donate them, with jax.jit(step, donate_argnums=...).",
        )


def _added_into(output: Value) -> Iterator[Value]:
    """The values that reach `output` entry by entry through a sum, or a kernel that overwrites them."""

    def sources(value: Value) -> list[Value]:
        opaque = value.opcode in ("dot", "convolution", "custom-call")
        return [
            s for s in (overwritten(value) if opaque else value.sources) if s.array.size == output.array.size
        ]

    def overwritten(value: Value) -> list[Value]:
        aliases = value.instruction.find(r"output_to_operand_aliasing=\{(.*?\))\}") or ""
        numbers = set(map(int, re.findall(r": \((\d+),", aliases)))
        return [source for number, source in enumerate(value.sources) if number in numbers]

    def updates(value: Value) -> bool:
        in_place = value.opcode == "custom-call" and bool(overwritten(value))
        return in_place or value.opcode in ("add", "subtract", "dynamic-update-slice")

    for value in reach(output, lambda value: [] if updates(value) else sources(value)):
        if updates(value):
            yield from reach(value, sources)


def of_hardware(program: Program, memory: rows.Memory) -> Iterator[Finding]:
    if memory.limit_bytes and memory.device_bytes > memory.limit_bytes:
        yield Finding(
            "memory",
            f"The step needs {readable(memory.device_bytes)} of each device, which has "
            f"{readable(memory.limit_bytes)}.",
            "Shard it further, accumulate gradients, or use shunter.remat or shunter.offload.",
        )
    if program.target and (program.target.count or 1) > program.devices:
        yield Finding(
            "devices",
            f"The program runs on one device of {program.target}, since nothing in it is sharded.",
            f"Shard the arguments over a mesh of {program.target.count} devices, which may be abstract.",
        )
