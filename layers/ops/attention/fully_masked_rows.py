"""Rows whose query sees no key. Stock's softmax weighs all keys alike there, giving the mean value."""

import jax
import jax.numpy as jnp


def value_mean(value: jax.Array) -> jax.Array:
    """`[batch, key heads, size]`, in float32."""
    return value.mean(1, jnp.float32)


def fill(out: jax.Array, fully_masked: jax.Array, value: jax.Array) -> jax.Array:
    """`out` with the mean in the rows of `fully_masked`, which broadcasts to `[batch, heads, queries]`."""
    mean = jnp.repeat(value_mean(value), out.shape[2] // value.shape[2], 1)
    return jnp.where(fully_masked.mT[..., None], mean[:, None].astype(out.dtype), out)


def value_gradient(cotangent: jax.Array, share: jax.Array, value: jax.Array) -> jax.Array:
    """What those rows add to the gradient of every value: `[batch, key heads, size]`, in float32.

    `share` is the mean's weight in each row: 0 if the row sees a key, and otherwise 1 less its sink's.
    """
    batch, keys, key_heads, size = value.shape
    share = share.mT[..., None].astype(jnp.float32)
    by_head = jnp.where(share > 0, cotangent * share, 0).sum(1)
    return by_head.reshape(batch, key_heads, -1, size).sum(2) / keys
