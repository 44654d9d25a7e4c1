"""Reads from a compiled program whether each region and each offload is where it was put."""

import dataclasses
import re
from collections.abc import Iterator

import jax

from shunter.runtime import records
from shunter.runtime.hlo.flow import Flow, Value, reach
from shunter.runtime.hlo.parser import Computation, Instruction, Module
from shunter.runtime.records import HOST_MEMORY

_NO_WORK = frozenset({"parameter", "constant", "tuple", "get-tuple-element", "bitcast"})
_MOVES = frozenset({"copy", "dynamic-slice", "dynamic-update-slice", "bitcast", "reshape", "convert"})
_CALLEES = re.compile(r"\b(?:calls|to_apply|body|condition|\w+_computations?)=(\{[^}]*\}|%[\w.\-]+)")
_ON_HOST = re.compile(r"shunter_(call|tap)|.*callback.*")

_WHY_DROPPED = {
    "stream": "XLA merged it into the main stream, as it does if XLA_FLAGS or the compiler options hold "
    "xla_gpu_experimental_stream_annotation=false",
    "host": "XLA kept its work on the device",
    "device": "XLA moved its work elsewhere. Use shunter.place, and not compute_on, for a region around it",
    "sparsecore": "this chip has no SparseCores, or they cannot run these ops",
    HOST_MEMORY: "XLA removed the move, and the arrays stay on the device",
}


@dataclasses.dataclass(frozen=True)
class PlacementStatus:
    where: str
    name: str
    honoured: bool
    reason: str


def placement_statuses(module: Module, platform: str) -> list[PlacementStatus]:
    """One for each region that has work left in the program."""
    honoured: dict[records.Region, bool] = {}
    for instruction, place, computation in placed_instructions(module):
        regions = [r for r in records.records_in(instruction.op_name) if isinstance(r, records.Region)]
        for region in regions:
            if honoured.get(region):
                continue
            if region.where == HOST_MEMORY:
                is_there = _is_on_host(instruction) or _stacks_on_host(computation)
            elif instruction.opcode in _NO_WORK:
                continue
            else:
                is_there = place == region.where
            # A CPU is the host and the device at once.
            honoured[region] = is_there or platform == "cpu"

    def status(region: records.Region) -> PlacementStatus:
        reason = region.reason or ("" if honoured[region] else _WHY_DROPPED[region.where.partition(":")[0]])
        return PlacementStatus(region.where, region.name, not reason, reason)

    # These compilers write the moves anew, without their marks.
    unmarked = platform == "tpu" or (platform == "cuda" and jax.__version_info__ >= (0, 12))
    if unmarked and _recomputes_from_host(Flow(module)):
        honoured[records.Region(HOST_MEMORY, "saved activations")] = True
    return list(map(status, honoured))


def _recomputes_from_host(flow: Flow) -> bool:
    """Whether the program sends an array to the host, and a recomputation reads it from there."""

    def onward(value: Value) -> list[Value]:
        return value.users if value.array.on_host or value.opcode in _MOVES else []

    sent = (value for value in flow.values if value.array.on_host and value.opcode in _MOVES)
    readers = (reader for value in sent for reader in reach(value, onward))
    return any("rematted_computation" in reader.instruction.op_name for reader in readers)


def _is_on_host(instruction: Instruction) -> bool:
    return any(array.on_host for array in jax.tree.leaves(instruction.shape))


def _stacks_on_host(body: Computation) -> bool:
    """In a scan the move becomes part of the scan's own write, which has no mark."""
    return any("dynamic-update-slice" in i.name and _is_on_host(i) for i in body.instructions.values())


def placed_instructions(module: Module) -> Iterator[tuple[Instruction, str, Computation]]:
    """Each instruction, where it runs, and what holds it."""
    seen = set()

    def walk(computation: Computation, place: str) -> Iterator[tuple[Instruction, str, Computation]]:
        for instruction in computation.instructions.values():
            own = _place_started_by(instruction) or place
            yield instruction, own, computation
            for name in re.findall(r"%([\w.\-]+)", " ".join(_CALLEES.findall(instruction.attributes))):
                if name in module.computations and (name, own) not in seen:
                    seen.add((name, own))
                    yield from walk(module.computations[name], own)

    return walk(module.entry, "device")


def _place_started_by(instruction: Instruction) -> str | None:
    if _ON_HOST.fullmatch(instruction.target):
        return "host"
    if not instruction.opcode.endswith("-start"):
        return None
    if stream := instruction.find(r'_xla_stream_annotation="(\d+)"'):
        return f"stream:{stream}"
    return instruction.find(r'async_execution_thread="(host|sparsecore)"')
