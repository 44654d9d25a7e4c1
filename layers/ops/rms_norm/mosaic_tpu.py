# RMSNorm with the residual add for TPUs, in Pallas.
#
# Tiling:   A grid step holds a block of whole rows, and Pallas double-buffers them. Steps are independent, so
#           two cores share them. The last block may overhang.
# Backward: Works the statistics out again. Each step writes its own partial sum of the scale's gradient.
# Limits:   bfloat16 and float32. 16 rows must fit in VMEM.

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from shunter.layers.ops.matmul.matrices import as_rows
from shunter.layers.ops.tpu import chip as tpu_chip

residuals = "... features, features"

_Results = tuple[jax.Array, jax.Array | None]
_BYTES_AN_ELEMENT = 4 * (2 * 4 + 4)  # Two buffers for each of four tensors, and four temporaries.


def tilings(x: jax.ShapeDtypeStruct, *_: Any, **unused: Any) -> list[int]:
    """The rows of a block."""
    rows, features = x.size // x.shape[-1], tpu_chip.round_up(x.shape[-1], tpu_chip.LANES)
    blocks = (tpu_chip.even_block(rows, most, 16) for most in (512, 256, 128, 64, 32, 16))
    return tpu_chip.current().fitting(blocks, lambda block: block * features * _BYTES_AN_ELEMENT)


def supports(*shards: Any, dtype: jnp.dtype, **unused: Any) -> str | None:
    x = shards[0]
    return tpu_chip.unsupported(*shards, jax.ShapeDtypeStruct(x.shape, dtype)) or (
        None if tilings(x) else tpu_chip.current().too_small(f"{x.shape[-1]} features")
    )


def _wide(ref: Any) -> jax.Array:
    return ref[...].astype(jnp.float32)


def _inverse_root(x: jax.Array, epsilon: float) -> jax.Array:
    return jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon)


def _forward_kernel(inputs: Any, outputs: Any, *, epsilon: float) -> None:
    (x_ref, scale_ref, residual_ref), (out_ref, summed_ref) = inputs, outputs
    x = _wide(x_ref)
    if residual_ref is not None:
        # Normalise the rounded sum, which is what the backward pass and an unfused model see.
        summed_ref[...] = summed = (x + _wide(residual_ref)).astype(summed_ref.dtype)
        x = summed.astype(jnp.float32)
    x *= _inverse_root(x, epsilon)
    out_ref[...] = (x if scale_ref is None else x * _wide(scale_ref)).astype(out_ref.dtype)


def _backward_kernel(inputs: Any, outputs: Any, *, epsilon: float, rows: int) -> None:
    (x_ref, scale_ref, d_out_ref, d_summed_ref), (d_x_ref, d_scale_ref) = inputs, outputs
    x, cotangent = _wide(x_ref), _wide(d_out_ref)
    factor = _inverse_root(x, epsilon)
    normed = x * factor
    if scale_ref is not None:
        row = pl.program_id(0) * len(x) + jax.lax.broadcasted_iota(jnp.int32, x.shape, 0)
        d_scale_ref[...] = jnp.where(row < rows, cotangent * normed, 0).sum(0, keepdims=True)
        cotangent *= _wide(scale_ref)
    gradient = (cotangent - normed * jnp.mean(cotangent * normed, -1, keepdims=True)) * factor
    d_x_ref[...] = (gradient if d_summed_ref is None else gradient + _wide(d_summed_ref)).astype(
        d_x_ref.dtype
    )


def _call(kernel: Any, name: str, block: int, results: Any, x: jax.Array, scale: Any, *others: Any) -> Any:
    """Matrices go by blocks of rows. A result of rank 3 has a row for each block."""
    features = x.shape[-1]
    operands = as_rows(x), *jax.tree.map(as_rows, (scale, *others))
    specs = {
        2: pl.BlockSpec((block, features), lambda step: (step, 0)),
        3: pl.BlockSpec((None, 1, features), lambda step: (step, 0, 0)),
    }
    in_specs, out_specs = jax.tree.map(lambda like: specs[like.ndim], (operands, results))
    scale_spec = None if scale is None else pl.BlockSpec((1, features), lambda step: (0, 0))
    return pl.pallas_call(
        kernel,
        [results],
        grid=(pl.cdiv(len(operands[0]), block),),
        in_specs=[(in_specs[0], scale_spec, *in_specs[2:])],
        out_specs=[out_specs],
        compiler_params=tpu_chip.current().compiler_params("parallel"),
        cost_estimate=tpu_chip.cost(8 * x.size, len(operands[0]), operands, results),
        name=name,
    )(operands)[0]


def forward(
    x: jax.Array,
    scale: jax.Array | None,
    bias: None,
    residual: jax.Array | None,
    *,
    epsilon: float,
    dtype: jnp.dtype,
    tiling: int,
    **unused: Any,
) -> _Results:
    shape = (x.size // x.shape[-1], x.shape[-1])
    summed = None if residual is None else jax.ShapeDtypeStruct(shape, jnp.result_type(x, residual))
    kernel = functools.partial(_forward_kernel, epsilon=epsilon)
    results = _call(
        kernel, "rms_norm", tiling, (jax.ShapeDtypeStruct(shape, dtype), summed), x, scale, residual
    )
    return jax.tree.map(lambda result: result.reshape(x.shape), results)


def _forward_and_save(
    x: jax.Array, scale: jax.Array | None, bias: None, residual: jax.Array | None, **static: Any
) -> tuple[_Results, _Results]:
    out, summed = forward(x, scale, bias, residual, **static)
    return (out, summed), (x if summed is None else summed, scale)


def _backward(
    saved: _Results, cotangents: _Results, *, epsilon: float, tiling: int, **unused: Any
) -> tuple[Any, ...]:
    x, scale = saved
    rows, features = x.size // x.shape[-1], x.shape[-1]
    partial = jax.ShapeDtypeStruct((pl.cdiv(rows, tiling), 1, features), jnp.float32)
    results = jax.ShapeDtypeStruct((rows, features), x.dtype), None if scale is None else partial
    kernel = functools.partial(_backward_kernel, epsilon=epsilon, rows=rows)
    d_x, sums = _call(kernel, "rms_norm_backward", tiling, results, x, scale, *cotangents)
    d_x = d_x.reshape(x.shape)
    return d_x, None if scale is None else sums.sum((0, 1)), None, None if cotangents[1] is None else d_x


vjp = (_forward_and_save, _backward)
