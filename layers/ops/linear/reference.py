"""`linear` in plain JAX, without its bias."""

import jax
import jax.numpy as jnp


def linear(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return jnp.dot(x, kernel.astype(x.dtype))
