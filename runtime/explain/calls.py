"""The kernels and host callbacks that are left in a compiled program."""

import collections
import dataclasses
import re
from pathlib import PurePath

import shunter
from shunter.runtime import records
from shunter.runtime.explain import compiling, rows
from shunter.runtime.hlo.flow import Flow, Step
from shunter.runtime.hlo.parser import Instruction

_LIBRARY = PurePath(shunter.__file__).parent
_JAX_CALLBACK = re.compile(r"xla_\w*python_\w+_callback")
_OWN_CALLBACKS = ("shunter_call", "shunter_tap")


@dataclasses.dataclass
class Call:
    """The instructions that serve one call of an op."""

    record: records.KernelCall
    module: str
    steps: list[Step] = dataclasses.field(default_factory=list)


def kernel_calls(flow: Flow) -> list[Call]:
    calls: dict[tuple[int, records.KernelCall], Call] = {}
    for step in flow.steps:
        # XLA shares constants among calls, and keeps the name of any one of them.
        if step.opcode in ("constant", "broadcast", "iota"):
            continue
        module = ""
        for site, record in records.sited_records_in(step.name):
            if isinstance(record, records.Module):
                module = record.path
            elif isinstance(record, records.KernelCall):
                calls.setdefault((site, record), Call(record, module)).steps.append(step)
    return [calls[key] for key in sorted(calls, key=lambda key: key[0])]


def kernels(flow: Flow) -> list[rows.Kernel]:
    return [_kernel(flow, call) for call in kernel_calls(flow)]


def fused_calls(flow: Flow) -> list[records.Fusions]:
    scopes = dict.fromkeys(step.name.rpartition("/")[0] for step in flow.steps)
    found = {
        r.call: r for scope in scopes for r in records.records_in(scope) if isinstance(r, records.Fusions)
    }
    return [found[call] for call in sorted(found)]


def _kernel(flow: Flow, call: Call) -> rows.Kernel:
    record = call.record
    instructions = [step.instruction for step in call.steps]

    def present(pattern: str) -> bool:
        return any(re.search(pattern, _with_operand_shapes(step)) for step in call.steps)

    return rows.Kernel(
        op=record.op,
        implementation=record.implementation,
        reason=record.reason,
        fallback=record.fallback,
        module=call.module,
        source=next(filter(None, (_source_of(flow, each) for each in instructions[:8])), ""),
        shard_shapes=record.shard_shapes,
        tiling=record.tiling,
        rejected=dict(record.rejected),
        gathered=record.gathered,
        notes=record.notes,
        confirmed={what: present(pattern) for what, pattern in record.expects},
    )


def _with_operand_shapes(step: Step) -> str:
    operands = ", ".join(str(value.array) for value in step.operands)
    return f"{step.instruction.shape} {step.opcode}({operands}), {step.instruction.attributes}"


def _source_of(flow: Flow, instruction: Instruction) -> str:
    """The innermost `file:line` of the user's that led to the instruction, or ""."""
    for file, line in flow.module.stack(instruction):
        if file == PurePath(compiling.__file__):  # What lies further out only called `explain`.
            break
        if "site-packages" not in file.parts and not file.is_relative_to(_LIBRARY):
            return f"{file.name}:{line}"
    return ""


def place_of(flow: Flow, step: Step) -> str:
    """The path of the instruction's module, or else its line in the user's code."""
    modules = [record.path for record in records.records_in(step.name) if isinstance(record, records.Module)]
    return modules[-1] if modules and ":" not in step.name else _source_of(flow, step.instruction)


def callback_of(step: Step) -> records.Callback | None:
    target = step.instruction.target
    sent = step.opcode == "send" and "is_host_transfer=true" in step.instruction.attributes
    if not (sent or target in _OWN_CALLBACKS or _JAX_CALLBACK.fullmatch(target)):
        return None
    if target in _OWN_CALLBACKS and (number := step.instruction.find(r"\bid = (\d+)")) in records.callbacks:
        return records.callbacks[number]
    marks = records.records_in(step.name)
    if marked := [record for record in marks if isinstance(record, records.Callback)]:
        return marked[-1]
    if any(
        isinstance(mark, records.KernelCall) and mark.choice and mark.choice.interpreter for mark in marks
    ):
        return None  # An interpreter makes thousands.
    return records.Callback(
        kind=target.removeprefix("shunter_") if target in _OWN_CALLBACKS else "JAX callback",
        function=step.name.rpartition("/")[2],
        bytes_to_host=sum(value.array.bytes for value in step.operands),
        bytes_to_device=0 if sent else sum(value.array.bytes for value in step.results),
    )


def callbacks(flow: Flow) -> list[rows.Callback]:
    counts: collections.Counter[records.Callback] = collections.Counter()
    sending = set()
    for step in flow.steps:
        if record := callback_of(step):
            if step.opcode == "send" and record in records.records_in(step.name):
                # A TPU sends each argument apart.
                if (step.name, id(step.scope)) in sending:
                    continue
                sending.add((step.name, id(step.scope)))
            counts[record] += step.scope.count
    return [
        rows.Callback(r.kind, r.function, count, r.bytes_to_host * count, r.bytes_to_device * count, r.note)
        for r, count in counts.items()
    ]
