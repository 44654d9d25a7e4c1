"""Lets a stream region hold collectives: the user's own, and those that the partitioner adds.

XLA makes every collective asynchronous, and cannot compile that inside a stream. It does undo it where the
schedule has nothing between a collective's start and its end, so this pass of ours arranges that.
"""

import contextlib
import functools
from typing import Any

import jax
from jax.extend import xla

from shunter.runtime import private_api
from shunter.runtime.explain.hlo import Module
from shunter.runtime.placement.fates import placed_instructions


def allow() -> None:
    # Without the plugin, a program can be lowered for CUDA and not compiled.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        _register()


@functools.cache
def _register() -> None:
    stage = xla.PipelineStage.POST_SCHEDULER
    xla.register_hlo_module_transformation(
        _end_at_once, name="shunter-streams", stage=stage, platforms="cuda"
    )


def _end_at_once(serialized: bytes) -> bytes | None:
    if b"_xla_stream_annotation" not in serialized:
        return None
    program = private_api.hlo_module_from(serialized)
    ends = {
        instruction.name: instruction.operands[0]
        for instruction, place, _ in placed_instructions(Module(program.to_string()))
        if place.startswith("stream:") and instruction.opcode.endswith("-done")
    }
    if not ends:
        return None
    schedule = program.schedule()
    for computation in program.make_nonfusion_computations():
        if any(instruction.name in ends for instruction in computation.instructions()):
            schedule.set_sequence(computation, _reordered(schedule.sequence(computation), ends))
    program.set_schedule(schedule)
    return program.as_serialized_hlo_module_proto()


def _reordered(sequence: list[Any], ends: dict[str, str]) -> list[Any]:
    """Moves each end to just after its start. The sort is stable."""
    positions = {instruction.name: position for position, instruction in enumerate(sequence)}
    return sorted(sequence, key=lambda instruction: positions[ends.get(instruction.name, instruction.name)])
