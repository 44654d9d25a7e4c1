# Scales a matrix and rounds it to FP8, in the CuTe DSL, writing it and its transpose in one pass.
#
# Scale:    Finding the largest magnitude first would read the matrix twice. So every warp guesses a scale
#           from the same 1024 numbers, and records the largest magnitude that it then meets. A second launch
#           returns at once unless those overflowed, in which case it casts again under the tightest scale.
# Tiling:   A thread takes 16 rows of 8 columns and transposes them in its registers. A warp takes 64 x 64,
#           so both results are written 64 bytes at a stretch. A block is 2 x 2 warps, and persistent.
# Limits:   Both sizes are multiples of 16.

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from shunter.layers.ops.cute import words

TILE, WARPS = 128, 4
ROWS, _COLUMNS = 16, 8
_SAMPLED_ROWS = 128
_MENDING_BLOCKS, _NOTES_AT_ONCE = 264, 4224  # Each of its warps reads all the notes.
_DTYPES = {"bfloat16": cutlass.BFloat16, "float16": cutlass.Float16, "float32": Float32}
_LARGEST = {cutlass.Float8E4M3FN: 448.0, cutlass.Float8E5M2: 57344.0}
# The guess leaves room for this many times the sample's sum, which is 1024 times its mean.
_HEADROOM = {cutlass.Float8E4M3FN: 1.0, cutlass.Float8E5M2: 16.0}


def scale_for(peak: Float32, dtype: Any) -> Float32:
    """As `reference.scale_for`, except that a peak that is not finite gives infinity."""
    text = "{ .reg .b32 a; min.u32 a, $1, 0x7f800000; add.u32 a, a, 0x007fffff; and.b32 $0, a, 0x7f800000; }"
    ratio = cute.arch.fmax(peak / _LARGEST[dtype], 2.0**-120)
    return words.ptx(text, [Int32], ratio.bitcast(Int32))[0].bitcast(Float32)


def store_rows(
    matrix: cute.Tensor, row: Any, column: Any, rows: Any, when: Any = True, hint: str = ""
) -> None:
    target = words.address(matrix, row, column)
    for i, packed in enumerate(rows):
        words.store(target + i * words.row_bytes(matrix), packed, when, hint)


def store_both_ways(plain: cute.Tensor, transposed: cute.Tensor, row: Any, column: Any, rows: Any) -> None:
    store_rows(plain, row, column, rows)
    store_rows(transposed, column, row, words.transpose_bytes(rows))


