"""Masks as the kernels see them: which tiles are empty, whole or partial, and what a partial one hides.

A kernel's score tile has rows and columns. In the forward pass the rows are queries; the backward pass
works on transposed tiles, whose rows are keys.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from shunter.layers.ops.attention.masking import Band, Masks, dropout_keeps
from shunter.layers.ops.attention.mosaic_gpu import hopper
from shunter.layers.ops.attention.mosaic_gpu.hopper import PER_COLUMN, PER_ROW, along_columns, along_rows

WORD = 32


@dataclasses.dataclass(frozen=True)
class Grid:
    """The score matrix, cut into tiles."""

    rows: int
    columns: int
    tile_rows: int
    tile_columns: int
    band: Band
    rows_are_keys: bool

    @property
    def shape(self) -> tuple[int, int]:
        return pl.cdiv(self.rows, self.tile_rows), pl.cdiv(self.columns, self.tile_columns)

    @property
    def padded(self) -> tuple[int, int]:
        return self.shape[0] * self.tile_rows, self.shape[1] * self.tile_columns

    @property
    def ends(self) -> tuple[int | None, int | None]:
        """Where rows and columns must be cut off. Padded queries are harmless; padded keys are not."""
        if self.rows_are_keys:
            return self.rows if self.rows % self.tile_rows else None, None
        return None, self.columns if self.columns % self.tile_columns else None


class TileMasks(NamedTuple):
    """`Masks`, oriented like the grid and padded to whole tiles."""

    bits: Any  # [batch, heads, columns / 32, rows]: the dense mask, a bit for each score
    row_lengths: Any
    column_lengths: Any
    row_segments: Any
    column_segments: Any
    row_noise: Any
    column_noise: Any

    @property
    def depend_on_data(self) -> bool:
        return any(
            x is not None for x in (self.bits, self.row_lengths, self.column_lengths, self.row_segments)
        )


def orient(masks: Masks, grid: Grid) -> TileMasks:
    def pair(of_queries: jax.Array | None, of_keys: jax.Array | None) -> tuple[Any, Any]:
        return (of_keys, of_queries) if grid.rows_are_keys else (of_queries, of_keys)

    def padded(vectors: tuple[Any, Any]) -> list[jax.Array | None]:
        return [None if x is None else _extend(x, -1, n) for x, n in zip(vectors, grid.padded, strict=True)]

    return TileMasks(
        None if masks.dense is None else _pack(masks.dense, grid),
        *pair(masks.query_lengths, masks.key_lengths),
        *padded(pair(masks.query_segments, masks.key_segments)),
        *padded(pair(masks.query_noise, masks.key_noise)),
    )


def _extend(x: jax.Array, axis: int, size: int) -> jax.Array:
    """Repeats the last entry, so that padding never turns a whole or empty tile into a partial one."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, widths, mode="edge") if widths[axis][1] else x


