# The gated MLP's fused kernels in FP8: epilogues for the product in matmul/kernel.py.
#
# Forward:  Writes both pre-activations in bfloat16, and their gated product in e4m3 under a guessed scale.
#           It records the largest magnitudes that it met. `mend` follows it, and returns at once unless
#           those show that the guess was bad: then it writes the product again under a right scale.
# Backward: Reads the pre-activations, and writes the five operands of the products that remain: both
#           gradients in e5m2, their transposes, and the transposed gated product.
# Tiling:   Forward, a thread takes 8 columns of a row. Backward, it transposes a block in its registers.
# Limits:   Every size is a multiple of 16. Scales are powers of two, so applying them rounds nothing.

import dataclasses
from typing import Any

import cutlass
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, cute

from shunter.layers.ops import cute_words as words
from shunter.layers.ops.fp8.cast_kernel import store_rows
from shunter.layers.ops.gated_mlp import activation_kernel
from shunter.layers.ops.gated_mlp.fused_kernel import BACKWARD_TILE, FORWARD_TILE, prefetch_half
from shunter.layers.ops.matmul import kernel as matmul_kernel
from shunter.layers.ops.matmul.kernel import EPILOGUE_WARPS, HALF_ROW_BYTES, PANEL, ROWS, Half

_MEND_THREADS = 512


def _times(values: list[Float32], factor: Float32) -> list[Float32]:
    return [value * factor for value in values]


