"""LayerNorm in plain JAX."""

import jax
import jax.numpy as jnp

from shunter.layers.ops.norm_reference import normalise


def layer_norm(
    x: jax.Array, scale: jax.Array | None, bias: jax.Array | None, *, epsilon: float, dtype: jnp.dtype
) -> jax.Array:
    return normalise(x, scale, bias, epsilon=epsilon, dtype=dtype, centered=True)