def _pack(dense: jax.Array, grid: Grid) -> jax.Array:
    rows, columns = grid.padded
    by_column = _extend(dense if grid.rows_are_keys else dense.mT, -2, columns)
    groups = by_column.reshape(*dense.shape[:2], columns // WORD, WORD, -1).astype(jnp.int32)
    return _extend(jnp.sum(groups << jnp.arange(WORD, dtype=jnp.int32)[:, None], -2, jnp.int32), -1, rows)


def classify_band(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Whether the band leaves anything, and everything, of each tile: two `[row tiles, column tiles]`."""
    top = np.arange(grid.shape[0])[:, None] * grid.tile_rows
    left = np.arange(grid.shape[1])[None, :] * grid.tile_columns
    bottom = np.minimum(top + grid.tile_rows, grid.rows) - 1
    right = np.minimum(left + grid.tile_columns, grid.columns) - 1
    everywhere = np.ones(grid.shape, bool)
    above, below = Band(None, grid.band.right), Band(grid.band.left, None)
    live = everywhere & above.holds(bottom, left) & below.holds(top, right)
    whole = everywhere & above.holds(top, right) & below.holds(bottom, left)
    row_end, column_end = grid.ends
    if row_end is not None:
        whole[-1, :] = False
    if column_end is not None:
        whole[:, -1] = False
    return live, whole & live


def classify(masks: TileMasks, grid: Grid) -> tuple[jax.Array, jax.Array]:
    """Whether all masks leave anything of each tile, and whether those that are data leave everything.

    Both broadcast to `[batch, heads, *grid.shape]`.
    """
    live = jnp.asarray(classify_band(grid)[0])[None, None]
    whole = jnp.ones_like(live)
    top = jnp.arange(grid.shape[0])[:, None] * grid.tile_rows
    left = jnp.arange(grid.shape[1])[None, :] * grid.tile_columns
    for lengths, start, size in (
        (masks.row_lengths, top, grid.tile_rows),
        (masks.column_lengths, left, grid.tile_columns),
    ):
        if lengths is not None:
            live &= start < lengths[:, None, None, None]
            whole &= start + size <= lengths[:, None, None, None]
    if masks.row_segments is not None:
        rows = masks.row_segments.reshape(-1, 1, grid.shape[0], 1, grid.tile_rows)
        columns = masks.column_segments.reshape(-1, 1, 1, grid.shape[1], grid.tile_columns)
        live &= (rows.min(-1) <= columns.max(-1)) & (columns.min(-1) <= rows.max(-1))
        whole &= (rows.min(-1) == columns.max(-1)) & (columns.min(-1) == rows.max(-1))
    if masks.bits is not None:
        tiles = masks.bits.reshape(*masks.bits.shape[:2], grid.shape[1], -1, grid.shape[0], grid.tile_rows)
        live &= jnp.any(tiles != 0, (3, 5)).mT
        whole &= jnp.all(tiles == -1, (3, 5)).mT
    return live, whole


class Partial(NamedTuple):
    """What hides part of a tile. The band takes only arithmetic; data has to be loaded."""

    by_band: jax.Array
    by_data: jax.Array | None


class Corner(NamedTuple):
    """Where a warpgroup's tile of scores lies."""

    batch: jax.Array
    head: jax.Array
    row: jax.Array
    column: jax.Array


def broadcast_at(ref: hopper.Ref, *indices: Any) -> tuple[Any, ...]:
    """Leading indices for an array whose dimensions of size 1 broadcast."""
    return tuple(0 if size == 1 else index for size, index in zip(ref.shape, indices, strict=False))


def hide(
    scores: jax.Array, partial: Partial, masks: TileMasks, grid: Grid, at: Corner, value: float
) -> jax.Array:
    """In a kernel: puts `value` wherever the masks hide a score of a partial tile."""

    def apply(needed: Any, visible: Callable[[], list[jax.Array]], x: jax.Array) -> jax.Array:
        return lax.cond(
            needed,
            lambda: lax.select(functools.reduce(operator.and_, visible()), x, hopper.filled(x.shape, value)),
            lambda: x,
        )

    if grid.band != Band() or grid.ends != (None, None):
        scores = apply(partial.by_band, lambda: _within(scores.shape, at, grid.band, *grid.ends), scores)
    if masks.depend_on_data:
        scores = apply(partial.by_data, lambda: _left_by_data(scores.shape, masks, at), scores)
    return scores


def _within(shape: tuple[int, ...], at: Corner, band: Band, row_end: Any, column_end: Any) -> list[jax.Array]:
    # Positions are worked out for the first 8 columns and compared with constants for the rest. A whole
    # tile of them would be hoisted out of the loop, and take 32 registers.
    strip, starts = (shape[0], 8), range(0, shape[1], 8)
    rows = plgpu.broadcasted_iota(jnp.int32, strip, 0, layout=hopper.MATRIX) + at.row
    columns = plgpu.broadcasted_iota(jnp.int32, strip, 1, layout=hopper.MATRIX) + at.column
    ahead, parts = rows - columns, []
    if row_end is not None:
        parts.append([rows < row_end] * len(starts))
    if column_end is not None:
        room = column_end - columns
        parts.append([room > start for start in starts])
    if band.left is not None:
        parts.append([ahead <= start + band.left for start in starts])
    if band.right is not None:
        parts.append([ahead >= start - band.right for start in starts])
    return [lax.concatenate(strips, 1) for strips in parts]


def _left_by_data(shape: tuple[int, ...], masks: TileMasks, at: Corner) -> list[jax.Array]:
    ends = [
        x if x is None else x[broadcast_at(x, at.batch)] for x in (masks.row_lengths, masks.column_lengths)
    ]
    parts = _within(shape, at, Band(), *ends)
    if masks.row_segments is not None:
        parts.append(operator.eq(*_spread(masks.row_segments, masks.column_segments, shape, at, at.batch)))
    if masks.bits is not None:
        parts.append(_unpack(masks.bits, shape, at) != 0)
    return parts


def _spread(
    of_rows: hopper.Ref, of_columns: hopper.Ref, shape: tuple[int, ...], at: Corner, *leading: jax.Array
) -> tuple[jax.Array, jax.Array]:
    rows = of_rows.at[*broadcast_at(of_rows, *leading), pl.ds(at.row, shape[0])]
    columns = of_columns.at[*broadcast_at(of_columns, *leading), pl.ds(at.column, shape[1])]
    return (
        along_rows(hopper.load_vector(rows, PER_ROW), shape),
        along_columns(hopper.load_vector(columns, PER_COLUMN), shape),
    )


def _unpack(bits: hopper.Ref, shape: tuple[int, ...], at: Corner) -> jax.Array:
    strip = (shape[0], WORD)
    column_bit = 1 << plgpu.broadcasted_iota(jnp.int32, strip, 1, layout=hopper.MATRIX)
    first_word = lax.div(at.column, jnp.int32(WORD))
    words = (
        bits.at[*broadcast_at(bits, at.batch, at.head), first_word + i, pl.ds(at.row, shape[0])]
        for i in range(shape[1] // WORD)
    )
    return lax.concatenate([along_rows(hopper.load_vector(w, PER_ROW), strip) & column_bit for w in words], 1)


def kept(shape: tuple[int, ...], masks: TileMasks, at: Corner, rate: float) -> jax.Array:
    """In a kernel: which weights of the tile dropout keeps."""
    return dropout_keeps(*_spread(masks.row_noise, masks.column_noise, shape, at, at.batch, at.head), rate)
