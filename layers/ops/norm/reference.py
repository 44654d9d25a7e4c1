"""Both norms in plain JAX. `centered` tells them apart."""

import jax
import jax.numpy as jnp


def norm(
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
    summed = x if residual is None else x + residual
    x = summed.astype(jnp.promote_types(jnp.promote_types(summed.dtype, dtype), jnp.float32))
    if centered:
        x = x - x.mean(-1, keepdims=True)
    x = x * jax.lax.rsqrt((x * x.conj()).real.mean(-1, keepdims=True) + epsilon)
    leading = tuple(range(x.ndim - 1))
    if scale is not None:
        x = x * jnp.expand_dims(scale, leading)
    if bias is not None:
        x = x + jnp.expand_dims(bias, leading)
    return x.astype(dtype), None if residual is None else summed
