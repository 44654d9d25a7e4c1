"""The public RMSNorm, and its backends."""

from typing import overload

import jax
from jax.typing import DTypeLike

from shunter.layers.ops.norm import op as norm_op

_op = norm_op.make("rms_norm")
_op.register("mosaic_tpu", "shunter.layers.ops.rms_norm.mosaic_tpu", platform="tpu", priority=0)


@overload
def rms_norm(
    x: jax.Array,
    scale: jax.Array | None = None,
    *,
    epsilon: float = 1e-6,
    residual: None = None,
    dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array: ...


@overload
def rms_norm(
    x: jax.Array,
    scale: jax.Array | None = None,
    *,
    epsilon: float = 1e-6,
    residual: jax.Array,
    dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]: ...


def rms_norm(
    x: jax.Array,
    scale: jax.Array | None = None,
    *,
    epsilon: float = 1e-6,
    residual: jax.Array | None = None,
    dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Computes `x / sqrt(mean(x**2) + epsilon) * scale` over the last axis, in float32 or wider.

    Args:
        x: `[..., features]`. Under a mesh, any axis but the last may be sharded.
        scale: `[features]`, or `None` for no scaling.
        epsilon: Added to the mean square.
        residual: Shaped like `x`, and added to it first in the same pass over memory.
        dtype: The norm's dtype. Defaults to that of `x`, or of `x + residual`.
        implementation: `"cutlass"`, `"mosaic_tpu"` or `"xla"`. By default the runtime chooses.

    Returns:
        The norm, shaped like `x`. With `residual`, the pair `(norm(x + residual), x + residual)`.

    Example:
        >>> import jax.numpy as jnp
        >>> normed, summed = rms_norm(jnp.ones((2, 8)), residual=jnp.full((2, 8), 3.0))
        >>> round(float(normed[0, 0]), 3), float(summed[0, 0])
        (1.0, 4.0)
    """
    return norm_op.call(
        _op, x, scale, None, residual, epsilon, dtype, centered=False, implementation=implementation
    )
