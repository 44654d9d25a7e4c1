"""The public LayerNorm, and its backends."""

from typing import overload

import jax
from jax.typing import DTypeLike

from shunter.layers.ops.norm import op as norm_op

_op = norm_op.make("layer_norm")


@overload
def layer_norm(
    x: jax.Array,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    epsilon: float = 1e-6,
    residual: None = None,
    dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array: ...


@overload
def layer_norm(
    x: jax.Array,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    epsilon: float = 1e-6,
    residual: jax.Array,
    dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]: ...


def layer_norm(
    x: jax.Array,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    epsilon: float = 1e-6,
    residual: jax.Array | None = None,
    dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Computes `(x - mean) / sqrt(variance + epsilon) * scale + bias` over the last axis.

    It works in float32 or wider. The variance is taken about the mean, so a large mean costs no accuracy.

    Args:
        x: `[..., features]`. Under a mesh, any axis but the last may be sharded.
        scale: `[features]`, or `None` for no scaling.
        bias: `[features]`, or `None` for no shift.
        epsilon: Added to the variance.
        residual: Shaped like `x`, and added to it first in the same pass over memory.
        dtype: The norm's dtype. Defaults to that of `x`, or of `x + residual`.
        implementation: `"cutlass"` or `"xla"`. By default the runtime chooses.

    Returns:
        The norm, shaped like `x`. With `residual`, the pair `(norm(x + residual), x + residual)`.

    Example:
        >>> import jax.numpy as jnp
        >>> layer_norm(jnp.array([1.0, 5.0])).round().tolist()
        [-1.0, 1.0]
    """
    return norm_op.call(
        _op, x, scale, bias, residual, epsilon, dtype, centered=True, implementation=implementation
    )
