"""The traffic between devices in a compiled program, and what each all-gather is for."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from shunter.runtime import records
from shunter.runtime.explain import rows
from shunter.runtime.explain.calls import place_of
from shunter.runtime.hlo.flow import COLLECTIVES, Flow, Step, Value, reach
from shunter.runtime.hlo.parser import Instruction, device_groups

ACTIVATIONS = "activations"


def collectives(flow: Flow, mesh: Sequence[tuple[str, int]], split: Sequence[bool]) -> list[rows.Collective]:
    """`split` says which of the flow's parameters differ among the devices."""
    return _Traffic(flow, dict(mesh), set(itertools.compress(flow.parameters, split))).rows()


def _joins(value: Value) -> bool:
    """The TPU compiler writes a concatenation as the maximum of padded arrays."""

    def is_part(part: Value) -> bool:
        return is_part(part.sources[0]) if part.opcode == "convert" else part.opcode == "pad" or _joins(part)

    return value.opcode == "concatenate" or (value.opcode == "maximum" and all(map(is_part, value.sources)))


class _Traffic:
    def __init__(self, flow: Flow, mesh: dict[str, int], split_parameters: set[Value]) -> None:
        self.flow, self.mesh, self.split_parameters = flow, mesh, split_parameters
        self.group = functools.cache(self._group)

    def rows(self) -> list[rows.Collective]:
        found, chains = [], set()
        for step in (step for step in self.flow.steps if step.opcode in COLLECTIVES):
            # The TPU compiler repeats one collective in each fusion that it overlaps.
            chain = step.instruction.find(r'chain_id="(\d+)"')
            if step.scope.fused and chain is not None and chain in chains:
                continue
            chains.add(chain)
            axes, devices = self.group(step.instruction)
            arrays = step.operands if step.opcode == "reduce-scatter" else step.results
            shapes = [str(value.array) for value in arrays]
            found.append(
                rows.Collective(
                    kind=step.opcode,
                    axes=axes,
                    devices=devices,
                    shape=", ".join(shapes if len(shapes) < 4 else [*shapes[:2], f"{len(shapes) - 2} more"]),
                    count=step.scope.count,
                    exact=step.scope.exact,
                    bytes=step.scope.count * sum(value.array.bytes for value in arrays),
                    moves=self._moves(step) if step.opcode == "all-gather" else "",
                    source=place_of(self.flow, step),
                )
            )
        return found

    def _group(self, instruction: Instruction) -> tuple[tuple[str, ...], int]:
        """The mesh axes along which the devices of a group differ, and how many devices it has."""
        sizes = tuple(self.mesh.values())
        groups = device_groups(instruction) or [list(range(math.prod(sizes)))]
        places = np.array(np.unravel_index(np.array(groups), sizes))
        differ = (places != places[..., :1]).any(axis=(1, 2))
        axes = tuple(itertools.compress(self.mesh, differ))
        is_ring = instruction.opcode.startswith("collective-permute")
        return axes, math.prod(self.mesh[axis] for axis in axes) if is_ring else len(groups[0])

    def _moves(self, step: Step) -> str:
        marks = records.records_in(step.name)
        if any(isinstance(mark, records.KernelCall) and mark.own_collectives for mark in marks):
            return "a kernel's own"
        kinds = {self._purpose(value) for value in step.results}
        return next(kind for kind in (ACTIVATIONS, "weights", "a result", "indices") if kind in kinds)

    def _purpose(self, gathered: Value) -> str:
        if self._is_one_argument(gathered) and self._meets_split_work(gathered):
            return "weights" if gathered.array.is_float else "indices"
        if not gathered.array.is_float:
            return "indices"
        return "a result" if self._replaces_an_argument(gathered) else ACTIVATIONS

    def _is_one_argument(self, gathered: Value) -> bool:
        """A weight may be cast, sliced, scaled or joined to others first. An activation mixes arrays."""
        earlier = reach(gathered, lambda value: [] if _joins(value) else value.sources)
        origins = (v for v in earlier if (v.opcode == "parameter" or _joins(v)) and v.array.size > 1)
        found = list(itertools.islice(origins, 2))
        return len(found) < 2 and all(self._is_one_argument(part) for v in found for part in v.sources)

    def _meets_split_work(self, gathered: Value) -> bool:
        """If it never does, every device of the group repeats the same work on the gathered array."""
        axes = set(self.group(gathered.instruction)[0])

        def split(values: Sequence[Value]) -> bool:
            return any(axes & self._varying[value] for value in values)

        def users(value: Value) -> list[Value]:
            return [u for u in value.users if not (u.opcode == "dynamic-slice" and split(u.sources[1:]))]

        later = itertools.islice(reach(gathered, users), 1, None)
        return any(split([source for source in value.sources if source.array.size > 1]) for value in later)

    def _replaces_an_argument(self, gathered: Value) -> bool:
        """As when each device updates a part of a weight that all of them hold whole."""
        size = gathered.array.size

        def users(value: Value) -> list[Value]:
            return [u for u in value.users if u.array.size == size and u.opcode not in ("dot", "custom-call")]

        whole = {parameter.array for parameter in self.flow.parameters}
        return any(value in self.flow.outputs and value.array in whole for value in reach(gathered, users))

    @functools.cached_property
    def _varying(self) -> dict[Value, frozenset[str]]:
        """The mesh axes along which each value may differ from device to device."""
        varying = dict.fromkeys(self.flow.values, frozenset[str]())
        pending = self.flow.values[::-1]
        while pending:
            value = pending.pop()
            axes = varying[value].union(*(varying[source] for source in value.sources))
            if value in self.split_parameters or value.opcode in ("partition-id", "replica-id"):
                axes = frozenset(self.mesh)
            elif value.opcode in ("all-gather", "all-reduce"):
                axes -= set(self.group(value.instruction)[0])
            elif value.opcode in COLLECTIVES:
                axes |= set(self.group(value.instruction)[0])
            if axes != varying[value]:
                varying[value] = axes
                pending.extend(value.users)
        return varying
