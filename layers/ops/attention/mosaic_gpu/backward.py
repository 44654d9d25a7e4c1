# FlashAttention's backward pass for head sizes up to 128, for Hopper (sm_90a), in Mosaic GPU.
#
# Tiling:   Blocks are persistent. A task, of key_walk.py, is 64 keys for each of two consumer warpgroups,
#           which keep dK and dV in registers. Score tiles are transposed, so that P' and dS' feed the WGMMAs
#           from registers.
# Pipeline: One warpgroup fills a ring of Q, dO, logsumexp and delta tiles by TMA. A consumer takes a tile
#           in pieces of 64 queries: one piece's exponentials run beside the WGMMAs of the one before.
#           dQ needs dS from both consumers, through shared memory. It is formed one step late, so that
#           neither waits for the other, and each adds its half to a float32 array by a reducing TMA. The
#           order of those additions varies between runs. Unless `fused`, query_gradient.py forms dQ instead.
# Limits:   As in forward.py. The consumers halve a tile of dQ by its queries if it has 128, and by its
#           columns if it has 64.

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from shunter.layers.ops.attention.mosaic_gpu import hopper, scores
from shunter.layers.ops.attention.mosaic_gpu.hopper import PANEL, STRIP, WARPGROUP_ROWS, Ref
from shunter.layers.ops.attention.mosaic_gpu.key_walk import CONSUMERS, Buffers, KeyWalk, Tiling, per_query
from shunter.layers.ops.attention.mosaic_gpu.problem import Operands, Problem
from shunter.layers.ops.attention.mosaic_gpu.schedule import Schedule, Task
from shunter.layers.ops.attention.mosaic_gpu.tile_masks import Corner, TileMasks


