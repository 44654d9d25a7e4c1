# Grouped matmuls for Hopper: walks and epilogues for the matmul in matmul/kernel.py.
#
# Table:          A row of (group, start, end) on the device says what each tile works on.
# By rows:        The result and the gradient of x. A tile's rows lie in one group, whose kernel it reads. It
#                 also loads rows past the group's end, and the epilogue drops their results.
# By contraction: The kernels' gradient. Each group is a split of the contraction. Its last step would read
#                 the next group's rows. In 16 bits, TMA is made to fill those with zeros. FP8 needs
#                 transposed copies in any case, and there each group is padded to whole steps. It takes two
#                 launches: one for the short groups, and a slower one that sums the long ones in float32.
# Limits:         Rows of operands are multiples of 16 bytes, and results have 16 bits.

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, cute

from shunter.layers.ops.cute import words
from shunter.layers.ops.matmul import kernel as matmul_kernel
from shunter.layers.ops.matmul.kernel import EPILOGUE_WARPS, HALF_ROW_BYTES, ROWS, Epilogue, Half
from shunter.layers.ops.matmul.schedule import PAIR, Schedule
from shunter.layers.ops.matmul.store_kernel import Store
from shunter.layers.ops.matmul.walk import Walk

_GROUP, _START, _END, _LIVE_TILES = range(4)
_FAR = 2**30


class _ByRows(Walk):
    """A tile's split is its row of the table."""

    @property
    def parts(self) -> int:
        return 1

    def place(self, tile: Int32) -> tuple[Int32, Int32, Int32]:
        row, column, _ = super().place(tile)
        return row % PAIR, column, row // PAIR

    def span(self, table: Any, split: Int32) -> tuple[Any, Any]:
        steps = cutlass.select_(table[split, _GROUP] >= 0, Int32(self.steps), Int32(1))
        return Int32(0), cute.arch.make_warp_uniform(Int32(steps))

    def operands(self, table: Any, split: Int32, matrices: Sequence[cute.Tensor]) -> Sequence[cute.Tensor]:
        (x, *kernels), group, start = matrices, cutlass.max(table[split, _GROUP], 0), table[split, _START]
        # A block with no rows of its own multiplies the zeros past the last row, which takes less power.
        idle = start + cute.arch.block_idx()[0] % PAIR * ROWS >= table[split, _END]
        start = Int32(cutlass.select_(idle, Int32(x.shape[0] - self.gathers * PAIR * ROWS), start))
        return cute.domain_offset((start, 0), x), *(each[None, None, group] for each in kernels)


class _ByContraction(Walk):
    def place(self, tile: Int32) -> tuple[Int32, Int32, Int32]:
        """One group after another, so that its rows stay in L2."""
        each = self.row_tiles * self.column_tiles
        row, column, _ = super().place(tile % each * self.splits)
        return row, column, tile // each

    def span(self, table: Any, split: Int32) -> tuple[Any, Any]:
        """An empty group takes one step, over zeros."""
        steps = (table[split, _END] - table[split, _START] + 63) // 64
        return Int32(0), cute.arch.make_warp_uniform(cutlass.max(steps, 1))

    def operands(self, table: Any, split: Int32, matrices: Sequence[cute.Tensor]) -> Sequence[cute.Tensor]:
        start, end = table[split, _START], table[split, _END]
        return [cute.domain_offset((0, _FAR - (end - start)), x[None, None, end, _FAR]) for x in matrices]


