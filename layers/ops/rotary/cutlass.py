"""Rotary embedding on the CuTe kernel in kernel.py."""

from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.ops import cute_call
from shunter.layers.ops.rotary import reference

residuals = "... heads dim, ... pairs, ... pairs"

_Operands = tuple[jax.Array, jax.Array, jax.Array]


def supports(*shards: jax.ShapeDtypeStruct, dtype: jnp.dtype, interleaved: bool) -> str | None:
    return cute_call.unsupported(*shards, jax.ShapeDtypeStruct(shards[0].shape, dtype))


def forward(
    x: jax.Array, cos: jax.Array, sin: jax.Array, *, interleaved: bool, dtype: jnp.dtype, sign: float = 1.0
) -> jax.Array:
    from shunter.layers.ops.rotary import kernel

    rows = x.reshape(-1, x.shape[-2] * x.shape[-1])
    (out,) = cute_call.call(
        kernel.rotate,
        (jax.ShapeDtypeStruct(rows.shape, dtype),),
        *(rows, cos.reshape(len(rows), -1), sin.reshape(len(rows), -1)),
        interleaved=interleaved,
        sign=sign,
    )
    return out.reshape(x.shape)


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
