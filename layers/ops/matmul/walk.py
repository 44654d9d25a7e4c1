"""Which tiles each block of the matmul in kernel.py takes, and in what order."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Int32, cute

from shunter.layers.ops.matmul.schedule import PAIR


@dataclasses.dataclass(frozen=True)
class Walk:
    """The order of the tiles of a pair of blocks. A band of rows stays in L2 while the columns pass.

    A subclass may take each tile's operands and length from `table`, an array on the device.
    """

    row_tiles: int
    column_tiles: int
    band: int
    splits: int  # Of the contraction. Each is a tile of its own.
    terms: int
    steps: int  # Of each split.
    tail_steps: int  # Of a short term that continues the sum.
    processors: int
    gathers: bool  # Whether the left operand is `gather.Gathered`.
    promotes: bool
    steps_at_once: int  # That are summed before they are promoted. It divides `steps`.

    @property
    def parts(self) -> int:
        """How many sums a block hands to the epilogue for each tile."""
        return self.terms

    @property
    def tiles(self) -> int:
        return self.row_tiles * self.column_tiles * self.splits

    @property
    def pairs(self) -> int:
        return min(self.processors // PAIR, self.tiles)

    def live_tiles(self, table: Any) -> Any:
        """How many of the first `tiles` are walked. A pair of blocks that has none must not begin."""
        return self.tiles

    def turns(self, table: Any) -> Int32:
        """How many sums this block hands to the epilogue in all."""
        return (
            (self.live_tiles(table) - 1 - cute.arch.block_idx()[0] // PAIR) // self.pairs + 1
        ) * self.parts

    def steps_in(self, table: Any, turn: Any) -> Any:
        """Of this block's sum number `turn`. With a table, all of a tile's terms are one sum."""
        if table is None:
            return self.steps + self.tail_steps
        tile = cute.arch.block_idx()[0] // PAIR + turn * self.pairs
        return self.span(table, self.place(tile)[2])[1] * self.terms

    def place(self, tile: Int32) -> tuple[Int32, Int32, Int32]:
        """This block's tile of rows, its tile of columns, and its split."""
        tile, split = tile // self.splits, tile % self.splits
        band, within = tile // (self.band * self.column_tiles), tile % (self.band * self.column_tiles)
        height: Any = self.band
        if self.row_tiles % self.band:
            height = cutlass.min(height, self.row_tiles - band * self.band)
        row, column = band * self.band + within % height, within // height
        # Odd bands go back the way that the last came, whose columns are still in the cache.
        column += band % 2 * (self.column_tiles - 1 - 2 * column)
        return row * PAIR + cute.arch.block_idx()[0] % PAIR, column, split

    def span(self, table: Any, split: Int32) -> tuple[Any, Any]:
        """The first step of a tile's contraction, and how many steps it has."""
        return split * self.steps, self.steps

    def operands(self, table: Any, split: Int32, matrices: Sequence[cute.Tensor]) -> Sequence[cute.Tensor]:
        """A tile's left and right operands, each `[rows or columns, k]`."""
        return matrices
