"""`grouped_matmul` in plain JAX, as one batched matmul over tiles of rows.

A tile is as tall as the mean group, so there are about two tiles for each group whatever their sizes. That
bounds the work by twice the rows, and the memory by twice the operands.
"""

import jax
import jax.numpy as jnp

from shunter.layers.ops.fp8 import reference as fp8
from shunter.layers.ops.grouped_matmul import groups


def grouped_matmul(
    x: jax.Array, kernels: jax.Array, rows: jax.Array, starts: jax.Array, ends: jax.Array
) -> jax.Array:
    group, members = _tiles(len(x), len(kernels), rows, starts, ends)
    # Widened for the gradient, which adds up the tiles of a group.
    wide = kernels.astype(jnp.promote_types(kernels.dtype, jnp.float32))
    its_kernels = wide[jnp.maximum(group, 0)].astype(kernels.dtype)
    products = x.at[members].get(mode="fill", fill_value=0) @ its_kernels
    return _added_up(products, members, len(x))


def by_contraction(left: jax.Array, right: jax.Array, *bounds: jax.Array) -> jax.Array:
    """Each group's `left.T @ right`."""
    group, members = _tiles(len(left), len(bounds[1]), *bounds)
    left, right = (x.at[members].get(mode="fill", fill_value=0) for x in (left, right))
    products = (left.mT @ right).astype(jnp.promote_types(left.dtype, jnp.float32))
    return _added_up(products, jnp.maximum(group, 0), len(bounds[1])).astype(left.dtype)


def _tiles(rows: int, count: int, *bounds: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each tile's group, and the rows that it holds."""
    height = -(-rows // count)
    tiles = groups.tiles(*groups.local_bounds(*bounds), rows, height)
    members = tiles.start[:, None] + jnp.arange(height)
    # A place that no row fills has an index past the end. It reads as 0, and its result is dropped.
    return tiles.group, jnp.where((members < tiles.end[:, None]) & (tiles.group[:, None] >= 0), members, rows)


def _added_up(terms: jax.Array, places: jax.Array, count: int) -> jax.Array:
    # Were these zeros a constant, XLA would fill those of every layer at once, and hold them all.
    zero, places = jax.lax.optimization_barrier((jnp.zeros((), terms.dtype), places))
    return jnp.full((count, *terms.shape[places.ndim :]), zero).at[places].add(terms, mode="drop")


def in_fp8(x: jax.Array, kernels: jax.Array, *bounds: jax.Array) -> jax.Array:
    """Rounds every operand of both passes as FP8 would, and multiplies in the dtype of `x`."""
    operands = groups.only_members(x, *bounds), kernels.astype(x.dtype)
    out = fp8.with_rounded_cotangent(grouped_matmul(*map(fp8.rounded, operands), *bounds))
    return groups.only_members(out, *bounds)


def ragged_dot(
    x: jax.Array, kernels: jax.Array, rows: jax.Array, starts: jax.Array, ends: jax.Array
) -> jax.Array:
    """JAX's own, whose first group begins at the first row."""
    starts, ends = groups.local_bounds(rows, starts, ends)
    return jnp.roll(jax.lax.ragged_dot(jnp.roll(x, -starts[0], 0), kernels, ends - starts), starts[0], 0)
