# The gated MLP for TPUs, in Pallas.
#
# Tiling:   The grid is (blocks of rows, blocks of the hidden dimension), and two cores share the rows. A step
#           makes its slice of both projections, gates it, and adds its matmul with `down` to a float32 sum
#           in VMEM. The gated slice never reaches HBM, and the projections only if a gradient is wanted.
# Backward: The same walk takes the cotangent back through `down`, the gate and both projections. The weights'
#           gradients are plain matmuls with nothing to fuse, and stay with XLA.
# Limits:   bfloat16 and float32, and the activations that have a name. `hidden` is padded with zeros to whole
#           blocks, and the last block of rows may overhang.

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from shunter.layers.ops.gated_mlp import reference
from shunter.layers.ops.matmul.matrices import as_rows, shaped_like
from shunter.layers.ops.tpu import chip as tpu_chip
from shunter.layers.ops.tpu.chip import dot, even_block, padded

residuals = "... in, in hidden, in hidden, hidden out, ... hidden, ... hidden"


class Tiling(NamedTuple):
    rows: int
    hidden: int


def tilings(x: Any, gate: Any, up: Any, down: Any, *_: Any, **unused: Any) -> list[Tiling]:
    width, size = tpu_chip.round_up(max(x.shape[-1], down.shape[1]), tpu_chip.LANES), x.dtype.itemsize

    def footprint(tiling: Tiling) -> int:
        buffers = (2 * tiling.rows + 3 * tiling.hidden) * width + 5 * tiling.rows * tiling.hidden
        return 2 * size * buffers + 4 * tiling.rows * (2 * width + 6 * tiling.hidden)

    # Rows come first: the weights are read once for each block of them. Mosaic unrolls a whole tile, so a
    # wider one mostly takes longer to compile.
    limits = (1024, 256), (512, 256), (512, 512), (256, 256), (256, 128), (128, 128)
    rows, hidden = math.prod(x.shape[:-1]), down.shape[0]
    blocks = (Tiling(even_block(rows, most, 16), even_block(hidden, widest)) for most, widest in limits)
    return tpu_chip.current().fitting(blocks, footprint)


def supports(*shards: Any, activation: reference.Activation) -> str | None:
    if not isinstance(activation, str):
        return "it has kernels only for the activations that have a name"
    if any(bias is not None for bias in shards[4:]):
        return "it takes no gate_bias or up_bias"
    return tpu_chip.unsupported(*shards) or (
        None if tilings(*shards) else tpu_chip.current().too_small(f"{shards[0].shape[-1]} features")
    )


def _product(gated: jax.Array, raised: jax.Array, activation: str) -> jax.Array:
    if activation == "gelu_exact":  # Mosaic has no erfc, which JAX's own uses.
        return 0.5 * gated * (1 + jax.lax.erf(gated * math.sqrt(0.5))) * raised
    return reference.product(gated, raised, activation)


def _sum_over_steps(term: jax.Array, sum_ref: Any, out_ref: Any) -> None:
    @pl.when(pl.program_id(1) == 0)
    def _() -> None:
        sum_ref[...] = jnp.zeros_like(sum_ref)

    sum_ref[...] += term

    @pl.when(pl.program_id(1) == pl.num_programs(1) - 1)
    def _() -> None:
        out_ref[...] = sum_ref[...].astype(out_ref.dtype)


def _forward_kernel(
    x_ref: Any, weights: Any, _: Any, out_ref: Any, saved: Any, sum_ref: Any, *, activation: str
) -> None:
    x, (gate_ref, up_ref, down_ref) = x_ref[...], weights
    # Gate the rounded projections, which are what the backward pass sees.
    projections = [dot(x, ref[...]).astype(x.dtype) for ref in (gate_ref, up_ref)]
    for ref, projection in zip(saved, projections, strict=False):
        ref[...] = projection
    gated, raised = (projection.astype(jnp.float32) for projection in projections)
    _sum_over_steps(dot(_product(gated, raised, activation).astype(x.dtype), down_ref[...]), sum_ref, out_ref)


