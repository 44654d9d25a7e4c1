"""What the two kernels for dK and dV share: their tasks, their producer and their results.

A task holds a tile of keys and values, of one key head. It walks the query tiles that schedule.py lists, for
every query head of the group. Where that makes too few tasks to fill the GPU, each is cut into parts
(split-K), whose float32 sums are added up afterwards.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from shunter.layers.ops.attention.mosaic_gpu import hopper, schedule, scores, tile_masks
from shunter.layers.ops.attention.mosaic_gpu.hopper import WARPGROUP_ROWS, Ref, Ring
from shunter.layers.ops.attention.mosaic_gpu.problem import Operands, Problem
from shunter.layers.ops.attention.mosaic_gpu.schedule import Schedule, Task
from shunter.layers.ops.attention.mosaic_gpu.tile_masks import Grid, Partial, TileMasks

CONSUMERS = 2


@dataclasses.dataclass(frozen=True)
class Tiling:
    queries: int
    stages: int
    key_stages: int
    cache_megabytes: int = 32


class Buffers(NamedTuple):
    keys: Ref
    values: Ref
    queries: Ref
    cotangents: Ref
    lse: Ref
    delta: Ref
    key_ring: Ring
    query_ring: Ring


class KeyWalk:
    def __init__(self, problem: Problem, operands: Operands, keys: int, tiling: Tiling) -> None:
        self.problem, self.tiling, (self.batch, _, key_heads, _) = problem, tiling, operands.key.shape
        group, band = operands.query.shape[2] // key_heads, problem.settings.band.transposed()
        self.grid = Grid(*problem.lengths[::-1], keys, tiling.queries, band, rows_are_keys=True)
        self.masks = tile_masks.orient(problem.masks, self.grid)
        self.operands = operands.with_rows(self.grid.padded[1])
        # Of each query head, L2 holds the queries, their cotangents and a float32 dQ.
        together = (tiling.cache_megabytes << 20) // (8 * group * self.grid.columns * problem.size)
        work = schedule.Work(self.grid, self.batch, key_heads, problem.blocks, together, group)
        self.work = schedule.split_to_fill(self.masks, work)
        self.plan = schedule.plan(self.masks, self.work)
        self.group, self.parts, self.sums = (
            self.work.repeats,
            self.work.parts,
            self.work.copies * self.work.parts,
        )

    def key_head(self, task: Task) -> jax.Array:
        return lax.div(task.head, jnp.int32(self.work.copies))

    @property
    def gradient_shape(self) -> jax.ShapeDtypeStruct:
        """Of dK and of dV, as `launch` returns them."""
        result = self.problem.result(self.operands.key, self.grid.padded[0], self.sums)
        return jax.ShapeDtypeStruct((self.batch, *result.shape[1:]), result.dtype)

    def steps(self, task: Task) -> tuple[jax.Array, jax.Array]:
        """The task's first step, and the one after its last."""
        count = task.steps * self.group
        if self.parts == 1:
            return jnp.int32(0), count
        return lax.div(count * task.part, jnp.int32(self.parts)), lax.div(
            count * (task.part + 1), jnp.int32(self.parts)
        )

    def locate(self, plan: Schedule, task: Task, step: jax.Array) -> tuple[jax.Array, jax.Array, Partial]:
        """The query head and tile of a step."""
        tile, partial = plan.visit(task, task.in_turn(lax.div(step, jnp.int32(self.group))))
        return task.head * self.group + lax.rem(step, jnp.int32(self.group)), tile, partial

    def _produce(self, refs: Operands, plan: Schedule, *_: Any, buffers: Buffers, **__: Any) -> None:
        def load_task(task: Task, slots: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            (key_slot, slot), (first, end) = slots, self.steps(task)

            def tiles(start: Any, head: jax.Array, *pairs: tuple[Ref, Ref]) -> list[tuple[Ref, Ref]]:
                return [(hopper.rows_of(ref, task.batch, start, head, smem), smem) for ref, smem in pairs]

            def load_tile(step: jax.Array, slot: jax.Array) -> jax.Array:
                head, tile = self.locate(plan, task, step)[:2]
                rows = pl.ds(tile * self.tiling.queries, self.tiling.queries)
                buffers.query_ring.fill(
                    slot,
                    *tiles(
                        rows.start, head, (refs.query, buffers.queries), (refs.cotangent, buffers.cotangents)
                    ),
                    (refs.lse.at[task.batch, head, rows], buffers.lse),
                    (refs.delta.at[task.batch, head, rows], buffers.delta),
                )

                @pl.when(step == first)  # After the first queries, whose buffer comes free sooner.
                def _() -> None:
                    held = (refs.key, buffers.keys), (refs.value, buffers.values)
                    buffers.key_ring.fill(
                        key_slot, *tiles(task.row_tile * self.grid.tile_rows, self.key_head(task), *held)
                    )

                return buffers.query_ring.after(slot)

            return buffers.key_ring.after(key_slot), lax.fori_loop(first, end, load_tile, slot)

        plan.for_each_task(load_task, (jnp.int32(0), jnp.int32(0)))
        buffers.key_ring.drain()
        buffers.query_ring.drain()

    def value_gradient(self, sums: jax.Array, refs: Operands, task: Task) -> jax.Array:
        if self.problem.settings.dropout_rate:
            sums *= scores.dropout_gain(self.problem.settings)
        if refs.value_offset is None:
            return sums
        offset = hopper.load_vector(refs.value_offset.at[task.batch, self.key_head(task)], hopper.PER_COLUMN)
        return sums + hopper.along_columns(offset * (1 / self.sums), sums.shape)

    def store(self, task: Task, row: jax.Array, *tiles: tuple[jax.Array, Ref, Ref]) -> None:
        batch = task.batch
        if self.work.is_split:
            batch += (
                task.part * self.work.copies + lax.rem(task.head, jnp.int32(self.work.copies))
            ) * self.batch
        hopper.store(*tiles, batch=batch, row=row, head=self.key_head(task))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def launch(self, consume: Callable[..., None], exchange: Any) -> tuple[jax.Array, jax.Array]:
        """Returns dK and dV. `consume` also gets `buffers`, and `exchange`, its own shared memory."""
        problem, tiling, key = self.problem, self.tiling, self.operands.key
        result = problem.result(key, self.grid.padded[0], self.sums)
        held = hopper.swizzled((tiling.key_stages, self.grid.tile_rows, problem.size), key.dtype)
        streamed = hopper.swizzled((tiling.stages, tiling.queries, problem.size), key.dtype)
        per_query = plgpu.SMEM((tiling.stages, tiling.queries), jnp.float32)
        rings = (
            Ring.of(n, copies=c, consumers=CONSUMERS) for n, c in ((tiling.key_stages, 2), (tiling.stages, 4))
        )
        buffers = Buffers(held, held, streamed, streamed, per_query, per_query, *rings)

        def consume_all(
            me: hopper.Consumer,
            refs: Operands,
            plan: Schedule,
            masks: TileMasks,
            *results: Ref,
            buffers: Buffers,
            exchange: Any,
        ) -> None:
            buffers.key_ring.release_all()
            buffers.query_ring.release_all()
            consume(me, refs, plan, masks, *results, buffers, exchange)
            plgpu.wait_smem_to_gmem(0)

        gradients = hopper.launch(
            "attention_backward",
            self._produce,
            consume_all,
            blocks=self.plan.counts.shape[0],
            consumers=CONSUMERS,
            dtype=key.dtype,
            out_type=(result, result),
            scratch={"buffers": buffers, "exchange": exchange},
        )(self.operands, self.plan, self.masks)
        if self.work.is_split:
            return tuple(x.reshape(self.sums, self.batch, *x.shape[1:]).sum(0) for x in gradients)
        return gradients


def per_query(ref: Ref) -> jax.Array:
    return hopper.along_columns(hopper.load_vector(ref, hopper.PER_COLUMN), (WARPGROUP_ROWS, *ref.shape))
