# Attention's dQ with no atomics, for Hopper (sm_90a), in Mosaic GPU.
#
# Tiling:   As in forward.py, whose producer it shares. dQ stays in registers for a whole task, so every run
#           adds in the same order. The price is that scores and their gradients are formed a second time.
# Pipeline: A tile's exponentials run beside its dO V'.
# Limits:   As in forward.py.

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from shunter.layers.ops.attention.mosaic_gpu import hopper, scores
from shunter.layers.ops.attention.mosaic_gpu.forward import Tiling, plan_by_query, stream_keys
from shunter.layers.ops.attention.mosaic_gpu.hopper import WARPGROUP_ROWS, Ref, Ring, along_rows
from shunter.layers.ops.attention.mosaic_gpu.problem import Operands, Problem
from shunter.layers.ops.attention.mosaic_gpu.schedule import Schedule, Task
from shunter.layers.ops.attention.mosaic_gpu.tile_masks import Corner, TileMasks


def differentiate(problem: Problem, operands: Operands, tiling: Tiling) -> jax.Array:
    dtype, size, consumers = operands.query.dtype, problem.size, tiling.consumers
    grid, oriented, plan = plan_by_query(problem, operands, tiling)
    group, tile_shape = operands.query.shape[2] // operands.key.shape[2], (WARPGROUP_ROWS, tiling.keys)

    def produce(refs: Operands, plan: Schedule, *_: Any, buffers: Any, rings: Any) -> None:
        sources = refs.query, refs.cotangent, refs.key, refs.value
        stream_keys(plan, grid, group, list(zip(sources, buffers, strict=True)), rings)

    def consume(
        me: hopper.Consumer,
        refs: Operands,
        plan: Schedule,
        masks: TileMasks,
        dq_ref: Ref,
        *,
        buffers: Any,
        rings: Any,
    ) -> None:
        (q_smem, do_smem, k_smem, v_smem), (held_ring, k_ring, v_ring) = buffers, rings

        def mine(buffer: Ref) -> Ref:
            # The barrier keeps these addresses from being hoisted out of the loop, into registers.
            return buffer.at[0, pl.ds(lax.optimization_barrier(me.number) * WARPGROUP_ROWS, WARPGROUP_ROWS)]

        def run_task(task: Task, slot: jax.Array) -> jax.Array:
            row = task.row_tile * grid.tile_rows + me.number * WARPGROUP_ROWS
            key_head = lax.div(task.head, jnp.int32(group))
            settings = refs.settings_of(problem.settings, task.batch, key_head)
            unit = refs.gradient_unit_of(task.batch, key_head)
            lse, delta = (
                hopper.load_vector(x.at[task.batch, task.head, pl.ds(row, WARPGROUP_ROWS)], hopper.PER_ROW)
                for x in (refs.lse, refs.delta)
            )

            def run_step(step: jax.Array, slot: jax.Array, dq: Ref) -> jax.Array:
                tile, partial = plan.visit(task, step)
                at = Corner(task.batch, task.head, row, tile * tiling.keys)
                v_slot = slot if v_ring.stages > 1 else 0

                def tile_gradient(qk: Ref, weight_gradient: Ref) -> jax.Array:
                    plgpu.wgmma(qk, mine(q_smem), k_smem.at[slot].transpose((1, 0)))
                    plgpu.wgmma(weight_gradient, mine(do_smem), v_smem.at[v_slot].transpose((1, 0)))
                    ready = plgpu.wgmma_accumulator_load(qk, wait_n=1)
                    logits = scores.logits(ready, partial, settings, masks, grid, at)
                    weights = scores.weights(logits, along_rows(lse, tile_shape), settings)
                    slopes = lax.optimization_barrier(scores.slopes(logits, weights, settings))
                    pulled = weight_gradient[...]
                    v_ring.release(v_slot)
                    pulled = scores.dropped(pulled, scores.dropout_mask(tile_shape, settings, masks, at))
                    return slopes * scores.less_delta(pulled, unit, along_rows(delta, tile_shape))

                k_ring.wait(slot)
                v_ring.wait(v_slot)
                ds = pl.run_scoped(tile_gradient, plgpu.ACC(tile_shape), plgpu.ACC(tile_shape))
                me.multiply(dq, ds.astype(dtype), k_smem.at[slot])
                plgpu.wgmma_wait(0)
                k_ring.release(slot)
                return k_ring.after(slot)

            def run_steps(dq: Ref) -> tuple[jax.Array, jax.Array]:
                next_slot = lax.fori_loop(jnp.int32(0), task.steps, lambda i, s: run_step(i, s, dq), slot)
                return next_slot, dq[...]

            held_ring.wait(0)
            slot, dq = pl.run_scoped(run_steps, plgpu.ACC((WARPGROUP_ROWS, size)))
            plgpu.commit_smem()  # Every warp has finished reading the queries.
            dq *= scores.gradient_scale(problem.settings)
            hopper.store((dq, mine(q_smem), dq_ref), batch=task.batch, row=row, head=task.head)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            held_ring.release(0)
            return slot

        for ring in rings:
            ring.release_all()
        plan.for_each_task(run_task, jnp.int32(0))
        plgpu.wait_smem_to_gmem(0)

    held, stages = (
        hopper.swizzled((1, grid.tile_rows, size), dtype),
        (tiling.stages, tiling.value_stages or tiling.stages),
    )
    (dq,) = hopper.launch(
        "attention_query_gradient",
        produce,
        consume,
        blocks=plan.counts.shape[0],
        consumers=consumers,
        dtype=dtype,
        out_type=(problem.result(operands.query, grid.padded[0]),),
        scratch={
            "buffers": (held, held, *(hopper.swizzled((n, tiling.keys, size), dtype) for n in stages)),
            "rings": (
                Ring.of(1, copies=2, consumers=consumers),
                *(Ring.of(n, copies=1, consumers=consumers) for n in stages),
            ),
        },
    )(operands.with_rows(grid.padded[0]), plan, oriented)
    return dq
