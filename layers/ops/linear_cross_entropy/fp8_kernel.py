# The head's two kernels in FP8, which between them write the logits once and read them once.
#
# Logits:   An epilogue for the matmul in matmul/kernel.py. Beside the logits, in bfloat16, it writes the
#           log-sum of each row of each panel. Four lanes share a row, and take 32 columns each.
# Gradient: Reads the logits, and writes their gradient and its transpose in e5m2, tiled as in
#           fp8/cast_kernel.py.
# Limits:   Rows are a multiple of 16, and columns of 128. Only `columns` count.

import math
from typing import Any

import cutlass
from cutlass import BFloat16, Constexpr, Float32, Int32, cute

from shunter.layers.ops.cute import words
from shunter.layers.ops.fp8 import cast_kernel
from shunter.layers.ops.linear_cross_entropy import panel_rows
from shunter.layers.ops.matmul import kernel as matmul_kernel
from shunter.layers.ops.matmul.kernel import Half
from shunter.layers.ops.matmul.schedule import PANEL, Schedule


class _Logits(panel_rows.ByRows):
    def begin(self, tensors: Any, attempt: Int32) -> tuple[Any, Any]:
        return True, (tensors[0][0] * tensors[1][0], *tensors[2:])

    def finish_row(self, tensors: Any, half: Half, line: Int32) -> None:
        factor, logits, log_sums = tensors
        row, exists, values = half.row + line, self.exists(logits, half, line), []
        for column, raw in self.read(half, line):
            vector = [x * factor for x in raw]
            words.store(words.address(logits, row, column), words.pack(vector, BFloat16), exists)
            values += self.counted(column, vector)
        peak = panel_rows.largest(values) * words.LOG2_E
        mass = sum(words.exp2(value * words.LOG2_E - peak) for value in values)
        mass = cute.arch.warp_reduction_sum(mass, threads_in_group=panel_rows.LANES)
        log_sum = (peak + cute.math.log2(mass, fastmath=True)) * math.log(2)
        target = words.address(log_sums, half.column // PANEL, row)
        words.store(target, words.pack([log_sum], Float32), exists & (half.thread % panel_rows.LANES == 0))


def logits(
    stream: Any, hidden: cute.Tensor, table: cute.Tensor, *rest: cute.Tensor, columns: int, schedule: Schedule
) -> None:
    """`rest` is the operands' scales, the logits, and the log-sums as `[panels, rows]`."""
    matmul_kernel.launch(stream, [(hidden, table)], _Logits(columns), rest, BFloat16, schedule)


def _gradient_block(logits: Any, tokens: Any, plain: Any, transposed: Any, row: Any, column: Any) -> None:
    source, packed = words.address(logits, row, column), []
    loaded = [words.load(source + i * words.row_bytes(logits), 4) for i in range(cast_kernel.ROWS)]
    for i, raw in enumerate(loaded):
        token = words.load(words.address(tokens, row + i, 0), 4)
        shift, factor, weight, label = *words.unpack(token[:3], Float32), token[3] - column
        values = [
            words.exp2(x * words.LOG2_E - shift) * factor
            - Float32(cutlass.select_(label == j, weight, Float32(0)))
            for j, x in enumerate(words.unpack(raw, BFloat16))
        ]
        packed.append(words.pack(values, plain.element_type))
    cast_kernel.store_both_ways(plain, transposed, row, column, packed)


@cute.kernel
def _gradient(logits: cute.Tensor, tokens: cute.Tensor, plain: cute.Tensor, transposed: cute.Tensor) -> None:
    row, column = cast_kernel.place(logits, cute.arch.block_idx()[0])
    if row < logits.shape[0]:
        _gradient_block(logits, tokens, plain, transposed, row, column)


@cute.jit
def gradient(
    stream: Any,
    logits: cute.Tensor,
    tokens: cute.Tensor,
    plain: cute.Tensor,
    transposed: cute.Tensor,
    blocks: Constexpr,
) -> None:
    """Writes `factor * 2**(logit / log(2) - shift)`, less `weight` at the label.

    A row of `tokens` holds the bits of `shift`, `factor`, `weight` and the label.
    """
    block = (32 * cast_kernel.WARPS, 1, 1)
    _gradient(logits, tokens, plain, transposed).launch(grid=(blocks, 1, 1), block=block, stream=stream)
