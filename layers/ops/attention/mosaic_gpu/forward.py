# FlashAttention's forward pass for Hopper (sm_90a), in Mosaic GPU.
#
# Tiling:   Blocks are persistent. A task is 64 queries for each consumer warpgroup, of one head, and walks
#           the key tiles that schedule.py lists for it. Only partial tiles are masked.
# Pipeline: One warpgroup fills rings of query, key and value tiles by TMA, and runs ahead into the next
#           task. A consumer issues Q K' for this tile and P V for the last one together, then takes this
#           tile's softmax while P V runs. Making consumers take turns to issue measured no faster.
# Limits:   16-bit inputs, lengths that are multiples of 8, and head sizes that are multiples of 8 up to 64
#           and of 16 above it. backend.py pads other shapes.

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from shunter.layers.ops.attention.mosaic_gpu import hopper, remainders, schedule, scores, tile_masks
from shunter.layers.ops.attention.mosaic_gpu.hopper import WARPGROUP_ROWS, Ref, Ring, along_rows
from shunter.layers.ops.attention.mosaic_gpu.problem import Operands, Problem
from shunter.layers.ops.attention.mosaic_gpu.schedule import Schedule, Task
from shunter.layers.ops.attention.mosaic_gpu.tile_masks import Corner, Grid, TileMasks

# The running maximum starts finite, so that a row whose first tiles are all hidden never sees inf - inf.
_BELOW_ANY_LOGIT = -1e15
_NARROWEST_WGMMA = 8
_LOWEST = float(jnp.finfo(jnp.float32).min)


@dataclasses.dataclass(frozen=True)
class Tiling:
    consumers: int
    keys: int
    stages: int
    cache_megabytes: int = 16
    polynomial_share: float = 0.0  # See `scores.bounded_weights`.
    value_stages: int | None = None  # For dQ alone: 1, where there is no room for `stages`.


