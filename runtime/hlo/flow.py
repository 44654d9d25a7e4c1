"""A compiled program as one flat graph of arrays, with its calls, fusions, loops and tuples opened."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jax import tree

from shunter.runtime.hlo.parser import Array, Computation, Instruction, Module

COLLECTIVES = (
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-broadcast",
    "collective-permute",
    "ragged-all-to-all",
    "reduce-scatter",
)
_PASSING = ("opt-barrier", "add-dependency", "domain")


@dataclasses.dataclass(eq=False)
class Value:
    array: Array
    opcode: str
    instruction: Instruction
    sources: list["Value"] = dataclasses.field(default_factory=list)
    users: list["Value"] = dataclasses.field(default_factory=list)

    def fed_by(self, sources: Iterable["Value"]) -> "Value":
        for source in sources:
            self.sources.append(source)
            source.users.append(self)
        return self


@dataclasses.dataclass(frozen=True)
class Scope:
    count: int = 1  # How often it runs, through the loops around it.
    exact: bool = True  # False inside a branch, or a loop whose length is unknown.
    name: str = ""
    lane: str = "device"
    fused: bool = False


@dataclasses.dataclass(eq=False)
class Step:
    """One instruction, in the order of the schedule. An asynchronous one lasts until step `end`."""

    instruction: Instruction
    opcode: str  # Without "-start".
    scope: Scope
    operands: list[Value]
    start: int
    end: int
    results: list[Value] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        own = self.instruction.op_name
        return own if own.startswith(self.scope.name) else f"{self.scope.name}/{own}"


class Flow:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.steps: list[Step] = []
        self.values: list[Value] = []
        found = [i for i in module.entry.instructions.values() if i.opcode == "parameter"]
        arguments = [
            self._made(i, i.shape, "parameter", []) for i in sorted(found, key=lambda i: int(i.arguments))
        ]
        self.parameters: list[Value] = tree.leaves(arguments)
        self.outputs: list[Value] = tree.leaves(self._run(module.entry, arguments, Scope()))

    def _made(self, instruction: Instruction, shape: Any, opcode: str, sources: list[Value]) -> Any:
        if isinstance(shape, tuple):
            # A collective of several arrays is that many collectives.
            apart = opcode in COLLECTIVES and opcode != "all-to-all" and len(shape) == len(sources)
            return tuple(
                self._made(instruction, part, opcode, sources[i : i + 1] if apart else sources)
                for i, part in enumerate(shape)
            )
        self.values.append(Value(shape, opcode, instruction).fed_by(sources))
        return self.values[-1]

    def _run(self, computation: Computation, arguments: Sequence[Any], scope: Scope) -> Any:
        values: dict[str, Any] = {}
        started: dict[str, Step] = {}
        ends = {i.operands[0]: i for i in computation.instructions.values() if i.opcode.endswith("-done")}
        # A SparseCore call may start with no operands, and get them from a later update.
        updates = (i for i in computation.instructions.values() if i.opcode.endswith("-update"))
        fed_later = {update.operands[0] for update in updates if update.operands[1:]}
        waiting: dict[str, tuple[Instruction, list[Any]]] = {}
        for name, instruction in computation.instructions.items():
            operands = [values[operand] for operand in instruction.operands if operand in values]
            if instruction.operands and instruction.operands[0] in waiting:
                instruction, earlier = waiting[instruction.operands[0]]
                operands = earlier + operands
            opcode = instruction.opcode
            if name in fed_later:
                waiting[name] = instruction, operands
            elif opcode == "parameter":
                values[name] = arguments[int(instruction.arguments)]
            elif opcode == "tuple":
                values[name] = tuple(operands)
            elif opcode == "get-tuple-element":
                values[name] = _element(operands[0], int(instruction.find(r"index=(\d+)") or 0))
            elif opcode in _PASSING or opcode.endswith(("-done", "-update")):
                values[name] = operands[0]
                if step := started.get(instruction.operands[0]):
                    step.end = len(self.steps)
            else:
                at = len(self.steps)
                step = Step(
                    instruction, opcode.removesuffix("-start"), _placed(instruction, scope),
                    tree.leaves(operands), at, at + 1,
                )  # fmt: skip
                self.steps.append(step)
                shape = instruction.shape
                if opcode.endswith("-start"):
                    started[name] = step
                    shape = ends[name].shape if name in ends else _element(shape, 1)
                values[name] = self._evaluate(step, shape, operands)
                step.results = tree.leaves(values[name])
        return values[computation.root]

    def _evaluate(self, step: Step, shape: Any, operands: list[Any]) -> Any:
        instruction, computations = step.instruction, self.module.computations
        if step.opcode in ("fusion", "call", "async"):
            callee = computations[instruction.callee("(?:calls|to_apply)") or ""]
            if step.opcode == "fusion":
                return self._run(callee, operands, dataclasses.replace(step.scope, fused=True))
            # XLA gives the caller's name to what it inlines, and a call that stays has to be given it here.
            return self._run(callee, operands, dataclasses.replace(step.scope, name=step.name))
        if step.opcode == "while":
            trips = self._trips(instruction)
            scope = dataclasses.replace(
                step.scope,
                count=step.scope.count * (1 if trips is None else trips),
                exact=step.scope.exact and trips is not None,
            )
            carried = tree.map(lambda v: self._made(instruction, v.array, "while", [v]), operands[0])
            self._run(computations[instruction.callee("condition") or ""], [carried], scope)
            returned = self._run(computations[instruction.callee("body") or ""], [carried], scope)
            for before, after in zip(tree.leaves(carried), tree.leaves(returned), strict=False):
                before.fed_by([after])
            return carried
        if step.opcode == "conditional":
            listed = instruction.find(r"branch_computations=\{([^}]*)\}")
            names = re.findall(r"[\w.\-]+", listed or "") or [
                instruction.callee(f"{side}_computation") for side in ("true", "false")
            ]
            scope = dataclasses.replace(step.scope, exact=False)
            merged = self._made(instruction, shape, "conditional", [])
            for name, operand in zip(names, operands[1:], strict=True):
                taken = tree.leaves(self._run(computations[name], [operand], scope))
                for result, value in zip(tree.leaves(merged), taken, strict=False):
                    result.fed_by([value])
            return merged
        return self._made(instruction, shape, step.opcode, step.operands)

    def _trips(self, loop: Instruction) -> int | None:
        if known := loop.find(r'"known_trip_count":\{"n":"(\d+)"'):
            return int(known)
        # The TPU compiler leaves no note. A scan counts from 0 in its first value, while below a constant.
        condition = self.module.computations[loop.callee("condition") or ""].instructions
        test = [i for i in condition.values() if i.opcode not in ("parameter", "get-tuple-element")]
        if [i.opcode for i in test] == ["constant", "compare"] and "direction=LT" in test[1].attributes:
            counter = condition[test[1].operands[0]]
            if counter.find(r"index=(\d+)") == "0" and test[0].arguments.isdigit():
                return int(test[0].arguments)
        return None


def _element(value: Any, index: int) -> Any:
    return value[index] if isinstance(value, tuple) and index < len(value) else value


def _placed(instruction: Instruction, scope: Scope) -> Scope:
    if scope.fused:
        return scope
    if stream := instruction.find(r'_xla_stream_annotation="(\d+)"'):
        return dataclasses.replace(scope, lane=f"stream:{stream}")
    if thread := instruction.find(r'execution_thread="(host|sparsecore)"'):
        return dataclasses.replace(scope, lane=thread)
    return scope


def reach(start: Value, neighbours: Callable[[Value], Iterable[Value]]) -> Iterator[Value]:
    """Each value that `neighbours` leads to from `start`, nearest first."""
    seen, queue = {start}, [start]
    for value in queue:
        yield value
        fresh = [other for other in dict.fromkeys(neighbours(value)) if other not in seen]
        seen.update(fresh)
        queue.extend(fresh)