def place(x: cute.Tensor, tile: Int32) -> tuple[Int32, Int32]:
    """Where this thread's share of a tile starts."""
    thread, across = cute.arch.thread_idx()[0], -(-x.shape[1] // TILE)
    row = tile // across * TILE + thread // 64 * 64 + thread % 32 // 8 * ROWS
    return row, tile % across * TILE + thread // 32 % 2 * 64 + thread % 8 * _COLUMNS


def _load_rows(x: cute.Tensor, starts: list[Any], through: str) -> list[list[Float32]]:
    vectors = range(0, x.element_type.width, 16)
    loaded = [[word for offset in vectors for word in words.load(start + offset, 4)] for start in starts]
    rows, dtype = [words.unpack(row, x.element_type) for row in loaded], _DTYPES[through]
    return rows if dtype is x.element_type else [words.unpack(words.pack(row, dtype), dtype) for row in rows]


def _guess(x: cute.Tensor, dtype: Any, through: str) -> Float32:
    picks = [cute.arch.lane_idx() + first for first in range(0, _SAMPLED_ROWS, 32)]
    # An odd stride keeps the sample off the first token of every sequence, which is often an outlier.
    stride = (x.shape[0] // _SAMPLED_ROWS - 1) | 1 if x.shape[0] > _SAMPLED_ROWS else 1
    starts = [words.address(x, i * stride % x.shape[0], i * (37 * _COLUMNS) % x.shape[1]) for i in picks]
    total = sum(cute.arch.fmax(value, -value) for row in _load_rows(x, starts, through) for value in row)
    return scale_for(cute.arch.warp_reduction_sum(total) * _HEADROOM[dtype], dtype)


def _cast_block(
    x: Any, factor: Float32, plain: Any, transposed: Any, row: Any, column: Any, through: str
) -> Float32:
    source = words.address(x, row, column)
    rows = _load_rows(x, [source + i * words.row_bytes(x) for i in range(ROWS)], through)
    peak, packed = Float32(0), []
    for values in rows:
        peak = words.largest(peak, values)
        packed.append(words.pack([value * factor for value in values], plain.element_type))
    store_both_ways(plain, transposed, row, column, packed)
    return peak


@cute.jit
def _cast_tiles(x: Any, scale: Float32, plain: Any, transposed: Any, through: Constexpr) -> Float32:
    """Casts this block's share, and returns the largest magnitude that this thread met."""
    tiles, factor, peak = -(-x.shape[0] // TILE) * -(-x.shape[1] // TILE), 1.0 / scale, Float32(0)
    for tile in cutlass.range(cute.arch.block_idx()[0], tiles, cute.arch.grid_dim()[0], unroll=1):
        # From the end, which the kernel before wrote last and left in L2.
        row, column = place(x, tiles - 1 - tile)
        if (row < x.shape[0]) & (column < x.shape[1]):
            peak = cute.arch.fmax(peak, _cast_block(x, factor, plain, transposed, row, column, through))
    return peak


@cute.kernel
def _cast(
    x: cute.Tensor, scale: cute.Tensor, plain: cute.Tensor, transposed: cute.Tensor, through: Constexpr
) -> None:
    _cast_tiles(x, scale[0], plain, transposed, through)


@cute.kernel
def _attempt(
    x: cute.Tensor, plain: cute.Tensor, transposed: cute.Tensor, notes: cute.Tensor, through: Constexpr
) -> None:
    guess = _guess(x, plain.element_type, through)
    peak = cute.arch.warp_reduction_max(_cast_tiles(x, guess, plain, transposed, through))
    warp = cute.arch.block_idx()[0] * WARPS + cute.arch.warp_idx()
    if cute.arch.lane_idx() == 0:
        notes[warp] = peak
        if warp == 0:
            notes[notes.shape[0] - 1] = guess


@cute.kernel
def _mend(
    x: cute.Tensor,
    plain: cute.Tensor,
    transposed: cute.Tensor,
    notes: cute.Tensor,
    scale: cute.Tensor,
    through: Constexpr,
) -> None:
    count, peak = notes.shape[0] - 1, Float32(0)
    for first in cutlass.range(0, count, _NOTES_AT_ONCE, unroll=1):
        for at in cutlass.range(0, min(count, _NOTES_AT_ONCE), 32, unroll_full=True):
            peak = cute.arch.fmax(peak, notes[cutlass.min(first + at + cute.arch.lane_idx(), count - 1)])
    chosen, tight = notes[count], scale_for(cute.arch.warp_reduction_max(peak), plain.element_type)
    # The sample's sum can overflow although every number is finite.
    if (tight > chosen) | (chosen > 2.0**127):
        chosen = tight
        _cast_tiles(x, chosen, plain, transposed, through)
    if (cute.arch.block_idx()[0] == 0) & (cute.arch.thread_idx()[0] == 0):
        scale[0] = chosen + chosen * 0.0  # Infinity becomes NaN.


@cute.jit
def cast(
    stream: Any,
    x: cute.Tensor,
    scale: cute.Tensor,
    plain: cute.Tensor,
    transposed: cute.Tensor,
    blocks: Constexpr,
    through: Constexpr,
) -> None:
    """Writes `x / scale`, having first rounded `x` to the dtype named `through`."""
    _cast(x, scale, plain, transposed, through).launch(
        grid=(blocks, 1, 1), block=(32 * WARPS, 1, 1), stream=stream
    )


@cute.jit
def scale_and_cast(
    stream: Any,
    x: cute.Tensor,
    plain: cute.Tensor,
    transposed: cute.Tensor,
    scale: cute.Tensor,
    notes: cute.Tensor,
    blocks: Constexpr,
    through: Constexpr,
) -> None:
    """Writes a scale and `x / scale`. `notes` is scratch: a number for each warp, and one more."""
    block = (32 * WARPS, 1, 1)
    _attempt(x, plain, transposed, notes, through).launch(grid=(blocks, 1, 1), block=block, stream=stream)
    _mend(x, plain, transposed, notes, scale, through).launch(
        grid=(min(-(-blocks // 4), _MENDING_BLOCKS), 1, 1), block=block, stream=stream
    )
