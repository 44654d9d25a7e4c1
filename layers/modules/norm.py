"""Serves Flax's RMS and layer norms with `ops.rms_norm` and `ops.layer_norm`."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from shunter import ops
from shunter.layers.modules import fallback_reasons
from shunter.runtime.intercept import interceptors


def sorted_axes(axes: int | Iterable[int], rank: int) -> list[int]:
    return sorted(
        {axis + rank if axis < 0 else axis for axis in (axes if isinstance(axes, Iterable) else [axes])}
    )


def fallback_reason(module: Any) -> str | None:
    """Why no call of this module can use a kernel, if its settings alone say so."""
    if module.axis_name is not None:
        return f"its statistics are averaged over the axis {module.axis_name!r}"
    return None if isinstance(module.epsilon, int | float) else "its epsilon is not a constant"


def call_fallback_reason(module: Any, x: jax.Array, mask: jax.Array | None, dtype: Any) -> str | None:
    if mask is not None:
        return "no kernel takes a mask over the statistics"
    reduced = sorted_axes(module.reduction_axes, x.ndim)
    named = reduced + sorted_axes(module.feature_axes, x.ndim)
    if not x.size or not reduced or not all(0 <= axis < x.ndim for axis in named):
        return f"no kernel reduces the axes {module.reduction_axes} of an input of shape {x.shape}"
    return (
        interceptors.reason()
        or fallback_reason(module)
        or fallback_reasons.of_dtype(dtype)
        or fallback_reasons.of_merging(x, reduced[1:])
    )


def normalize(
    op: str, module: Any, x: jax.Array, scale: jax.Array | None, bias: jax.Array | None, dtype: Any
) -> jax.Array:
    """Applies the op named `op` over the module's reduction axes, which it sees as one last axis."""
    reduced = sorted_axes(module.reduction_axes, x.ndim)
    features = sorted_axes(module.feature_axes, x.ndim)
    kept = x.ndim - len(reduced)

    def run(scale: jax.Array | None, bias: jax.Array | None, dtype: Any) -> jax.Array:
        moved = jnp.moveaxis(x, reduced, range(kept, x.ndim))
        rows = moved.reshape(*moved.shape[:kept], -1)
        if not jnp.issubdtype(rows.dtype, jnp.floating):
            rows = rows.astype(jnp.float32)
        scale, bias = (None if vector is None else vector.reshape(-1) for vector in (scale, bias))
        if op == "rms_norm":
            rows = ops.rms_norm(rows, scale, epsilon=module.epsilon, dtype=dtype)
        else:
            rows = ops.layer_norm(rows, scale, bias, epsilon=module.epsilon, dtype=dtype)
        return jnp.moveaxis(rows.reshape(moved.shape), range(kept, x.ndim), reduced)

    if features == reduced:
        return run(scale, bias, dtype)
    # The parameters lie along other axes than the statistics, so they are applied after the kernel.
    y = run(None, None, jnp.float32)
    shape = [size if axis in features else 1 for axis, size in enumerate(x.shape)]
    if scale is not None:
        y *= scale.reshape(shape)
    if bias is not None:
        y += bias.reshape(shape)
    return y.astype(dtype)
