"""RMSNorm in plain JAX."""

import jax
import jax.numpy as jnp

from shunter.layers.ops.norm_reference import normalise


def rms_norm(
    x: jax.Array, scale: jax.Array | None, residual: jax.Array | None, *, epsilon: float, dtype: jnp.dtype
) -> tuple[jax.Array, jax.Array | None]:
    summed = x if residual is None else x + residual
    out = normalise(summed, scale, None, epsilon=epsilon, dtype=dtype, centered=False)
    return out, None if residual is None else summed
