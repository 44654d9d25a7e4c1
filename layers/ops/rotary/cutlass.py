"""RoPE on the CuTe kernel in kernel.py."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.ops.cute import call as cute_call
from shunter.layers.ops.rotary import reference

residuals = "... heads dim, ... pairs, ... pairs"

_Operands = tuple[jax.Array, jax.Array, jax.Array]


def supports(*shards: jax.ShapeDtypeStruct, dtype: jnp.dtype, **unused: Any) -> str | None:
    return cute_call.unsupported(*shards, jax.ShapeDtypeStruct(shards[0].shape, dtype))


def turn(
    sources: Sequence[jax.Array],
    cos: jax.Array,
    sin: jax.Array,
    heads: Sequence[int],
    *,
    turned_heads: int,
    interleaved: bool,
    dtype: jnp.dtype,
    sign: float = 1.0,
) -> list[jax.Array]:
    """Deals the heads of `sources` out to arrays with `heads` each, and turns the first `turned_heads`."""
    from shunter.layers.ops.rotary import kernel

    *leading, pairs = cos.shape
    tokens, dim = math.prod(leading), 2 * pairs
    results = cute_call.call(
        kernel.rotate,
        [jax.ShapeDtypeStruct((tokens, count * dim), dtype) for count in heads],
        *(array.reshape(tokens, -1) for array in (cos, sin, *sources)),
        sources=len(sources),
        turned=turned_heads * dim,
        interleaved=interleaved,
        sign=sign,
    )
    return [result.reshape(*leading, -1, dim) for result in results]


def forward(x: jax.Array, cos: jax.Array, sin: jax.Array, **static: Any) -> jax.Array:
    return turn([x], cos, sin, [x.shape[-2]], turned_heads=x.shape[-2], **static)[0]


def _forward_and_save(
    x: jax.Array, cos: jax.Array, sin: jax.Array, **static: Any
) -> tuple[jax.Array, _Operands]:
    return forward(x, cos, sin, **static), (x, cos, sin)


def _backward(saved: _Operands, d_out: jax.Array, *, interleaved: bool, dtype: jnp.dtype) -> _Operands:
    x, cos, sin = saved
    # Angles are seldom learned. When they are not, the compiler drops their gradients and does not keep x.
    _, pull_back = jax.vjp(
        lambda *angles: reference.rotary(x, *angles, interleaved=interleaved, dtype=dtype), cos, sin
    )
    d_cos, d_sin = pull_back(d_out)
    return forward(d_out, cos, sin, interleaved=interleaved, dtype=x.dtype, sign=-1.0), d_cos, d_sin


vjp = (_forward_and_save, _backward)