@dataclasses.dataclass(frozen=True)
class _Forward:
    activation: str
    hint: str

    def prefetch(self, tensors: Any, half: Half) -> None:
        pass

    @cute.jit
    def finish(self, tensors: Any, half: Half) -> None:
        row, column, thread = half.row, half.column, half.thread
        factors, peaks = [tensors[0][i] for i in range(3)], cute.make_rmem_tensor(3, Float32)
        peaks.fill(0.0)
        for line in cutlass.range(thread // 8, ROWS, 4 * EPILOGUE_WARPS, unroll=1):
            source = half.address + line * HALF_ROW_BYTES + thread % 8 * 16
            self._vector(tensors[2:], factors, peaks, row + line, column + thread % 8 * 8, source)
        for i in cutlass.range_constexpr(3):
            words.raise_peak(Int64(tensors[1].iterator.toint()) + 4 * i, peaks[i])

    def _vector(
        self, results: Any, factors: Any, peaks: Any, row: Int32, column: Int32, source: Int32
    ) -> None:
        gate, up = (
            _times(words.unpack(words.load_shared(source + i * PANEL), BFloat16), factors[i])
            for i in range(2)
        )
        product = activation_kernel.product(self.activation, gate, up)
        exists = words.inside(results[0].shape, row, column, FORWARD_TILE)
        for i, values in enumerate((gate, up, product)):
            peaks[i] = words.largest(peaks[i], values)
        for matrix, values in zip(results, (gate, up, _times(product, factors[2])), strict=True):
            words.store(
                words.address(matrix, row, column), words.pack(values, matrix.element_type), exists, self.hint
            )


@dataclasses.dataclass(frozen=True)
class _Backward:
    activation: str
    hint: str
    height: int
    across: int
    early: bool

    def prefetch(self, tensors: Any, half: Half) -> None:
        prefetch_half(*tensors[1:3], half)

    @cute.jit
    def finish(self, tensors: Any, half: Half) -> None:
        factors, blocks = [tensors[0][i] for i in range(2)], ROWS * PANEL // (32 * 8 * self.height)
        ahead = cute.make_rmem_tensor((4, 2, self.height), Int32)
        if cutlass.const_expr(self.early):
            self._load(tensors[1:3], half, half.thread // 32, True, ahead)
        for block in cutlass.range(half.thread // 32, blocks, EPILOGUE_WARPS, unroll=1):
            if cutlass.const_expr(not self.early):
                self._load(tensors[1:3], half, block, True, ahead)
            saved = [[[ahead[k, j, i] for k in range(4)] for j in range(2)] for i in range(self.height)]
            if cutlass.const_expr(self.early):
                self._load(tensors[1:3], half, block + EPILOGUE_WARPS, block + EPILOGUE_WARPS < blocks, ahead)
            self._block(tensors[3:], factors, half, block, saved)

    def _place(self, half: Half, block: Int32) -> tuple[Int32, Int32]:
        """Where in the half this thread's share of a warp's block starts."""
        wide, tall = 8 * self.across, self.height * 32 // self.across
        down = block // (PANEL // wide) * tall + half.thread % 32 // self.across * self.height
        return down, block % (PANEL // wide) * wide + half.thread % self.across * 8

    def _load(self, saved: Any, half: Half, block: Int32, when: Any, target: cute.Tensor) -> None:
        down, right = self._place(half, block)
        row, column = half.row + down, half.column + right
        exists = words.inside(saved[0].shape, row, column, BACKWARD_TILE) & when
        for j, matrix in enumerate(saved):
            start = words.address(matrix, row, column)
            for i in range(self.height):
                for k, word in enumerate(
                    words.load(start + i * words.row_bytes(matrix), 4, exists, self.hint)
                ):
                    target[k, j, i] = word

    def _block(self, results: Any, factors: Any, half: Half, block: Int32, saved: Any) -> None:
        d_gated, d_raised, *transposes = results
        down, right = self._place(half, block)
        row, column, source = (
            half.row + down,
            half.column + right,
            half.address + down * HALF_ROW_BYTES + 2 * right,
        )
        exists = words.inside(d_gated.shape, row, column, BACKWARD_TILE)
        blocks: list[list[Any]] = [[], [], []]
        for i in range(self.height):
            cotangents = words.unpack(words.load_shared(source + i * HALF_ROW_BYTES), BFloat16)
            product, d_gate, d_up = activation_kernel.product_and_gradients(
                self.activation,
                *(words.unpack(x, BFloat16) for x in saved[i]),
                _times(cotangents, factors[0]),
            )
            rows = (d_gate, d_up, _times(product, factors[1]))
            for packed, values, matrix in zip(blocks, rows, transposes, strict=True):
                packed.append(words.pack(values, matrix.element_type))
        for matrix, packed in zip((d_gated, d_raised), blocks, strict=False):
            store_rows(matrix, row, column, packed, exists, self.hint)
        for matrix, packed in zip(transposes, blocks, strict=True):
            store_rows(matrix, column, row, words.transpose_bytes(packed), exists, self.hint)


@cute.jit
def forward(
    stream: Any,
    x: cute.Tensor,
    gate_t: cute.Tensor,
    up_t: cute.Tensor,
    factors: cute.Tensor,
    zeros: cute.Tensor,
    peaks: cute.Tensor,
    gated: cute.Tensor,
    raised: cute.Tensor,
    product: cute.Tensor,
    activation: Constexpr,
    schedule: Constexpr,
    hint: Constexpr,
) -> None:
    """`factors` multiply the two pre-activations and the product. `peaks` must be the buffer of `zeros`."""
    tensors = (factors, peaks, gated, raised, product)
    matmul_kernel.launch(stream, [(x, gate_t, up_t)], _Forward(activation, hint), tensors, BFloat16, schedule)


@cute.jit
def backward(
    stream: Any,
    cotangent: cute.Tensor,
    down: cute.Tensor,
    factors: cute.Tensor,
    gated: cute.Tensor,
    raised: cute.Tensor,
    d_gated: cute.Tensor,
    d_raised: cute.Tensor,
    d_gated_t: cute.Tensor,
    d_raised_t: cute.Tensor,
    product_t: cute.Tensor,
    activation: Constexpr,
    schedule: Constexpr,
    hint: Constexpr,
    height: Constexpr,
    across: Constexpr,
    early: Constexpr,
) -> None:
    """`factors` multiply the gradients and the product."""
    tensors = (factors, gated, raised, d_gated, d_raised, d_gated_t, d_raised_t, product_t)
    matmul_kernel.launch(
        stream,
        [(cotangent, down)],
        _Backward(activation, hint, height, across, early),
        tensors,
        BFloat16,
        schedule,
    )


def _mend_vector(gated: Any, raised: Any, product: Any, factor: Float32, at: Int64, activation: str) -> None:
    gate, up = (words.unpack(words.load(words.address(x, 0, at), 4), BFloat16) for x in (gated, raised))
    values = _times(activation_kernel.product(activation, gate, up), factor)
    words.store(words.address(product, 0, at), words.pack(values, product.element_type))


@cute.kernel
def _mend(
    scales: cute.Tensor, gated: cute.Tensor, raised: cute.Tensor, product: cute.Tensor, activation: Constexpr
) -> None:
    if scales[0] != scales[1]:
        factor = 1.0 / scales[1]
        first = Int64(cute.arch.block_idx()[0] * _MEND_THREADS + cute.arch.thread_idx()[0])
        vectors, stride = (
            Int64(gated.shape[0] * gated.shape[1] // 8),
            Int64(cute.arch.grid_dim()[0] * _MEND_THREADS),
        )
        while first < vectors:
            _mend_vector(gated, raised, product, factor, 8 * first, activation)
            first += stride


@cute.jit
def mend(
    stream: Any,
    scales: cute.Tensor,
    gated: cute.Tensor,
    raised: cute.Tensor,
    guessed: cute.Tensor,
    product: cute.Tensor,
    activation: Constexpr,
    processors: Constexpr,
) -> None:
    """`scales` are the guessed one and the right one. `product` must be the buffer of `guessed`."""
    _mend(scales, gated, raised, product, activation).launch(
        grid=(4 * processors, 1, 1), block=(_MEND_THREADS, 1, 1), stream=stream
    )