class _ByPaddedContraction(_ByContraction):
    def live_tiles(self, table: Any) -> Any:
        return cute.arch.make_warp_uniform(table[0, _LIVE_TILES])

    def span(self, table: Any, split: Int32) -> tuple[Any, Any]:
        start, end = table[split, _START], table[split, _END]
        first = Int32(cutlass.select_(start < end, start, Int32(_FAR))) // 128
        return first, cute.arch.make_warp_uniform(cutlass.max((end - start) // 128, 1))

    def operands(self, table: Any, split: Int32, matrices: Sequence[cute.Tensor]) -> Sequence[cute.Tensor]:
        return matrices


def _ending_anywhere(matrix: cute.Tensor) -> cute.Tensor:
    """A view in which `[:, :, end, _FAR]` is the transpose of the `_FAR` rows before row `end`.

    TMA checks each index against its own dimension, so it gives zeros from row `end` on. The last index steps
    `_FAR` rows back. A stride cannot be negative and the base must be real memory, so the step wraps round.
    """
    rows, features = matrix.shape
    # The DSL's static numbers are too narrow.
    shape = features, Int32(_FAR), Int32(rows + 1), Int32(_FAR + 1)
    back = cute.assume(Int64(2**64 // _FAR - features), divby=8)
    return cute.make_tensor(matrix.iterator, cute.make_layout(shape, stride=(1, features, features, back)))


def _placed(table: cute.Tensor, half: Half) -> Half:
    row = table[half.part, _START] + half.row
    rows = cutlass.min(table[half.part, _END] - row, ROWS)
    return Half(half.address, row, half.column, table[half.part, _GROUP], half.thread, rows)


@dataclasses.dataclass(frozen=True)
class _InGroups(Epilogue):
    """Gives `inner` the halves that have rows, each with its own first row, and its group as its `part`."""

    inner: Epilogue

    def begin(self, tensors: Any, attempt: Int32) -> tuple[Any, Any]:
        wanted, prepared = self.inner.begin(tensors[1], attempt)
        return wanted, (tensors[0], prepared)

    @cute.jit
    def prefetch(self, tensors: Any, half: Half) -> None:
        placed = _placed(tensors[0], half)
        if placed.rows > 0:
            self._inner("prefetch", tensors[1], placed)

    @cute.jit
    def finish(self, tensors: Any, half: Half) -> None:
        placed = _placed(tensors[0], half)
        if placed.rows > 0:
            self._inner("finish", tensors[1], placed)

    def _inner(self, method: str, tensors: Any, half: Half) -> None:
        getattr(self.inner, method)(tensors, half)


@dataclasses.dataclass(frozen=True)
class _OfLiveGroups(Epilogue):
    """Gives `inner` each half with its group as its `part`."""

    inner: Epilogue

    def begin(self, tensors: Any, attempt: Int32) -> tuple[Any, Any]:
        return cute.arch.block_idx()[0] // PAIR < tensors[0][0, _LIVE_TILES], tensors

    def finish(self, tensors: Any, half: Half) -> None:
        self.inner.finish(tensors[1], half._replace(part=tensors[0][half.part, _GROUP]))


@dataclasses.dataclass(frozen=True)
class _StoreRows(Epilogue):
    """Rows that are in no group become zeros."""

    @cute.jit
    def finish(self, tensors: Any, half: Half) -> None:
        factor = Float32(1)
        if cutlass.const_expr(tensors[0] is not None):
            factor = tensors[0][0]
        for line in cutlass.range(half.thread // 16, half.rows, 2 * EPILOGUE_WARPS, unroll=4):
            self._vector(tensors, factor, half, line)

    def _vector(self, tensors: Any, factor: Float32, half: Half, line: Int32) -> None:
        (scale, result), column = tensors, half.column + half.thread % 16 * 8
        packed = words.load_shared(half.address + line * HALF_ROW_BYTES + half.thread % 16 * 16)
        if scale is not None:
            packed = words.pack([x * factor for x in words.unpack(packed, BFloat16)], result.element_type)
        target, kept = words.address(result, half.row + line, column), ~(half.part >> 31)
        words.store(target, [word & kept for word in packed], column < result.shape[1])


def launch_by_rows(
    stream: Any,
    terms: Sequence[Sequence[Any]],
    order: tuple[int, int, int],
    table: cute.Tensor,
    epilogue: Epilogue,
    tensors: tuple[Any, ...],
    attempts: int = 1,
) -> None:
    """As `matmul.kernel.launch`. `order` says which axes of a right operand are its columns, k and groups."""
    schedule, tiles, element = Schedule(), table.shape[0], terms[0][1].element_type

    def walk(dense: Walk) -> Walk:
        return dataclasses.replace(_ByRows(**vars(dense)), row_tiles=tiles, band=min(schedule.band, tiles))

    def viewed(kernels: cute.Tensor) -> cute.Tensor:
        return cute.make_tensor(kernels.iterator, cute.select(kernels.layout, list(order)))

    matmul_kernel.launch(
        stream,
        [(left, *map(viewed, rights)) for left, *rights in terms],
        _InGroups(epilogue),
        (table, tensors),
        element if element.width == 16 else BFloat16,
        schedule,
        attempts,
        (walk, table),
    )


def by_rows(stream: Any, *tensors: Any, order: Constexpr) -> None:
    """Takes `x` and `kernels` for each term, the table, a scale or None, and the result."""
    *operands, table, scale, result = tensors
    terms = [operands[i : i + 2] for i in range(0, len(operands), 2)]
    launch_by_rows(stream, terms, order, table, _StoreRows(), (scale, result))


def _each_group(kind: type[Walk]) -> Callable[[Walk], Walk]:
    return lambda dense: dataclasses.replace(kind(**vars(dense)), steps=0)


def by_contraction(stream: Any, table: Any, left: Any, right: Any, result: Any) -> None:
    """Each group's `left.T @ right`, one below the other."""
    schedule, dtype = Schedule(splits=table.shape[0]), left.element_type
    term = _ending_anywhere(left), _ending_anywhere(right)
    epilogue = Store(schedule, False, left.shape[1], 1, dtype)
    grouped = _each_group(_ByContraction), table
    matmul_kernel.launch(stream, [term], epilogue, ((), result), dtype, schedule, grouped=grouped)


def by_fp8_contraction(stream: Any, short: Any, long: Any, left: Any, right: Any, *tensors: Any) -> None:
    """The same for `left @ right.T`, with two scales. Each table lists the groups of one launch first."""
    *scales, result = tensors
    for table, promotes in (short, False), (long, True):
        schedule = Schedule(splits=table.shape[0], promotes=promotes)
        epilogue = _OfLiveGroups(Store(schedule, False, left.shape[0], 1, BFloat16))
        stored, grouped = (table, ((tuple(scales),), result)), (_each_group(_ByPaddedContraction), table)
        matmul_kernel.launch(stream, [(left, right)], epilogue, stored, BFloat16, schedule, grouped=grouped)
