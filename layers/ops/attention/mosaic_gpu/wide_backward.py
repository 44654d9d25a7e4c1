# Attention's dK and dV for head sizes over 128, for Hopper (sm_90a), in Mosaic GPU.
#
# Tiling:   Blocks are persistent. A task, of key_walk.py, is 64 keys. One warpgroup has no room for both of
#           their gradients, so two share the keys: the first forms P and dV, and the second dP and dK.
# Pipeline: The first passes P to the second through shared memory. So the second runs half a step behind,
#           and each one's arithmetic runs beside the other's WGMMAs. query_gradient.py forms dQ.
# Limits:   As in forward.py.

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from shunter.layers.ops.attention.mosaic_gpu import hopper, scores
from shunter.layers.ops.attention.mosaic_gpu.hopper import STRIP, WARPGROUP_ROWS, Ref, Ring
from shunter.layers.ops.attention.mosaic_gpu.key_walk import Buffers, KeyWalk, Tiling, per_query
from shunter.layers.ops.attention.mosaic_gpu.problem import Operands, Problem
from shunter.layers.ops.attention.mosaic_gpu.schedule import Schedule, Task
from shunter.layers.ops.attention.mosaic_gpu.tile_masks import Corner, TileMasks


def differentiate(problem: Problem, operands: Operands, tiling: Tiling) -> tuple[jax.Array, jax.Array]:
    walk, dtype = KeyWalk(problem, operands, WARPGROUP_ROWS, tiling), operands.query.dtype
    tile_shape, strips = (WARPGROUP_ROWS, tiling.queries), range(tiling.queries // STRIP)

    def consume(
        me: hopper.Consumer,
        refs: Operands,
        plan: Schedule,
        masks: TileMasks,
        dk_ref: Ref,
        dv_ref: Ref,
        buffers: Buffers,
        exchange: tuple[Ref, Ring],
    ) -> None:
        slopes_smem, slopes_ring = exchange

        def matmul(left: Ref, right: Ref) -> jax.Array:
            def multiply(sums: Ref) -> jax.Array:
                plgpu.wgmma(sums, left, right.transpose((1, 0)))
                return sums[...]

            return pl.run_scoped(multiply, plgpu.ACC(tile_shape))

        def weights(task: Task, at: Corner, partial: Any, keys: Ref, slot: jax.Array) -> jax.Array:
            settings = refs.settings_of(problem.settings, task.batch, walk.key_head(task))
            logits = scores.logits(
                matmul(keys, buffers.queries.at[slot]), partial, settings, masks, walk.grid, at
            )
            weights = scores.weights(logits, per_query(buffers.lse.at[slot]), settings)
            slopes = scores.slopes(logits, weights, settings)
            plgpu.barrier_wait(slopes_ring.free.at[0])
            for strip in strips:
                slopes_smem[strip] = slopes[:, strip * STRIP : (strip + 1) * STRIP]
            plgpu.barrier_arrive(slopes_ring.filled.at[0])
            return scores.dropped(weights, scores.dropout_mask(tile_shape, settings, masks, at))

        def score_gradients(task: Task, at: Corner, _: Any, values: Ref, slot: jax.Array) -> jax.Array:
            pulled = matmul(values, buffers.cotangents.at[slot])
            pulled = scores.dropped(pulled, scores.dropout_mask(tile_shape, problem.settings, masks, at))
            unit = refs.gradient_unit_of(task.batch, walk.key_head(task))
            pulled = scores.less_delta(pulled, unit, per_query(buffers.delta.at[slot]))
            slopes_ring.wait(0)
            slopes = [hopper.load_vector(slopes_smem.at[strip], hopper.MATRIX) for strip in strips]
            slopes_ring.release(0)
            return lax.concatenate(slopes, 1) * pulled

        def run_task(forms_dv: bool, task: Task, slots: Any) -> tuple[jax.Array, jax.Array]:
            (key_slot, slot), row = slots, task.row_tile * WARPGROUP_ROWS
            held = (buffers.keys if forms_dv else buffers.values).at[key_slot]
            form, streamed = (weights, buffers.cotangents) if forms_dv else (score_gradients, buffers.queries)

            def run_step(sums: Ref, step: jax.Array, slot: jax.Array) -> jax.Array:
                head, tile, partial = walk.locate(plan, task, step)
                buffers.query_ring.wait(slot)
                left = form(task, Corner(task.batch, head, row, tile * tiling.queries), partial, held, slot)
                me.multiply(sums, left.astype(dtype), streamed.at[slot])
                plgpu.wgmma_wait(0)
                buffers.query_ring.release(slot)
                return buffers.query_ring.after(slot)

            def run_steps(sums: Ref) -> tuple[jax.Array, jax.Array]:
                return lax.fori_loop(*walk.steps(task), functools.partial(run_step, sums), slot), sums[...]

            buffers.key_ring.wait(key_slot)
            slot, sums = pl.run_scoped(run_steps, plgpu.ACC((WARPGROUP_ROWS, problem.size)))
            plgpu.commit_smem()  # Every warp has finished reading what is overwritten below.
            if forms_dv:
                walk.store(task, row, (walk.value_gradient(sums, refs, task), held, dv_ref))
            else:
                walk.store(task, row, (sums * scores.gradient_scale(problem.settings), held, dk_ref))
            buffers.key_ring.release(key_slot)
            return buffers.key_ring.after(key_slot), slot

        def first() -> None:
            plan.for_each_task(functools.partial(run_task, True), (jnp.int32(0), jnp.int32(0)))
            slopes_ring.drain()

        def second() -> None:
            slopes_ring.release_all()
            plan.for_each_task(functools.partial(run_task, False), (jnp.int32(0), jnp.int32(0)))

        lax.cond(me.number == 0, first, second)

    slopes = plgpu.SMEM((len(strips), WARPGROUP_ROWS, STRIP), jnp.float32)
    return walk.launch(consume, (slopes, Ring.of(1, copies=1, consumers=1)))
