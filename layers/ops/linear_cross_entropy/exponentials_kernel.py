# The two kernels of exponentials.py, in the CuTe DSL.
#
# Exponentials: An epilogue for the matmul in matmul/kernel.py. Four lanes share a row of a panel, and take
#               32 columns each. They write exp(logit - shift), the shift and the sum. The shift is the row's
#               floor, unless the panel's largest logit is too far above that: then it is that logit.
# Complete:     A block owns a row. If its panels' shifts differ, it rescales them in place to the largest.
#               Then it writes the label's entry, which for most rows is all that it does.
# Limits:       bfloat16. Columns are a multiple of 128, of which only `columns` count: the rest become 0.

from typing import Any

import cutlass
from cutlass import BFloat16, Float32, Int32, cute

from shunter.layers.ops.cute import words
from shunter.layers.ops.linear_cross_entropy import panel_rows
from shunter.layers.ops.matmul import kernel as matmul_kernel
from shunter.layers.ops.matmul.kernel import HALF_ROW_BYTES, Half
from shunter.layers.ops.matmul.schedule import PANEL, Schedule

# The most that a logit may exceed its shift. A sum stays below 2**49, so a weight over it stays in range.
_HEADROOM = 20.0
_THREADS, _VECTOR = 256, 8


def _exp(x: Float32) -> Float32:
    return words.exp2(x * words.LOG2_E)


def _logit_at(half: Half, line: Int32, column: Int32) -> Float32:
    source = half.address + line * HALF_ROW_BYTES + 2 * column
    return words.unpack(words.ptx("ld.shared.u16 $0, [$1];", [Int32], source, effects=True), BFloat16)[0]


class _Exponentials(panel_rows.ByRows):
    def finish_row(self, tensors: Any, half: Half, line: Int32) -> None:
        tokens, exponentials, shifts, masses, picked = tensors
        row, exists = half.row + line, self.exists(exponentials, half, line)
        floor, label = words.load(words.address(tokens, row, 0), 2, exists)
        floor = floor.bitcast(Float32)
        vectors = [(column, self.counted(column, vector)) for column, vector in self.read(half, line)]
        peak = panel_rows.largest([x for _, vector in vectors for x in vector])
        shift = Float32(cutlass.select_(peak - floor > _HEADROOM, peak, floor))
        mass = Float32(0)
        for column, vector in vectors:
            values = [_exp(x - shift) for x in vector]
            target = words.address(exponentials, row, column)
            words.store(target, words.pack(values, BFloat16), exists, words.STREAMING)
            mass += sum(values[1:], values[0])
        mass = cute.arch.warp_reduction_sum(mass, threads_in_group=panel_rows.LANES)
        leads, panel = exists & (half.thread % panel_rows.LANES == 0), half.column // PANEL
        for tensor, value in ((shifts, shift), (masses, mass)):
            words.store(words.address(tensor, panel, row), words.pack([value], Float32), leads)
        logit = words.pack([_logit_at(half, line, label & (PANEL - 1))], Float32)
        words.store(words.address(picked, 0, row), logit, leads & (label // PANEL == panel))


def exponentials(
    stream: Any, hidden: cute.Tensor, table: cute.Tensor, *rest: cute.Tensor, columns: int, schedule: Schedule
) -> None:
    """`rest` is each token's floor and label, then the results.

    Those are the exponentials, the shifts and the sums as `[panels, rows]`, and each label's logit.
    """
    matmul_kernel.launch(stream, [(hidden, table)], _Exponentials(columns), rest, BFloat16, schedule)


def _rescale(values: cute.Tensor, shifts: cute.Tensor, row: Int32, column: Int32, shift: Float32) -> None:
    target = words.address(values, row, column)
    (own,) = words.unpack(words.load(words.address(shifts, column // PANEL, row), 1), Float32)
    vector, factor = words.unpack(words.load(target, _VECTOR // 2), BFloat16), _exp(own - shift)
    words.store(target, words.pack([x * factor for x in vector], BFloat16))


@cute.kernel
def _complete(values: cute.Tensor, shifts: cute.Tensor, tokens: cute.Tensor) -> None:
    row, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    token = words.load(words.address(tokens, row, 0), 4)
    floor, shift, at_label = words.unpack(token[:3], Float32)
    if shift > floor:
        for column in cutlass.range(thread * _VECTOR, values.shape[1], _THREADS * _VECTOR, unroll=1):
            _rescale(values, shifts, row, column, shift)
    cute.arch.sync_threads()
    target, rounded = words.address(values, row, token[3]), words.pack([at_label] * 2, BFloat16)
    words.ptx("st.global.u16 [$0], $1;", [], target, rounded[0], effects=True, when=thread == 0)


@cute.jit
def complete(
    stream: Any, values: cute.Tensor, shifts: cute.Tensor, tokens: cute.Tensor, gradient: cute.Tensor
) -> None:
    """A row of `tokens` holds the bits of its floor, its largest shift, the label's entry and the label.

    `gradient` is the same buffer as `values`.
    """
    _complete(values, shifts, tokens).launch(
        grid=(values.shape[0], 1, 1), block=(_THREADS, 1, 1), stream=stream
    )
