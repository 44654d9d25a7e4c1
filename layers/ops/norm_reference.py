"""What the two norms share in plain JAX: their arithmetic, and the checks of their arguments."""

import jax
import jax.numpy as jnp


def normalise(
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    *,
    epsilon: float,
    dtype: jnp.dtype,
    centered: bool,
) -> jax.Array:
    """Works in float32 or wider, and rounds once."""
    x = x.astype(jnp.promote_types(jnp.promote_types(x.dtype, dtype), jnp.float32))
    if centered:
        x = x - x.mean(-1, keepdims=True)
    x = x * jax.lax.rsqrt((x * x.conj()).real.mean(-1, keepdims=True) + epsilon)
    leading = tuple(range(x.ndim - 1))
    if scale is not None:
        x = x * jnp.expand_dims(scale, leading)
    if bias is not None:
        x = x + jnp.expand_dims(bias, leading)
    return x.astype(dtype)


def check_weights(op: str, x: jax.Array, **weights: jax.Array | None) -> None:
    if jnp.ndim(x) == 0:
        raise ValueError(f"{op} normalises the last axis of x, and a scalar has none.")
    for name, weight in weights.items():
        if weight is not None and jnp.shape(weight) != jnp.shape(x)[-1:]:
            raise ValueError(
                f"{op} normalises the last axis of x {jnp.shape(x)}, so {name} must have shape "
                f"{jnp.shape(x)[-1:]}, not {jnp.shape(weight)}. To normalise over several axes, merge them."
            )