def _backward_kernel(
    d_out_ref: Any, weights: Any, saved: Any, d_x_ref: Any, wide_refs: Any, sum_ref: Any, *, activation: str
) -> None:
    gate_ref, up_ref, down_ref = weights
    product, pull_back = jax.vjp(
        functools.partial(_product, activation=activation), *(ref[...].astype(jnp.float32) for ref in saved)
    )
    d_gated, d_raised = (
        d.astype(d_x_ref.dtype) for d in pull_back(dot(d_out_ref[...], down_ref[...], (1, 1)))
    )
    for ref, value in zip(wide_refs, (d_gated, d_raised, product), strict=True):
        ref[...] = value.astype(ref.dtype)
    _sum_over_steps(
        dot(d_gated, gate_ref[...], (1, 1)) + dot(d_raised, up_ref[...], (1, 1)), sum_ref, d_x_ref
    )


def _walk(
    kernel: Any,
    name: str,
    rows: jax.Array,
    weights: tuple[jax.Array, jax.Array, jax.Array],
    wide: list[jax.Array],
    *,
    features: int,
    wide_results: int,
    tiling: Tiling,
) -> tuple[jax.Array, list[jax.Array]]:
    """Returns `[rows, features]`, summed over the hidden blocks, and `wide_results` of `[rows, hidden]`."""
    hidden = len(weights[2])
    gate, up, *wide = (padded(matrix, tiling.hidden) for matrix in (*weights[:2], *wide))
    down = padded(weights[2], tiling.hidden, 1)
    grid = pl.cdiv(len(rows), tiling.rows), len(down) // tiling.hidden

    def by_rows(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((tiling.rows, width), lambda row, step: (row, 0))

    in_and_out = (
        *[pl.BlockSpec((len(gate), tiling.hidden), lambda row, step: (0, step))] * 2,
        pl.BlockSpec((tiling.hidden, down.shape[1]), lambda row, step: (step, 0)),
    )
    tile = pl.BlockSpec(tuple(tiling), lambda row, step: (row, step))
    results = (
        jax.ShapeDtypeStruct((len(rows), features), rows.dtype),
        [jax.ShapeDtypeStruct((len(rows), len(down)), rows.dtype)] * wide_results,
    )
    flops = 2 * len(rows) * (gate.size + up.size + down.size)
    summed, made = pl.pallas_call(
        kernel,
        results,
        grid=grid,
        in_specs=[by_rows(rows.shape[1]), in_and_out, [tile] * len(wide)],
        out_specs=(by_rows(features), [tile] * wide_results),
        scratch_shapes=[pltpu.VMEM((tiling.rows, features), jnp.float32)],
        compiler_params=tpu_chip.current().compiler_params("parallel", "arbitrary"),
        cost_estimate=tpu_chip.cost(flops, len(rows) * hidden, rows, wide, results, [weights] * grid[0]),
        name=name,
    )(rows, (gate, up, down), wide)
    return summed, [matrix[:, :hidden] for matrix in made]


def _forward(
    x: jax.Array, *others: Any, activation: str, tiling: Tiling, save: bool
) -> tuple[jax.Array, Any]:
    weights = others[:3]
    kernel, features = functools.partial(_forward_kernel, activation=activation), weights[2].shape[1]
    out, saved = _walk(
        kernel, "gated_mlp", as_rows(x), weights, [], features=features, wide_results=2 * save, tiling=tiling
    )
    return shaped_like(out, x), (x, *weights, *(shaped_like(matrix, x) for matrix in saved))


def _backward(saved: Any, cotangent: jax.Array, *, activation: str, tiling: Tiling) -> tuple[Any, ...]:
    x, gate, up, down, gated, raised = saved
    rows, d_out = as_rows(x), as_rows(cotangent)
    d_x, (d_gated, d_raised, product) = _walk(
        functools.partial(_backward_kernel, activation=activation),
        "gated_mlp_backward",
        d_out,
        (gate, up, down),
        [as_rows(gated), as_rows(raised)],
        features=len(gate),
        wide_results=3,
        tiling=tiling,
    )
    return shaped_like(d_x, x), rows.T @ d_gated, rows.T @ d_raised, product.T @ d_out, None, None


def forward(*shards: jax.Array, **static: Any) -> jax.Array:
    return _forward(*shards, **static, save=False)[0]


vjp = (functools.partial(_forward, save=True), _backward)
