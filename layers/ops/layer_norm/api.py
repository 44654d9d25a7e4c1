"""The public LayerNorm, and its backends."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from shunter.layers.ops.layer_norm import reference
from shunter.layers.ops.norm_reference import check_weights
from shunter.runtime.kernel import kernel

_op = kernel(reference.layer_norm, rule="... features, features, features -> ... features")
_op.register("cutlass", "shunter.layers.ops.layer_norm.cutlass", platform="cuda", capability="9.0")


def layer_norm(
    x: jax.Array,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    epsilon: float = 1e-6,
    dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Computes `(x - mean) / sqrt(variance + epsilon) * scale + bias` over the last axis.

    It works in float32 or wider. The variance is taken about the mean, so a large mean costs no accuracy.

    Args:
        x: `[..., features]`. Under a mesh, any axis but the last may be sharded.
        scale: `[features]`, or `None` for no scaling.
        bias: `[features]`, or `None` for no shift.
        epsilon: Added to the variance.
        dtype: The result's dtype. Defaults to that of `x`.
        implementation: `"cutlass"` or `"xla"`. By default the runtime chooses.

    Example:
        >>> import jax.numpy as jnp
        >>> layer_norm(jnp.array([1.0, 5.0])).round().tolist()
        [-1.0, 1.0]
    """
    check_weights("layer_norm", x, scale=scale, bias=bias)
    dtype = jnp.result_type(x, float) if dtype is None else jnp.dtype(dtype)
    return _op(x, scale, bias, epsilon=float(epsilon), dtype=dtype, implementation=implementation)
