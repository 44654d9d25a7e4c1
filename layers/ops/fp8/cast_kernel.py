# Scales a matrix and rounds it to FP8, in the CuTe DSL, writing it and its transpose in one pass.
#
# Tiling:   A thread takes 16 rows of 8 columns and transposes them in its registers. A warp takes 64 x 64,
#           so both results are written 64 bytes at a stretch. A block is 2 x 2 warps.
# Limits:   Both sizes are multiples of 16.

from typing import Any

from cutlass import Float32, cute

from shunter.layers.ops import cute_words as words

_TILE = (128, 128)
_ROWS, _COLUMNS = 16, 8


def _cast_block(x: Any, factor: Float32, plain: Any, transposed: Any, row: Any, column: Any) -> None:
    dtype = (transposed if plain is None else plain).element_type
    source, vectors = words.address(x, row, column), range(0, x.element_type.width, 16)
    loaded = [
        [word for offset in vectors for word in words.load(source + (i * words.row_bytes(x) + offset), 4)]
        for i in range(_ROWS)
    ]
    rows = [words.pack([value * factor for value in words.unpack(w, x.element_type)], dtype) for w in loaded]
    if plain is not None:
        store_rows(plain, row, column, rows)
    if transposed is not None:
        store_rows(transposed, column, row, words.transpose_bytes(rows))


def store_rows(
    matrix: cute.Tensor, row: Any, column: Any, rows: Any, when: Any = True, hint: str = ""
) -> None:
    target = words.address(matrix, row, column)
    for i, packed in enumerate(rows):
        words.store(target + i * words.row_bytes(matrix), packed, when, hint)


@cute.kernel
def _kernel(
    x: cute.Tensor, scale: cute.Tensor, plain: cute.Tensor | None, transposed: cute.Tensor | None
) -> None:
    thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    across = -(-x.shape[1] // _TILE[1])
    row = block // across * _TILE[0] + thread // 64 * 64 + thread % 32 // 8 * _ROWS
    column = block % across * _TILE[1] + thread // 32 % 2 * 64 + thread % 8 * _COLUMNS
    if (row < x.shape[0]) & (column < x.shape[1]):
        _cast_block(x, 1.0 / scale[0], plain, transposed, row, column)


@cute.jit
def cast(
    stream: Any, x: cute.Tensor, scale: cute.Tensor, plain: cute.Tensor | None, transposed: cute.Tensor | None
) -> None:
    """Writes `x / scale`."""
    blocks = -(-x.shape[0] // _TILE[0]) * -(-x.shape[1] // _TILE[1])
    _kernel(x, scale, plain, transposed).launch(grid=(blocks, 1, 1), block=(128, 1, 1), stream=stream)
