"""The `"cutlass"` backend of both norms: sizes and calls their kernel. This file imports without the DSL."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.ops.cute import call as cute_call
from shunter.runtime.hardware import CHIPS

_MAX_FEATURES = 16384
_MULTIPROCESSORS = CHIPS["h100"].cores  # Not read from the GPU, so that sums have one order everywhere.
# With these the backward pass moves 3.0 TB/s on an H100, at 2048 and at 8192 features.
_FORWARD_PER_LANE, _BACKWARD_PER_LANE, _RESIDENT_THREADS = 16, 8, 1024

residuals = "... features, features, features"


def supports(
    x: jax.ShapeDtypeStruct, *others: jax.ShapeDtypeStruct | None, dtype: jnp.dtype, **unused: Any
) -> str | None:
    if x.shape[-1] > _MAX_FEATURES:
        return f"it holds a row in registers, so takes at most {_MAX_FEATURES} features, not {x.shape[-1]}"
    return cute_call.unsupported(x, *others, jax.ShapeDtypeStruct(x.shape, dtype))


def _lanes(features: int, per_lane: int) -> int:
    """The threads that share a row: a power of two."""
    return min(512, 1 << (math.ceil(features / per_lane) - 1).bit_length())


def _rows(x: jax.Array | None) -> jax.Array | None:
    return None if x is None else x.reshape(-1, x.shape[-1])


def forward(
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    epsilon: float,
    dtype: jnp.dtype,
    centered: bool,
) -> tuple[jax.Array, jax.Array | None]:
    """Returns the norm of `x + residual`, and that sum if there is a residual."""
    from shunter.layers.ops.norm import kernel as norm_kernel

    shape = (x.size // x.shape[-1], x.shape[-1])
    lanes = _lanes(x.shape[-1], _FORWARD_PER_LANE)
    sum_shape = None if residual is None else jax.ShapeDtypeStruct(shape, jnp.result_type(x, residual))
    out, summed = cute_call.call(
        norm_kernel.forward,
        (jax.ShapeDtypeStruct(shape, dtype), sum_shape),
        *(_rows(x), _rows(residual), scale, bias),
        lanes=lanes,
        threads=max(lanes, 256),
        epsilon=epsilon,
        centered=centered,
    )
    return out.reshape(x.shape), None if summed is None else summed.reshape(x.shape)


def _forward_and_save(x: jax.Array, *others: jax.Array | None, **static: Any) -> tuple[Any, Any]:
    out, summed = forward(x, *others, **static)
    return (out, summed), (x if summed is None else summed, *others[:2])


def _backward(saved: Any, cotangents: Any, *, epsilon: float, dtype: jnp.dtype, centered: bool) -> Any:
    from shunter.layers.ops.norm import kernel as norm_kernel

    (summed, scale, bias), (d_out, d_summed) = saved, cotangents
    rows, features = summed.size // summed.shape[-1], summed.shape[-1]
    lanes = _lanes(features, _BACKWARD_PER_LANE)
    threads = max(lanes, 128)
    # As many blocks as the GPU runs at once. A thread with more of the row needs more registers.
    resident = max(1, _RESIDENT_THREADS // math.ceil(features / (lanes * _BACKWARD_PER_LANE)) // threads)
    blocks = min(resident * _MULTIPROCESSORS, math.ceil(rows * lanes / threads))
    partial = jax.ShapeDtypeStruct((blocks * threads // lanes, features), jnp.float32)
    d_x, *partials = cute_call.call(
        norm_kernel.backward,
        (
            jax.ShapeDtypeStruct((rows, features), summed.dtype),
            None if scale is None else partial,
            None if bias is None else partial,
        ),
        *(_rows(summed), scale, _rows(d_out), _rows(d_summed)),
        lanes=lanes,
        threads=threads,
        blocks=blocks,
        epsilon=epsilon,
        centered=centered,
    )
    d_scale, d_bias = (
        None if weight is None else sums.sum(0).astype(weight.dtype)
        for weight, sums in zip((scale, bias), partials, strict=True)
    )
    d_x = d_x.reshape(summed.shape)
    return d_x, d_scale, d_bias, None if d_summed is None else d_x


vjp = (_forward_and_save, _backward)
