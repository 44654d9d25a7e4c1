"""RoPE in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp


def rotary(x: jax.Array, cos: jax.Array, sin: jax.Array, *, interleaved: bool, dtype: jnp.dtype) -> jax.Array:
    wide = x.astype(jnp.promote_types(jnp.promote_types(x.dtype, dtype), jnp.float32))
    first, second = (wide[..., ::2], wide[..., 1::2]) if interleaved else jnp.split(wide, 2, axis=-1)
    cos, sin = cos[..., None, :], sin[..., None, :]
    turned = [(first * cos - second * sin).astype(dtype), (second * cos + first * sin).astype(dtype)]
    return jnp.stack(turned, axis=-1).reshape(x.shape) if interleaved else jnp.concatenate(turned, axis=-1)


def rotary_qkv(
    qkv: jax.Array, cos: jax.Array, sin: jax.Array, *, key_heads: int, interleaved: bool, dtype: jnp.dtype
) -> tuple[jax.Array, ...]:
    heads = qkv.shape[-2]
    *turned, value = jnp.split(qkv, [heads - 2 * key_heads, heads - key_heads], -2)
    return *(rotary(x, cos, sin, interleaved=interleaved, dtype=dtype) for x in turned), value.astype(dtype)


def normed_qkv(
    qkv: jax.Array, cos: jax.Array, sin: jax.Array, scale: jax.Array, *, epsilon: float, **static: Any
) -> tuple[jax.Array, ...]:
    wide, values = jnp.split(qkv.astype(jnp.promote_types(qkv.dtype, jnp.float32)), [len(scale)], -2)
    normed = wide * jax.lax.rsqrt(jnp.mean(jnp.square(wide), axis=-1, keepdims=True) + epsilon) * scale
    return rotary_qkv(jnp.concatenate([normed, values], -2), cos, sin, **static)