def plan_by_query(problem: Problem, operands: Operands, tiling: Tiling) -> tuple[Grid, TileMasks, Schedule]:
    (batch, _, heads, _), band = operands.query.shape, problem.settings.band
    grid = Grid(*problem.lengths, tiling.consumers * WARPGROUP_ROWS, tiling.keys, band, rows_are_keys=False)
    masks = tile_masks.orient(problem.masks, grid)
    key_heads_cached = max(1, (tiling.cache_megabytes << 20) // (4 * grid.columns * problem.size))
    cached = key_heads_cached * heads // operands.key.shape[2]
    return grid, masks, schedule.plan(masks, schedule.Work(grid, batch, heads, problem.blocks, cached))


def stream_keys(
    plan: Schedule, grid: Grid, group: int, copies: list[tuple[Ref, Ref]], rings: tuple[Ring, ...]
) -> None:
    """The producer. `copies` pairs arrays with buffers: those held for a whole task, then keys and values."""
    (*held, keys, values), (held_ring, k_ring, v_ring) = copies, rings

    def load_task(task: Task, slot: jax.Array) -> jax.Array:
        key_head = lax.div(task.head, jnp.int32(group))

        def tile(start: jax.Array, head: jax.Array, ref: Ref, smem: Ref) -> tuple[Ref, Ref]:
            return hopper.rows_of(ref, task.batch, start, head, smem), smem

        def load_tile(step: jax.Array, slot: jax.Array) -> jax.Array:
            start = plan.visit(task, step)[0] * grid.tile_columns
            k_ring.fill(slot, tile(start, key_head, *keys))

            @pl.when(step == 0)  # After the first keys, whose buffer comes free sooner.
            def _() -> None:
                held_ring.fill(0, *(tile(task.row_tile * grid.tile_rows, task.head, *pair) for pair in held))

            v_ring.fill(slot if v_ring.stages > 1 else 0, tile(start, key_head, *values))
            return k_ring.after(slot)

        return lax.fori_loop(jnp.int32(0), task.steps, load_tile, slot)

    plan.for_each_task(load_task, jnp.int32(0))
    for ring in rings:
        ring.drain()


def attend(
    problem: Problem, operands: Operands, tiling: Tiling, *, keep_remainders: bool
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Returns the output; the keys' logsumexp, `[batch, heads, queries]`; and the words of remainders.py."""
    (batch, _, heads, _), dtype, size = operands.query.shape, operands.query.dtype, problem.size
    group, consumers = heads // operands.key.shape[2], tiling.consumers
    grid, oriented, plan = plan_by_query(problem, operands, tiling)
    tile_shape, out_shape = (WARPGROUP_ROWS, tiling.keys), (WARPGROUP_ROWS, size)
    # Wide heads leave no room for a buffer of its own, so the output leaves through the queries' one.
    output_replaces_query = size > 128
    # With no peak taken off, the largest weight is rounded too, so a row's total must be of rounded weights.
    # The tensor cores form it, as their matmul with ones. Beside a peak, adding measured as fast.
    bounded = scores.are_bounded(problem.settings, dtype)
    total_shape: Any = (WARPGROUP_ROWS, _NARROWEST_WGMMA) if bounded else (WARPGROUP_ROWS,)

    def produce(refs: Operands, plan: Schedule, *_: Any, buffers: Any, rings: Any) -> None:
        stream_keys(plan, grid, group, list(zip(refs[:3], buffers[:3], strict=True)), rings)

    def consume(
        me: hopper.Consumer,
        refs: Operands,
        plan: Schedule,
        masks: TileMasks,
        out_ref: Ref,
        lse_ref: Ref,
        *remainders_ref: Ref,
        buffers: Any,
        rings: Any,
    ) -> None:
        (q_smem, k_smem, v_smem, out_smem, ones_smem), (q_ring, k_ring, v_ring) = buffers, rings
        my_queries = q_smem.at[0, pl.ds(me.number * WARPGROUP_ROWS, WARPGROUP_ROWS)]
        staging = my_queries if output_replaces_query else out_smem.at[me.number]

        running_sums = [plgpu.ACC(out_shape), *[plgpu.ACC(total_shape)] * bounded]

        def resume(sums: tuple[Ref, ...], out: jax.Array, total: jax.Array) -> Callable[[jax.Array], Any]:
            """Returns a function that awaits the output and the total, given the total in registers."""
            read = [me.resume(*pair) for pair in zip(sums, (out, total), strict=False)]
            return lambda in_registers: (read[0](), read[1]() if bounded else in_registers)

        def add_values(sums: tuple[Ref, ...], weights: jax.Array, slot: jax.Array) -> None:
            me.multiply(sums[0], weights, v_smem.at[slot])
            if bounded:
                me.multiply(sums[1], weights, ones_smem.at[me.number, :_NARROWEST_WGMMA].transpose((1, 0)))

        def run_task(task: Task, slot: jax.Array) -> jax.Array:
            row = task.row_tile * grid.tile_rows + me.number * WARPGROUP_ROWS
            settings = refs.settings_of(problem.settings, task.batch, lax.div(task.head, jnp.int32(group)))

            def softmax(qk: jax.Array, visit: Any, peak: jax.Array, total: jax.Array) -> Any:
                at = Corner(task.batch, task.head, row, visit[0] * tiling.keys)
                if bounded:
                    # Hidden last, so that no branch keeps ptxas from mixing the tanhs and the polynomials.
                    weights = scores.bounded_weights(qk, settings, tiling.polynomial_share)
                    return tile_masks.hide(weights, visit[1], masks, grid, at, 0.0), None, peak, total
                logits = scores.logits(qk, visit[1], settings, masks, grid, at)
                new_peak = jnp.maximum(peak, logits.max(1))
                decay = jnp.exp2((peak - new_peak) * scores.exponent_scale(settings))
                offset = along_rows(new_peak * scores.exponent_scale(settings), tile_shape)
                weights = scores.weights(logits, offset, settings)
                kept = scores.dropped(weights, scores.dropout_mask(tile_shape, settings, masks, at))
                return kept, decay, new_peak, total * decay + weights.sum(1)

            def first_tile(qk: Ref) -> Any:
                plgpu.wgmma(qk, my_queries, k_smem.at[slot].transpose((1, 0)))
                ready = qk[...]
                k_ring.release(slot)
                peak = hopper.filled(out_shape[:1], 0.0 if bounded else _BELOW_ANY_LOGIT)
                weights, _, peak, total = softmax(ready, first_visit, peak, hopper.filled(total_shape, 0.0))
                v_ring.wait(slot)
                return slot, weights.astype(dtype), total, hopper.filled(out_shape, 0.0), peak

            def next_tile(step: jax.Array, carry: Any) -> Any:
                last_slot, last_weights, total, out, peak = carry
                slot, visit = k_ring.after(last_slot), plan.visit(task, step)

                def overlap(qk: Ref, *sums: Ref) -> Any:
                    finish = resume(sums, out, total)
                    plgpu.wgmma(qk, my_queries, k_smem.at[slot].transpose((1, 0)))
                    add_values(sums, last_weights, last_slot)
                    ready = plgpu.wgmma_accumulator_load(qk, wait_n=len(sums))
                    k_ring.release(slot)
                    weights, decay, top, sum_ = lax.optimization_barrier(softmax(ready, visit, peak, total))
                    # A step early: its branch stops ptxas from awaiting P V ahead of the softmax.
                    v_ring.wait(slot)
                    summed, sum_ = finish(sum_)
                    v_ring.release(last_slot)
                    if not bounded:
                        summed *= along_rows(decay, out_shape)
                    return slot, weights.astype(dtype), sum_, summed, top

                # Outside the scope: with no wait between, ptxas folds the zeroing into the WGMMA.
                k_ring.wait(slot)
                return pl.run_scoped(overlap, plgpu.ACC(tile_shape), *running_sums)

            first_visit = plan.visit(task, jnp.int32(0))
            q_ring.wait(0)
            k_ring.wait(slot)
            carry = pl.run_scoped(first_tile, plgpu.ACC(tile_shape))
            slot, weights, total, out, peak = lax.fori_loop(jnp.int32(1), task.steps, next_tile, carry)
            if not output_replaces_query:
                q_ring.release(0)

            def last_values(*sums: Ref) -> Any:
                finish = resume(sums, out, total)
                add_values(sums, weights, slot)
                return finish(total)

            out, total = pl.run_scoped(last_values, *running_sums)
            v_ring.release(slot)
            store(task, row, out, peak * scores.exponent_scale(settings), total.max(1) if bounded else total)
            return k_ring.after(slot)

        def store(task: Task, row: jax.Array, out: jax.Array, offset: jax.Array, total: jax.Array) -> None:
            lse, fully_masked = offset + jnp.log(total) * (1 / math.log(2)), total == 0
            gain = scores.dropout_gain(problem.settings) / total
            if refs.sinks is not None:
                of_keys = lax.select(fully_masked, hopper.filled(lse.shape, _LOWEST), lse)
                share = 1 / (1 + jnp.exp2(refs.sinks[task.head] - of_keys))
                gain *= share
            out *= along_rows(gain, out_shape)
            if refs.value_mean is not None:
                mean = refs.value_mean.at[task.batch, lax.div(task.head, jnp.int32(group))]
                mean = hopper.along_columns(hopper.load_vector(mean, hopper.PER_COLUMN), out_shape)
                mean = mean if refs.sinks is None else mean * along_rows(share, out_shape)
                out = lax.select(along_rows(total, out_shape) == 0, mean, out)
                lse = lax.select(fully_masked, hopper.filled(lse.shape, scores.SEES_NOTHING), lse)
            rows = pl.ds(row, WARPGROUP_ROWS)
            lse_ref[task.batch, task.head, rows] = lse
            for ref in remainders_ref:
                ref[task.batch, task.head, rows] = remainders.pack(out, dtype)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            hopper.store((out, staging, out_ref), batch=task.batch, row=row, head=task.head)
            if output_replaces_query:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                q_ring.release(0)

        if bounded:
            ones_smem[me.number] = hopper.filled(tile_shape, 1.0).astype(dtype)
            plgpu.commit_smem()
        for ring in rings:
            ring.release_all()
        plan.for_each_task(run_task, jnp.int32(0))
        plgpu.wait_smem_to_gmem(0)

    key_tiles = hopper.swizzled((tiling.stages, tiling.keys, size), dtype)
    per_row = (batch, heads, grid.padded[0])
    words = jax.ShapeDtypeStruct((*per_row, remainders.words(size)), remainders.DTYPE)
    out, lse, *packed = hopper.launch(
        "attention_forward",
        produce,
        consume,
        blocks=plan.counts.shape[0],
        consumers=consumers,
        dtype=dtype,
        out_type=(
            problem.result(operands.query, grid.padded[0]),
            jax.ShapeDtypeStruct(per_row, jnp.float32),
            *[words] * keep_remainders,
        ),
        scratch={
            "buffers": (
                hopper.swizzled((1, grid.tile_rows, size), dtype),
                key_tiles,
                key_tiles,
                None if output_replaces_query else hopper.swizzled((consumers, *out_shape), dtype),
                hopper.swizzled((consumers, *tile_shape), dtype) if bounded else None,
            ),
            "rings": tuple(
                Ring.of(n, copies=1, consumers=consumers) for n in (1, tiling.stages, tiling.stages)
            ),
        },
    )(operands, plan, oriented)
    return out, lse[..., : grid.rows], packed[0][:, :, : grid.rows] if packed else None
