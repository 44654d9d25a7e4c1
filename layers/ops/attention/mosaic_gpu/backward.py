# Attention's backward pass for Hopper (sm_90a), in Mosaic GPU.
#
# Tiling:   Blocks are persistent. A task is 64 keys for each consumer warpgroup, of one key head. It walks
#           the query tiles that schedule.py lists, for every query head of the group, and keeps dK and dV in
#           registers. Score tiles are transposed, so that P' and dS' feed the WGMMAs from registers.
# Pipeline: One warpgroup fills a ring of Q, dO, log-sum-exp and delta tiles by TMA. A consumer takes a tile
#           in pieces of 64 queries: one piece's exponentials run beside the WGMMAs of the one before.
#           dQ needs dS from both consumers, through shared memory. It is formed one step late, so that
#           neither waits for the other, and each adds its half to a float32 array by a reducing TMA. The
#           order of those additions varies between runs: with `fuse_query_gradient` off, query_gradient.py
#           forms dQ instead.
# Limits:   As in forward.py. At most 128 of a head's columns fit in registers, so wider heads take a launch
#           for each span of columns. Fusing dQ needs two consumers and a dQ tile of 128 x 64 or 64 x 128.

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from shunter.layers.ops.attention.masking import Masks, Settings
from shunter.layers.ops.attention.mosaic_gpu import hopper, schedule, scores, tile_masks
from shunter.layers.ops.attention.mosaic_gpu.hopper import PANEL, WARPGROUP_ROWS, Ref, Ring, along_columns
from shunter.layers.ops.attention.mosaic_gpu.schedule import Schedule, Task
from shunter.layers.ops.attention.mosaic_gpu.tile_masks import Corner, Grid, Partial, TileMasks

