"""Device code for epilogues that reduce logits along their rows. Importing this file imports the CuTe DSL."""

import dataclasses
import functools
import math
from typing import Any

import cutlass
from cutlass import BFloat16, Float32, Int32, cute

from shunter.layers.ops.cute import words
from shunter.layers.ops.matmul.kernel import EPILOGUE_WARPS, HALF_ROW_BYTES, Epilogue, Half
from shunter.layers.ops.matmul.schedule import PANEL, ROWS

LANES = 4  # That share a row of a panel. Each takes vectors of 8 columns.


def largest(values: list[Float32]) -> Float32:
    """Over the lanes of a row."""
    return cute.arch.warp_reduction_max(functools.reduce(cute.arch.fmax, values), threads_in_group=LANES)


@dataclasses.dataclass(frozen=True)
class ByRows(Epilogue):
    columns: int  # That count. The rest are padding.

    @cute.jit
    def finish(self, tensors: Any, half: Half) -> None:
        lane = half.thread % 32
        # The two rows that eight neighbouring lanes read lie four apart, and so in different banks.
        first = half.thread // 32 * 8 + lane // 4 % 2 * 4 + lane // 8
        for line in cutlass.range(first, ROWS, 8 * EPILOGUE_WARPS, unroll=1):
            self.finish_row(tensors, half, line)

    def finish_row(self, tensors: Any, half: Half, line: Int32) -> None:
        raise NotImplementedError

    def exists(self, result: cute.Tensor, half: Half, line: Int32) -> Any:
        return words.inside(result.shape, half.row + line, half.column, (2 * ROWS, 2 * PANEL))

    def read(self, half: Half, line: Int32) -> list[tuple[Int32, list[Float32]]]:
        """This lane's vectors, each with the column of its first element."""
        starts = [half.thread % LANES * 8 + start for start in range(0, PANEL, 8 * LANES)]
        source = half.address + line * HALF_ROW_BYTES
        return [(half.column + x, words.unpack(words.load_shared(source + 2 * x), BFloat16)) for x in starts]

    def counted(self, column: Int32, vector: list[Float32]) -> list[Float32]:
        """With the padding at minus infinity."""
        if self.columns % PANEL == 0:
            return vector
        return [
            Float32(cutlass.select_(column + i < self.columns, x, Float32(-math.inf)))
            for i, x in enumerate(vector)
        ]