def differentiate(
    problem: Problem, operands: Operands, tiling: Tiling, *, fused: bool
) -> tuple[jax.Array | None, jax.Array, jax.Array]:
    """Returns dQ in float32, if it is `fused`, and dK and dV."""
    walk = KeyWalk(problem, operands, CONSUMERS * WARPGROUP_ROWS, tiling)
    (batch, _, heads, _), dtype, size, grid = (
        operands.query.shape,
        operands.query.dtype,
        problem.size,
        walk.grid,
    )
    tile_shape, sum_shape = (WARPGROUP_ROWS, tiling.queries), (WARPGROUP_ROWS, size)
    pieces = [slice(start, start + PANEL) for start in range(0, tiling.queries, PANEL)]
    # A WGMMA takes whole panels, so the consumers' columns of dQ may overlap. Each sends only its own half.
    by_query, panel = len(pieces) == CONSUMERS, hopper.panel(size)
    sent = size if by_query else size // 2
    dq_shape = (WARPGROUP_ROWS, pl.cdiv(sent, panel) * panel)

    def consume(
        dq_ref: Ref,
        me: hopper.Consumer,
        refs: Operands,
        plan: Schedule,
        masks: TileMasks,
        dk_ref: Ref,
        dv_ref: Ref,
        buffers: Buffers,
        exchange: Any,
    ) -> None:
        k_smem, v_smem, q_smem, do_smem, lse_smem, delta_smem, key_ring, query_ring = buffers
        ds_smem, dq_smem, ds_ready = exchange
        mine = pl.ds(me.number * WARPGROUP_ROWS, WARPGROUP_ROWS)

        def start_dq(dq: Ref, key_slot: jax.Array, ds_slot: jax.Array) -> None:
            key_slot = lax.optimization_barrier(key_slot)
            if by_query:
                plgpu.wgmma(dq, ds_smem.at[ds_slot, :, mine].transpose((1, 0)), k_smem.at[key_slot])
            else:
                half = pl.ds(me.number * (size - dq_shape[1]), dq_shape[1])
                plgpu.wgmma(dq, ds_smem.at[ds_slot].transpose((1, 0)), k_smem.at[key_slot, :, half])

        def send_dq(dq: jax.Array, task: Task, head: jax.Array, tile: jax.Array) -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            # In strips, which a warp writes with no bank conflict and no swizzle.
            for strip in range(dq_shape[1] // STRIP):
                dq_smem[me.number, strip] = dq[:, strip * STRIP : (strip + 1) * STRIP]
            plgpu.commit_smem()
            plgpu.barrier_arrive(ds_ready)
            source = dq_smem.at[me.number]
            if overlap := (dq_shape[1] - sent) // STRIP:
                source = dq_smem.at[me.number, pl.ds(me.number * overlap, sent // STRIP)]
            # A task's first step has no step before it: what it formed is dropped.
            pl.when(tile >= 0)(lambda: me.add_to_global(source, dq_ref.at[task.batch, head, tile, me.number]))

        def run_task(task: Task, slots: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            (key_slot, slot), (first_step, end) = slots, walk.steps(task)
            row = task.row_tile * grid.tile_rows + me.number * WARPGROUP_ROWS
            settings = refs.settings_of(problem.settings, task.batch, walk.key_head(task))
            unit = refs.gradient_unit_of(task.batch, walk.key_head(task))

            def run_step(step: jax.Array, carry: Any, dk: Ref, dv: Ref) -> Any:
                slot, last_head, last_tile = carry
                head, tile, partial = walk.locate(plan, task, step)

                def gradients(piece: slice, qk: jax.Array, weight_gradient: Callable[[], Any]) -> Any:
                    at = Corner(task.batch, head, row, tile * tiling.queries + piece.start)
                    logits = scores.logits(qk[:, piece], partial, settings, masks, grid, at)
                    if settings.soft_cap is not None:  # Holding both logits and weights would spill.
                        weight_gradient()
                    weights = scores.weights(logits, per_query(lse_smem.at[slot, piece]), settings)
                    if settings.soft_cap is None and piece.start == 0:
                        weights = lax.optimization_barrier(weights)
                    kept = scores.dropout_mask(weights.shape, settings, masks, at)
                    pulled = scores.dropped(weight_gradient()[:, piece], kept)
                    pulled = scores.less_delta(pulled, unit, per_query(delta_smem.at[slot, piece]))
                    results = scores.dropped(weights, kept), scores.slopes(logits, weights, settings) * pulled
                    return lax.optimization_barrier([x.astype(dtype) for x in results])

                def accumulate(piece: slice, weights: jax.Array, ds: jax.Array) -> None:
                    if fused:
                        ds_smem[step & 1, mine, piece] = ds
                    me.multiply(dv, weights, do_smem.at[slot, piece])
                    me.multiply(dk, ds, q_smem.at[slot, piece])

                def run_tile(qk: Ref, weight_gradient: Ref) -> None:
                    cotangents = do_smem.at[slot].transpose((1, 0))
                    plgpu.wgmma(weight_gradient, v_smem.at[key_slot, rows], cotangents)
                    ready = plgpu.wgmma_accumulator_load(qk, wait_n=1)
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
                        pl.run_scoped(finish, plgpu.ACC(dq_shape))
                    else:
                        finish(None)

                def start_tile(qk: Ref) -> None:
                    plgpu.wgmma(qk, k_smem.at[key_slot, rows], q_smem.at[slot].transpose((1, 0)))
                    # A scope of its own, so that this accumulator is cleared while that WGMMA runs.
                    pl.run_scoped(functools.partial(run_tile, qk), plgpu.ACC(tile_shape))

                query_ring.wait(slot)
                # The barrier keeps these addresses from being hoisted out of the loop, into registers.
                rows = pl.ds(lax.optimization_barrier(me.number) * WARPGROUP_ROWS, WARPGROUP_ROWS)
                pl.run_scoped(start_tile, plgpu.ACC(tile_shape))
                plgpu.wgmma_wait(0)
                query_ring.release(slot)
                return query_ring.after(slot), head, tile

            def run_steps(dk: Ref, dv: Ref) -> Any:
                start = (slot, jnp.int32(0), jnp.int32(-1))
                carry = lax.fori_loop(first_step, end, lambda i, c: run_step(i, c, dk, dv), start)
                return dk[...], dv[...], *carry

            def last_dq(dq: Ref) -> None:
                plgpu.barrier_wait(ds_ready)
                start_dq(dq, key_slot, (end - 1) & 1)
                send_dq(dq[...], task, last_head, last_tile)
                # dK is about to overwrite keys that the other consumer's dQ reads.
                plgpu.barrier_wait(ds_ready)
                plgpu.barrier_arrive(ds_ready)

            key_ring.wait(key_slot)
            dk, dv, slot, last_head, last_tile = pl.run_scoped(run_steps, *[plgpu.ACC(sum_shape)] * 2)
            if fused:
                pl.run_scoped(last_dq, plgpu.ACC(dq_shape))
            else:
                plgpu.commit_smem()  # Every warp has finished reading what is overwritten below.
            walk.store(
                task,
                row,
                (dk * scores.gradient_scale(problem.settings), k_smem.at[key_slot, mine], dk_ref),
                (walk.value_gradient(dv, refs, task), v_smem.at[key_slot, mine], dv_ref),
            )
            key_ring.release(key_slot)
            return key_ring.after(key_slot), slot

        if fused:
            plgpu.barrier_arrive(ds_ready)
        plan.for_each_task(run_task, (jnp.int32(0), jnp.int32(0)))
        if fused:
            plgpu.barrier_wait(ds_ready)

    if not fused:
        return None, *walk.launch(functools.partial(consume, None), (None,) * 3)
    exchange = (
        hopper.swizzled((2, grid.tile_rows, tiling.queries), dtype, panel),
        plgpu.SMEM((CONSUMERS, dq_shape[1] // STRIP, WARPGROUP_ROWS, STRIP), jnp.float32),
        plgpu.Barrier(num_arrivals=CONSUMERS),
    )

    def run(refs: tuple[Ref, Ref, Ref]) -> None:
        dq_ref, dk_ref, dv_ref = refs
        dk_ref[...], dv_ref[...] = walk.launch(functools.partial(consume, dq_ref), exchange)

    # Laid out so that each consumer's share of a step is one contiguous piece of memory.
    shape = (batch, heads, grid.shape[1], CONSUMERS, WARPGROUP_ROWS * sent // 256, 256)
    # Were these zeros a constant, XLA would fill those of every layer at once, and hold them all.
    zeros = jnp.full(shape, lax.optimization_barrier((jnp.float32(0), operands.delta))[0])
    unset = jnp.zeros_like(walk.gradient_shape)
    strips, dk, dv = pl.run_state(run)((zeros, unset, unset))
    by_row = strips.reshape(batch, heads, -1, size // STRIP, WARPGROUP_ROWS, STRIP).swapaxes(3, 4)
    dq = by_row.reshape(batch, heads, -1, size).swapaxes(1, 2)
    return dq * scores.gradient_scale(problem.settings), dk, dv