_DQ_SHAPE = (WARPGROUP_ROWS, PANEL)
# dQ is summed in strips of 8 columns, which a warp writes with no bank conflict and no swizzle.
_DQ_STRIPS = (PANEL // 8, WARPGROUP_ROWS, 8)


@dataclasses.dataclass(frozen=True)
class Tiling:
    consumers: int
    queries: int
    stages: int
    key_stages: int
    fuse_query_gradient: bool = True
    cache_megabytes: int = 32


def differentiate(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    cotangent: jax.Array,
    lse: jax.Array,
    delta: jax.Array,
    value_offset: jax.Array | None,
    masks: Masks,
    *,
    lengths: tuple[int, int],
    columns: range,
    settings: Settings,
    tiling: Tiling,
    blocks: int,
) -> tuple[jax.Array | None, jax.Array, jax.Array]:
    """Returns dQ, if it is fused, and `columns` of dK and dV.

    `value_offset`, `[batch, key heads, size]`, is added to every row of dV.
    """
    batch, _, key_heads, size = key.shape
    heads, dtype, consumers, fused = query.shape[2], query.dtype, tiling.consumers, tiling.fuse_query_gradient
    group, span = heads // key_heads, pl.ds(columns.start, len(columns))
    band = settings.band.transposed()
    grid = Grid(lengths[1], lengths[0], consumers * WARPGROUP_ROWS, tiling.queries, band, rows_are_keys=True)
    oriented = tile_masks.orient(masks, grid)
    together = max(1, (tiling.cache_megabytes << 20) // (8 * group * grid.columns * size))
    plan = schedule.plan(oriented, grid, batch=batch, heads=key_heads, blocks=blocks, heads_together=together)
    tile_shape, sum_shape = (WARPGROUP_ROWS, tiling.queries), (WARPGROUP_ROWS, len(columns))
    pieces = [slice(start, start + PANEL) for start in range(0, tiling.queries, PANEL)]
    padding = ((0, 0), (0, 0), (0, grid.padded[1] - grid.columns))
    lse, delta = jnp.pad(lse, padding), jnp.pad(delta, padding)

    def locate(plan: Schedule, task: Task, step: jax.Array) -> tuple[jax.Array, jax.Array, Partial]:
        # Last tile first: under a causal mask, tasks that start together then read the same tiles together.
        tile, partial = plan.visit(task, task.steps - 1 - lax.div(step, jnp.int32(group)))
        return task.head * group + lax.rem(step, jnp.int32(group)), tile, partial

    def produce(
        inputs: tuple[Ref, ...], plan: Schedule, *_: Any, held: Any, streamed: Any, rings: Any, **__: Any
    ) -> None:
        (q_ref, k_ref, v_ref, do_ref, lse_ref, delta_ref, _offset), (key_ring, query_ring) = inputs, rings

        def load_task(task: Task, slots: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            key_slot, slot = slots

            def load_tile(step: jax.Array, slot: jax.Array) -> jax.Array:
                head, tile = locate(plan, task, step)[:2]
                rows = pl.ds(tile * tiling.queries, tiling.queries)
                sources = [ref.at[task.batch, rows, head] for ref in (q_ref, do_ref)]
                sources += [ref.at[task.batch, head, rows] for ref in (lse_ref, delta_ref)]
                query_ring.fill(slot, *zip(sources, streamed, strict=True))

                @pl.when(step == 0)  # After the first queries, whose buffer comes free sooner.
                def _() -> None:
                    at = (task.batch, pl.ds(task.row_tile * grid.tile_rows, grid.tile_rows), task.head)
                    key_ring.fill(key_slot, *zip((k_ref.at[at], v_ref.at[at]), held, strict=True))

                return query_ring.after(slot)

            return key_ring.after(key_slot), lax.fori_loop(jnp.int32(0), task.steps * group, load_tile, slot)

        plan.for_each_task(load_task, (jnp.int32(0), jnp.int32(0)))
        for ring in rings:
            ring.drain()

    def consume(
        dq_ref: Ref,
        me: hopper.Consumer,
        inputs: tuple[Ref, ...],
        plan: Schedule,
        masks: TileMasks,
        dk_ref: Ref,
        dv_ref: Ref,
        *,
        held: Any,
        streamed: Any,
        rings: Any,
        exchange: Any,
    ) -> None:
        (k_smem, v_smem), (q_smem, do_smem, lse_smem, delta_smem), (key_ring, query_ring) = (
            held,
            streamed,
            rings,
        )
        offset_ref, (ds_smem, dq_smem, ds_ready) = inputs[6], exchange
        mine = pl.ds(me.number * WARPGROUP_ROWS, WARPGROUP_ROWS)

        def per_query(ref: Ref) -> jax.Array:
            return along_columns(hopper.load_vector(ref, hopper.PER_COLUMN), (WARPGROUP_ROWS, *ref.shape))

        def start_dq(dq: Ref, key_slot: jax.Array, ds_slot: jax.Array) -> None:
            half, key_slot = pl.ds(me.number * PANEL, PANEL), lax.optimization_barrier(key_slot)
            if size == PANEL:
                plgpu.wgmma(dq, ds_smem.at[ds_slot, :, half].transpose((1, 0)), k_smem.at[key_slot])
            else:
                plgpu.wgmma(dq, ds_smem.at[ds_slot].transpose((1, 0)), k_smem.at[key_slot, :, half])

        def send_dq(dq: jax.Array, task: Task, head: jax.Array, tile: jax.Array) -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for strip in range(_DQ_STRIPS[0]):
                dq_smem[me.number, strip] = dq[:, strip * 8 : strip * 8 + 8]
            plgpu.commit_smem()
            plgpu.barrier_arrive(ds_ready)
            # A task's first step has no step before it: what it formed is dropped.
            target = dq_ref.at[task.batch, head, tile, me.number]
            pl.when(tile >= 0)(lambda: me.add_to_global(dq_smem.at[me.number], target))

        def run_task(task: Task, slots: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            key_slot, slot = slots
            row = task.row_tile * grid.tile_rows + me.number * WARPGROUP_ROWS
            my_keys, my_values = k_smem.at[key_slot, mine], v_smem.at[key_slot, mine]

            def run_step(step: jax.Array, carry: Any, dk: Ref, dv: Ref) -> Any:
                slot, last_head, last_tile = carry
                head, tile, partial = locate(plan, task, step)

                def gradients(piece: slice, products: jax.Array, weight_gradient: Callable[[], Any]) -> Any:
                    at = Corner(task.batch, head, row, tile * tiling.queries + piece.start)
                    logits = scores.logits(products[:, piece], partial, settings, masks, grid, at)
                    if settings.soft_cap is not None:  # Holding both logits and weights would spill.
                        weight_gradient()
                    weights = scores.weights(logits, per_query(lse_smem.at[slot, piece]), settings)
                    if settings.soft_cap is None and piece.start == 0:
                        weights = lax.optimization_barrier(weights)
                    kept = scores.dropout_mask(weights.shape, settings, masks, at)
                    pulled = scores.dropped(weight_gradient()[:, piece], kept)
                    pulled -= per_query(delta_smem.at[slot, piece])
                    results = scores.dropped(weights, kept), scores.slopes(logits, weights, settings) * pulled
                    return lax.optimization_barrier([x.astype(dtype) for x in results])

                def accumulate(piece: slice, weights: jax.Array, ds: jax.Array) -> None:
                    if fused:
                        ds_smem[step & 1, mine, piece] = ds
                    me.multiply(dv, weights, do_smem.at[slot, piece, span])
                    me.multiply(dk, ds, q_smem.at[slot, piece, span])

                def run_tile(products: Ref, weight_gradient: Ref) -> None:
                    cotangents = do_smem.at[slot].transpose((1, 0))
                    plgpu.wgmma(weight_gradient, v_smem.at[key_slot, rows], cotangents)
                    ready = plgpu.wgmma_accumulator_load(products, wait_n=1)
                    awaited = functools.cache(lambda: weight_gradient[...])  # At its first use.
                    first = gradients(pieces[0], ready, awaited)

                    def finish(dq: Ref | None) -> None:
                        if fused:
                            # Inside the scope, unlike the other waits: outside, head size 128 is 4% slower.
                            plgpu.barrier_wait(ds_ready)
                            start_dq(dq, key_slot, (step + 1) & 1)
                        accumulate(pieces[0], *first)
                        for piece in pieces[1:]:
                            accumulate(piece, *gradients(piece, ready, awaited))
                        if fused:
                            formed = plgpu.wgmma_accumulator_load(dq, wait_n=2 * len(pieces))
                            send_dq(formed, task, last_head, last_tile)

                    if fused:
                        pl.run_scoped(finish, plgpu.ACC(_DQ_SHAPE))
                    else:
                        finish(None)

                def start_tile(products: Ref) -> None:
                    plgpu.wgmma(products, k_smem.at[key_slot, rows], q_smem.at[slot].transpose((1, 0)))
                    # A scope of its own, so that this accumulator is cleared while that WGMMA runs.
                    pl.run_scoped(functools.partial(run_tile, products), plgpu.ACC(tile_shape))

                query_ring.wait(slot)
                # The barrier keeps these addresses from being hoisted out of the loop, into registers.
                rows = pl.ds(lax.optimization_barrier(me.number) * WARPGROUP_ROWS, WARPGROUP_ROWS)
                pl.run_scoped(start_tile, plgpu.ACC(tile_shape))
                plgpu.wgmma_wait(0)
                query_ring.release(slot)
                return query_ring.after(slot), head, tile

            def run_steps(dk: Ref, dv: Ref) -> Any:
                start = (slot, jnp.int32(0), jnp.int32(-1))
                carry = lax.fori_loop(jnp.int32(0), steps, lambda i, c: run_step(i, c, dk, dv), start)
                return dk[...], dv[...], *carry

            def last_dq(dq: Ref) -> None:
                plgpu.barrier_wait(ds_ready)
                start_dq(dq, key_slot, (steps - 1) & 1)
                send_dq(dq[...], task, last_head, last_tile)
                # dK is about to overwrite keys that the other consumer's dQ reads.
                plgpu.barrier_wait(ds_ready)
                plgpu.barrier_arrive(ds_ready)

            steps = task.steps * group
            key_ring.wait(key_slot)
            dk, dv, slot, last_head, last_tile = pl.run_scoped(run_steps, *[plgpu.ACC(sum_shape)] * 2)
            if fused:
                pl.run_scoped(last_dq, plgpu.ACC(_DQ_SHAPE))
            else:
                plgpu.commit_smem()  # Every warp has finished reading what is overwritten below.
            if settings.dropout_rate:
                dv *= scores.dropout_gain(settings)
            if offset_ref is not None:
                offset = hopper.load_vector(offset_ref.at[task.batch, task.head, span], hopper.PER_COLUMN)
                dv += along_columns(offset, sum_shape)
            results = ((dk * scores.gradient_scale(settings), my_keys, dk_ref), (dv, my_values, dv_ref))
            for gradient, staging, _ in results:
                staging[:, span] = gradient.astype(dtype)
            plgpu.commit_smem()
            for _, staging, target in results:
                plgpu.copy_smem_to_gmem(staging, target.at[task.batch, pl.ds(row, WARPGROUP_ROWS), task.head])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            key_ring.release(key_slot)
            return key_ring.after(key_slot), slot

        for ring in rings:
            ring.release_all()
        if fused:
            plgpu.barrier_arrive(ds_ready)
        plan.for_each_task(run_task, (jnp.int32(0), jnp.int32(0)))
        if fused:
            plgpu.barrier_wait(ds_ready)
        plgpu.wait_smem_to_gmem(0)

    exchange = (
        hopper.swizzled((2, grid.tile_rows, tiling.queries), dtype),
        plgpu.SMEM((consumers, *_DQ_STRIPS), jnp.float32),
        plgpu.Barrier(num_arrivals=consumers),
    )
    scratch = {
        "held": (hopper.swizzled((tiling.key_stages, grid.tile_rows, size), dtype),) * 2,
        "streamed": (hopper.swizzled((tiling.stages, tiling.queries, size), dtype),) * 2
        + (plgpu.SMEM((tiling.stages, tiling.queries), jnp.float32),) * 2,
        "rings": (
            Ring.of(tiling.key_stages, copies=2, consumers=consumers),
            Ring.of(tiling.stages, copies=4, consumers=consumers),
        ),
        "exchange": exchange if fused else (None,) * 3,
    }

    def run(refs: tuple[Ref, Ref, Ref]) -> None:
        dq_ref, dk_ref, dv_ref = refs
        dk_ref[...], dv_ref[...] = hopper.launch(
            "attention_backward",
            produce,
            functools.partial(consume, dq_ref),
            blocks=plan.counts.shape[0],
            consumers=consumers,
            dtype=dtype,
            out_type=(jax.ShapeDtypeStruct(key.shape, dtype),) * 2,
            scratch=scratch,
        )((query, key, value, cotangent, lse, delta, value_offset), plan, oriented)

    # Laid out so that each consumer's share of a step is one contiguous piece of memory.
    shape = (batch, heads, grid.shape[1], 2, math.prod(_DQ_SHAPE) // 256, 256)
    # Were these zeros a constant, XLA would fill those of every layer at once, and hold them all.
    zeros = jnp.full(shape, lax.optimization_barrier((jnp.float32(0), delta))[0])
    strips, dk, dv = pl.run_state(run)((zeros if fused else None, key, value))
    dk, dv = (x[..., columns.start : columns.stop] for x in (dk, dv))
    if strips is None:
        return None, dk, dv
    by_query = strips.reshape(batch, heads, -1, size // 8, WARPGROUP_ROWS, 8).swapaxes(3, 4)
    dq = by_query.reshape(batch, heads, -1, size)[:, :, : query.shape[1]].swapaxes(1, 2)
    return (dq * scores.gradient_scale(settings)).astype(dtype), dk, dv
