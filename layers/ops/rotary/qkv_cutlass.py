"""RoPE of a fused projection, on the CuTe kernel in kernel.py."""

from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.ops.rotary import cutlass, reference

supports = cutlass.supports
residuals = "... heads dim, ... pairs, ... pairs"

_Triple = tuple[jax.Array, ...]


def forward(qkv: jax.Array, cos: jax.Array, sin: jax.Array, *, key_heads: int, **static: Any) -> _Triple:
    heads = qkv.shape[-2] - 2 * key_heads, key_heads, key_heads
    return tuple(cutlass.turn([qkv], cos, sin, heads, turned_heads=sum(heads[:2]), **static))


def _forward_and_save(*operands: jax.Array, **static: Any) -> tuple[_Triple, _Triple]:
    return forward(*operands, **static), operands


def _backward(
    saved: _Triple, cotangents: _Triple, *, key_heads: int, interleaved: bool, dtype: jnp.dtype
) -> _Triple:
    qkv, cos, sin = saved
    static: dict[str, Any] = {"key_heads": key_heads, "interleaved": interleaved, "dtype": dtype}
    # Angles are seldom learned. When they are not, the compiler drops their gradients and does not keep qkv.
    d_angles = jax.vjp(lambda *angles: reference.rotary_qkv(qkv, *angles, **static), cos, sin)[1](cotangents)
    heads = qkv.shape[-2]
    (d_qkv,) = cutlass.turn(
        cotangents,
        cos,
        sin,
        [heads],
        turned_heads=heads - key_heads,
        interleaved=interleaved,
        dtype=qkv.dtype,
        sign=-1.0,
    )
    return d_qkv, *d_angles


vjp = (_forward_and_save, _backward)
