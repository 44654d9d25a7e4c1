# Grouped matmuls for Hopper: two walks and an epilogue for the matmul in matmul/kernel.py.
#
# Table:          A row of (group, start, end, steps) on the device says what each tile works on.
# By rows:        The result and the gradient of x. A tile's rows lie in one group, whose kernel it reads. It
#                 also loads rows past the group's end, and the epilogue drops their results.
# By contraction: The kernels' gradient. Each group is a split of the contraction that is kept apart. Its last
#                 step would read the next group's rows, so TMA is made to fill those with zeros.
# Limits:         16-bit operands, and feature sizes that are multiples of 8.

import dataclasses
from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from shunter.layers.ops.cute import words
from shunter.layers.ops.matmul import kernel as matmul_kernel
from shunter.layers.ops.matmul.kernel import EPILOGUE_WARPS, HALF_ROW_BYTES, ROWS, Epilogue, Half, Walk
from shunter.layers.ops.matmul.schedule import PAIR
from shunter.layers.ops.matmul.store_kernel import Store

_GROUP, _START, _END, _STEPS = range(4)
_FAR = 2**30


class _Tabled(Walk):
    """A tile's split is its row of the table."""

    def span(self, table: Any, split: Int32) -> tuple[Any, Any]:
        return Int32(0), cute.arch.make_warp_uniform(table[split, _STEPS])


class _ByRows(_Tabled):
    def place(self, tile: Int32) -> tuple[Int32, Int32, Int32]:
        row, column, _ = super().place(tile)
        return row % PAIR, column, row // PAIR

    def operands(self, table: Any, split: Int32, matrices: Sequence[cute.Tensor]) -> Sequence[cute.Tensor]:
        x, kernels = matrices
        group = cutlass.max(table[split, _GROUP], 0)
        return cute.domain_offset((table[split, _START], 0), x), kernels[None, None, group]


class _ByContraction(_Tabled):
    def place(self, tile: Int32) -> tuple[Int32, Int32, Int32]:
        """One group after another, so that its rows stay in L2."""
        each = self.row_tiles * self.column_tiles
        row, column, _ = super().place(tile % each * self.copies)
        return row, column, tile // each

    def operands(self, table: Any, split: Int32, matrices: Sequence[cute.Tensor]) -> Sequence[cute.Tensor]:
        start, end = table[split, _START], table[split, _END]
        return [cute.domain_offset((0, _FAR - (end - start)), x[None, None, end, _FAR]) for x in matrices]


def _ending_anywhere(matrix: cute.Tensor) -> cute.Tensor:
    """A view in which `[:, :, end, _FAR]` is the transpose of the `_FAR` rows before row `end`.

    TMA checks each index against its own dimension, so it gives zeros from row `end` on. The last index steps
    `_FAR` rows back. A stride cannot be negative and the base must be real memory, so the step wraps round.
    """
    rows, features = matrix.shape
    shape = (
        features,
        Int32(_FAR),
        Int32(rows + 1),
        Int32(_FAR + 1),
    )  # The DSL's static numbers are too narrow.
    back = cute.assume(Int64(2**64 // _FAR - features), divby=8)
    return cute.make_tensor(matrix.iterator, cute.make_layout(shape, stride=(1, features, features, back)))


@dataclasses.dataclass(frozen=True)
class _StoreGroup(Epilogue):
    """Writes the rows that are the tile's, and zeros for those that are in no group."""

    @cute.jit
    def finish(self, tensors: Any, half: Half) -> None:
        table, result = tensors
        first, end = table[half.part, _START] + half.row, table[half.part, _END]
        kept = Int32(cutlass.select_(table[half.part, _GROUP] >= 0, Int32(-1), Int32(0)))
        column = half.column + half.thread % 16 * 8
        for line in cutlass.range(
            half.thread // 16, cutlass.min(end - first, ROWS), 2 * EPILOGUE_WARPS, unroll=4
        ):
            packed = words.load_shared(half.address + line * HALF_ROW_BYTES + half.thread % 16 * 16)
            target = words.address(result, first + line, column)
            words.store(target, [word & kept for word in packed], column < result.shape[1])


def by_rows(
    stream: Any,
    x: cute.Tensor,
    kernels: cute.Tensor,
    table: cute.Tensor,
    result: cute.Tensor,
    transposed: Constexpr,
    schedule: Constexpr,
) -> None:
    """`x @ kernels[group]`, or with `transposed`, `x @ kernels[group].T`."""

    def walk(dense: Walk) -> Walk:
        tiles = table.shape[0]
        return _ByRows(**vars(dense) | {"row_tiles": tiles, "band": min(schedule.band, tiles)})

    right = cute.make_tensor(
        kernels.iterator, cute.select(kernels.layout, [1, 2, 0] if transposed else [2, 1, 0])
    )
    matmul_kernel.launch(
        stream, [(x, right)], _StoreGroup(), (table, result), x.element_type, schedule, grouped=(walk, table)
    )


def by_contraction(
    stream: Any,
    x: cute.Tensor,
    cotangent: cute.Tensor,
    table: cute.Tensor,
    result: cute.Tensor,
    schedule: Constexpr,
) -> None:
    """Each group's `x.T @ cotangent`, one below the other."""
    epilogue = Store(schedule, False, x.shape[1], schedule.splits, x.element_type)
    term, grouped = (
        (_ending_anywhere(x), _ending_anywhere(cotangent)),
        (lambda dense: _ByContraction(**vars(dense) | {"steps": 0}), table),
    )
    matmul_kernel.launch(stream, [term], epilogue, ((), result), x.element_type, schedule, grouped=grouped)
