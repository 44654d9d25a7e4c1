"""The table of the blocks of scores that are not empty. The kernels get it by scalar prefetch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from shunter.layers.ops.attention.masking import Band, Masks

EMPTY, PARTIAL, FULL = 0, 1, 2


class Tiling(NamedTuple):
    queries: int
    keys: int


class Table(NamedTuple):
    """For each outer block of each sequence, the inner blocks to visit. Flat, since SMEM pads a matrix."""

    entries: jax.Array  # 2 * inner block, plus 1 if it needs no mask. Past the count, the last one repeats.
    counts: jax.Array

    @classmethod
    def of(cls, kinds: jax.Array) -> "Table":
        """`kinds` is `[batch or 1, outer blocks, inner blocks]`."""
        counts = jnp.sum(kinds != EMPTY, -1, dtype=jnp.int32)
        wanted = jnp.minimum(jnp.arange(kinds.shape[-1]), counts[..., None] - 1)
        # The n-th block to visit has as many blocks before it as end with at most n visited.
        visited = jnp.cumsum(kinds != EMPTY, -1)
        blocks = jnp.sum(visited[..., None, :] <= wanted[..., None], -1, dtype=jnp.int32)
        return cls((2 * blocks + (jnp.take_along_axis(kinds, blocks, -1) == FULL)).ravel(), counts.ravel())


def block_kinds(masks: Masks, band: Band, tiling: Tiling, queries: int, keys: int) -> jax.Array:
    """Classes each block of padded scores, as `[batch or 1, query blocks, key blocks]`. In doubt, PARTIAL."""
    top, left = jnp.arange(0, queries, tiling.queries)[:, None], jnp.arange(0, keys, tiling.keys)
    bottom, right = top + tiling.queries - 1, left + tiling.keys - 1
    some = every = jnp.ones((1, len(top), len(left)), bool)
    to_the_left, to_the_right = Band(left=band.left), Band(right=band.right)
    last_key = (
        right if masks.key_lengths is None else jnp.minimum(right, masks.key_lengths[:, None, None] - 1)
    )
    some &= to_the_left.holds(top, last_key) & to_the_right.holds(bottom, left)
    every &= to_the_left.holds(bottom, left) & to_the_right.holds(top, right)
    for lengths, first, last in ((masks.query_lengths, top, bottom), (masks.key_lengths, left, right)):
        if lengths is not None:
            some &= first < lengths[:, None, None]
            every &= last < lengths[:, None, None]
    if masks.query_segments is not None and masks.key_segments is not None:
        rows = masks.query_segments.reshape(-1, len(top), 1, tiling.queries)
        columns = masks.key_segments.reshape(-1, 1, len(left), tiling.keys)
        some &= (rows.min(-1) <= columns.max(-1)) & (columns.min(-1) <= rows.max(-1))
        every &= (rows.max(-1) <= columns.min(-1)) & (columns.max(-1) <= rows.min(-1))
    if masks.dense is not None:
        batch, heads, height, width = masks.dense.shape
        tall, wide = min(height, tiling.queries), min(width, tiling.keys)
        blocks = masks.dense.reshape(batch, heads, height // tall, tall, width // wide, wide)
        some &= blocks.any((1, 3, 5))
        every &= blocks.all((1, 3, 5))
    return jnp.where(some, jnp.where(every, FULL, PARTIAL), EMPTY)
