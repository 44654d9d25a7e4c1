"""Sets what XLA needs in a program that has stream regions.

XLA records runs of kernels in CUDA graphs, and by default chains their nodes, whatever their streams. So it
is told to order them by their buffers, of which regions that overlap share none.

It also makes every collective asynchronous, and cannot compile that inside a stream. It undoes that where the
schedule has nothing between a collective's start and its end, which a pass of ours arranges.
"""

import contextlib
import dataclasses
import functools
import os
from typing import Any

import jax
from jax.extend import xla

from shunter.runtime import private_api
from shunter.runtime.hlo.parser import Module
from shunter.runtime.placement.status import placed_instructions
from shunter.runtime.private_api import patches

_GRAPH_ORDER = "xla_gpu_command_buffer_scheduling_mode"


def prepared(ctx: Any) -> Any:
    """Returns the context in which to lower a stream region for CUDA."""
    if _GRAPH_ORDER not in os.environ.get("XLA_FLAGS", ""):
        patches.COMPILER_OPTIONS.install()
        patches.compiler_options.set_default(ctx, _GRAPH_ORDER, "CONCURRENT")
    # Without the plugin, a program can be lowered for CUDA and not compiled.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        _register()
    return ctx if jax.__version_info__ < (0, 12) else _without_barriers(ctx)


def _without_barriers(ctx: Any) -> Any:
    """This XLA fails on an optimization barrier inside a stream. A barrier changes no result."""
    given = ctx.module_context.lowering_parameters
    rules = ((jax.lax.optimization_barrier_p, lambda _, *args: args), *(given.override_lowering_rules or ()))
    parameters = dataclasses.replace(given, override_lowering_rules=rules)
    # A function that was lowered outside the region still has its barriers.
    fresh = ctx.module_context.replace(
        lowering_parameters=parameters, cached_primitive_lowerings={}, lowering_cache={}
    )
    return ctx.replace(module_context=fresh)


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
    inside = [
        instruction
        for instruction, place, _ in placed_instructions(Module(program.to_string()))
        if place.startswith("stream:") and instruction.opcode.endswith("-done")
    ]
    if any(instruction.opcode == "fusion-done" for instruction in inside):
        raise ValueError(
            "A stream region holds an op that loops over slices, which XLA cannot compile there until the "
            "op's shards are known. Name them with shunter.options(axes=...), or move the op out."
        )
    ends = {instruction.name: instruction.operands[0] for instruction in inside}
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
