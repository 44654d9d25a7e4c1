"""Reasons for taking Flax's own path that several kinds of layer share."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp


def of_precision(precision: Any) -> str | None:
    if precision is None or precision in (jax.lax.Precision.DEFAULT, "default", "fastest"):
        return None
    return f"no kernel takes precision={precision!r}"


def of_dtype(dtype: Any) -> str | None:
    if dtype in (jnp.float32, jnp.bfloat16, jnp.float16):
        return None
    return f"no kernel computes in {jnp.dtype(dtype).name}"


def of_merging(x: jax.Array, minor_axes: Iterable[int]) -> str | None:
    """Axes can be merged into one, shard by shard, only if none but the first is split."""
    spec = jax.typeof(x).sharding.spec
    if any(axis < len(spec) and spec[axis] is not None for axis in minor_axes):
        return f"the kernel would merge axes that are split over the mesh, as {spec}"
    return None
