"""The query and key norms and RoPE of a fused projection, on the CuTe kernels in normed_kernel.py."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.ops.cute import call as cute_call
from shunter.layers.ops.rotary import reference
from shunter.runtime.hardware import CHIPS

residuals = "... heads dim, ... pairs, ... pairs, normed dim"

_SIZES = (64, 128, 256, 512)
_RESIDENT_THREADS = (
    512 * CHIPS["h100"].cores
)  # Not read from the GPU, so that sums have one order everywhere.

_Arrays = tuple[jax.Array, ...]


def supports(*shards: jax.ShapeDtypeStruct, interleaved: bool, dtype: jnp.dtype, **unused: Any) -> str | None:
    if interleaved or shards[0].shape[-1] not in _SIZES:
        return f"with a norm, it takes heads of the sizes {_SIZES} whose pairs are not interleaved"
    return cute_call.unsupported(*shards, jax.ShapeDtypeStruct(shards[0].shape, dtype))


def _matrices(qkv: jax.Array, cos: jax.Array, sin: jax.Array, scale: jax.Array, *more: jax.Array) -> _Arrays:
    tokens = math.prod(qkv.shape[:-2])
    qkv, cos, sin, *rest = (array.reshape(tokens, -1) for array in (qkv, cos, sin, *more))
    return qkv, cos, sin, scale.reshape(1, -1), *rest


def forward(*operands: jax.Array, key_heads: int, epsilon: float, dtype: jnp.dtype, **unused: Any) -> _Arrays:
    from shunter.layers.ops.rotary import normed_kernel

    *leading, heads, dim = operands[0].shape
    counts = heads - 2 * key_heads, key_heads, key_heads
    shapes = [jax.ShapeDtypeStruct((math.prod(leading), count * dim), dtype) for count in counts]
    results = cute_call.call(normed_kernel.forward, shapes, *_matrices(*operands), epsilon=epsilon)
    return tuple(result.reshape(*leading, -1, dim) for result in results)


def _forward_and_save(*operands: jax.Array, **static: Any) -> tuple[_Arrays, _Arrays]:
    return forward(*operands, **static), operands


def _backward(saved: _Arrays, cotangents: _Arrays, **static: Any) -> _Arrays:
    from shunter.layers.ops.rotary import normed_kernel

    qkv, cos, sin, scale = saved
    # Angles are seldom learned. When they are not, the compiler drops their gradients.
    _, pull_back = jax.vjp(lambda cos, sin: reference.normed_qkv(qkv, cos, sin, scale, **static), cos, sin)
    matrices = _matrices(*saved, *cotangents)
    tokens, features = matrices[0].shape
    # A thread has 16 features. As many rows as the GPU runs at once.
    rows = 64 * max(1, min(_RESIDENT_THREADS * 16 // features, tokens) // 64)
    shapes = [
        jax.ShapeDtypeStruct((tokens, features), qkv.dtype),
        jax.ShapeDtypeStruct((rows, scale.size), jnp.float32),
    ]
    d_qkv, partials = cute_call.call(normed_kernel.backward, shapes, *matrices, epsilon=static["epsilon"])
    d_scale = partials.sum(0).reshape(scale.shape).astype(scale.dtype)
    return d_qkv.reshape(qkv.shape), *pull_back(tuple(cotangents)), d_scale


vjp = (_forward_and_save, _backward)
