# Attention's dQ with no atomics, for Hopper (sm_90a), in Mosaic GPU.
#
# Tiling:   As in forward.py, whose producer it shares. dQ stays in registers for a whole task, so every run
#           adds in the same order. The price is that scores and their gradients are formed a second time.
# Limits:   As in forward.py.

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from shunter.layers.ops.attention.masking import Masks, Settings
from shunter.layers.ops.attention.mosaic_gpu import hopper, scores, tile_masks
from shunter.layers.ops.attention.mosaic_gpu.forward import Tiling, plan_by_query, stream_keys
from shunter.layers.ops.attention.mosaic_gpu.hopper import WARPGROUP_ROWS, Ref, Ring, along_rows
from shunter.layers.ops.attention.mosaic_gpu.schedule import Schedule, Task
from shunter.layers.ops.attention.mosaic_gpu.tile_masks import Corner, Grid, TileMasks


def differentiate(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    cotangent: jax.Array,
    lse: jax.Array,
    delta: jax.Array,
    masks: Masks,
    *,
    lengths: tuple[int, int],
    settings: Settings,
    tiling: Tiling,
    blocks: int,
) -> jax.Array:
    _, _, heads, size = query.shape
    dtype, consumers = query.dtype, tiling.consumers
    grid = Grid(*lengths, consumers * WARPGROUP_ROWS, tiling.keys, settings.band, rows_are_keys=False)
    oriented = tile_masks.orient(masks, grid)
    plan = plan_by_query(query, key, oriented, grid, tiling, blocks)
    tile_shape = (WARPGROUP_ROWS, tiling.keys)
    padding = ((0, 0), (0, 0), (0, grid.padded[0] - grid.rows))

    def produce(inputs: tuple[Ref, ...], plan: Schedule, *_: Any, buffers: Any, rings: Any) -> None:
        stream_keys(plan, grid, heads // key.shape[2], list(zip(inputs[:4], buffers, strict=True)), rings)

    def consume(
        me: hopper.Consumer,
        inputs: tuple[Ref, ...],
        plan: Schedule,
        masks: TileMasks,
        dq_ref: Ref,
        *,
        buffers: Any,
        rings: Any,
    ) -> None:
        (q_smem, do_smem, k_smem, v_smem), (held_ring, k_ring, v_ring) = buffers, rings
        my_queries, my_cotangent = (
            x.at[0, pl.ds(me.number * WARPGROUP_ROWS, WARPGROUP_ROWS)] for x in (q_smem, do_smem)
        )

        def run_task(task: Task, slot: jax.Array) -> jax.Array:
            row = task.row_tile * grid.tile_rows + me.number * WARPGROUP_ROWS
            rows = pl.ds(row, WARPGROUP_ROWS)
            lse, delta = (
                hopper.load_vector(x.at[task.batch, task.head, rows], hopper.PER_ROW) for x in inputs[4:]
            )

            def run_step(step: jax.Array, slot: jax.Array, dq: Ref) -> jax.Array:
                tile, partial = plan.visit(task, step)
                at = Corner(task.batch, task.head, row, tile * tiling.keys)

                def tile_gradient(products: Ref, weight_gradient: Ref) -> jax.Array:
                    k_ring.wait(slot)
                    v_ring.wait(slot)
                    plgpu.wgmma(products, my_queries, k_smem.at[slot].transpose((1, 0)))
                    plgpu.wgmma(weight_gradient, my_cotangent, v_smem.at[slot].transpose((1, 0)))
                    ready, pulled = products[...], weight_gradient[...]
                    v_ring.release(slot)
                    logits = scores.logits(ready, partial, settings, masks, grid, at)
                    weights = scores.weights(logits, along_rows(lse, tile_shape), settings)
                    pulled = scores.dropped(pulled, scores.dropout_mask(tile_shape, settings, masks, at))
                    return scores.slopes(logits, weights, settings) * (pulled - along_rows(delta, tile_shape))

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
            my_queries[...] = (dq * scores.gradient_scale(settings)).astype(dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(my_queries, dq_ref.at[task.batch, rows, task.head])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            held_ring.release(0)
            return slot

        for ring in rings:
            ring.release_all()
        plan.for_each_task(run_task, jnp.int32(0))
        plgpu.wait_smem_to_gmem(0)

    held = hopper.swizzled((1, grid.tile_rows, size), dtype)
    streamed = hopper.swizzled((tiling.stages, tiling.keys, size), dtype)
    key_ring = Ring.of(tiling.stages, copies=1, consumers=consumers)
    (dq,) = hopper.launch(
        "attention_query_gradient",
        produce,
        consume,
        blocks=plan.counts.shape[0],
        consumers=consumers,
        dtype=dtype,
        out_type=(jax.ShapeDtypeStruct(query.shape, dtype),),
        scratch={
            "buffers": (held, held, streamed, streamed),
            "rings": (Ring.of(1, copies=2, consumers=consumers), key_ring, key_ring),
        },
    )((query, cotangent, key, value, jnp.pad(lse, padding), jnp.pad(delta, padding)), plan, oriented)
    return dq
