# The gated MLP's two fused kernels in 16 bits: epilogues for the matmul in matmul/kernel.py.
#
# Forward:  x @ gate and x @ up share each tile of x. The epilogue adds their biases, and writes both
#           sums and their gated product.
# Backward: The product's cotangent, dy @ down.T, never reaches memory. The epilogue reads the two
#           pre-activations, overwrites them with their gradients, and makes the product again.
# Tiling:   A thread takes 8 columns of a row, and neighbouring threads take neighbouring columns.
# Limits:   Both feature sizes are multiples of 8.

import dataclasses
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute

from shunter.layers.ops.cute import words
from shunter.layers.ops.gated_mlp import activation_kernel
from shunter.layers.ops.matmul import kernel as matmul_kernel
from shunter.layers.ops.matmul.kernel import EPILOGUE_WARPS, HALF_ROW_BYTES, PANEL, ROWS, Epilogue, Half

FORWARD_TILE, BACKWARD_TILE = (2 * ROWS, PANEL), (2 * ROWS, 2 * PANEL)


def _plus_bias(packed: list[Int32], bias: cute.Tensor | None, column: Int32) -> list[Int32]:
    """Rounds the sum, so that both passes see the same pre-activation."""
    if bias is None:
        return packed
    dtype, exists = bias.element_type, column < bias.shape[1]
    shifts = words.unpack(words.load(words.address(bias, 0, column), 4, exists), dtype)
    return words.pack(
        [x + shift for x, shift in zip(words.unpack(packed, dtype), shifts, strict=True)], dtype
    )


@dataclasses.dataclass(frozen=True)
class _Forward(Epilogue):
    activation: str

    @cute.jit
    def finish(self, tensors: Any, half: Half) -> None:
        row, column, thread = half.row, half.column, half.thread
        for line in cutlass.range(thread // 8, ROWS, 4 * EPILOGUE_WARPS, unroll=1):
            source = half.address + line * HALF_ROW_BYTES + thread % 8 * 16
            self._vector(tensors, row + line, column + thread % 8 * 8, source)

    def _vector(self, tensors: Any, row: Int32, column: Int32, source: Int32) -> None:
        gate_bias, up_bias, *results = tensors
        dtype = results[-1].element_type
        gate, up = words.load_shared(source), words.load_shared(source + PANEL)
        gate, up = _plus_bias(gate, gate_bias, column), _plus_bias(up, up_bias, column)
        product = activation_kernel.product(
            self.activation, words.unpack(gate, dtype), words.unpack(up, dtype)
        )
        exists = words.inside(results[-1].shape, row, column, FORWARD_TILE)
        for matrix, packed in zip(results, (gate, up, words.pack(product, dtype)), strict=True):
            if matrix is not None:
                words.store(words.address(matrix, row, column), packed, exists, words.STREAMING)


@dataclasses.dataclass(frozen=True)
class _Backward(Epilogue):
    activation: str

    @cute.jit
    def finish(self, tensors: Any, half: Half) -> None:
        first, ahead = half.thread // 16 * 4, cute.make_rmem_tensor((4, 2, 4), Int32)
        self._load(tensors, half, first, True, ahead)
        for line in cutlass.range(first, ROWS, 8 * EPILOGUE_WARPS, unroll=1):
            saved, following = ahead.load(), line + 8 * EPILOGUE_WARPS
            self._load(tensors, half, following, following < ROWS, ahead)
            cute.arch.sync_warp()  # Or the assembler moves those loads to the loop's end.
            self._vectors(tensors, half, line, saved)

    def _load(self, tensors: Any, half: Half, line: Int32, when: Any, target: cute.Tensor) -> None:
        row, column = half.row + line, half.column + half.thread % 16 * 8
        for j, matrix in enumerate(tensors[:2]):
            start = words.address(matrix, row, column)
            for i in range(4):
                exists = words.inside(matrix.shape, row + i, column, BACKWARD_TILE) & when
                for k, word in enumerate(
                    words.load(start + i * words.row_bytes(matrix), 4, exists, words.STREAMING)
                ):
                    target[k, j, i] = word

    def _vectors(self, tensors: Any, half: Half, line: Int32, saved: Any) -> None:
        row, column = half.row + line, half.column + half.thread % 16 * 8
        source = half.address + line * HALF_ROW_BYTES + half.thread % 16 * 16
        dtype, stride = tensors[0].element_type, words.row_bytes(tensors[0])
        gate, up, product = (words.address(matrix, row, column) for matrix in tensors)
        exists = [words.inside(tensors[0].shape, row + i, column, BACKWARD_TILE) for i in range(4)]
        for i in range(4):
            operands = [[Int32(saved[k, j, i]) for k in range(4)] for j in range(2)]
            operands.append(words.load_shared(source + i * HALF_ROW_BYTES))
            results = activation_kernel.product_and_gradients(
                self.activation, *(words.unpack(packed, dtype) for packed in operands)
            )
            for target, values in zip((product, gate, up), results, strict=True):
                words.store(target + i * stride, words.pack(values, dtype), exists[i], words.STREAMING)


@cute.jit
def forward(
    stream: Any,
    x: cute.Tensor,
    gate: cute.Tensor,
    up: cute.Tensor,
    gate_bias: cute.Tensor | None,  # Each is `[1, hidden]`.
    up_bias: cute.Tensor | None,
    gated: cute.Tensor | None,
    raised: cute.Tensor | None,
    product: cute.Tensor,
    activation: Constexpr,
    schedule: Constexpr,
) -> None:
    weights = (matmul_kernel.transposed(gate), matmul_kernel.transposed(up))
    matmul_kernel.launch(
        stream,
        [(x, *weights)],
        _Forward(activation),
        (gate_bias, up_bias, gated, raised, product),
        x.element_type,
        schedule,
    )


@cute.jit
def backward(
    stream: Any,
    cotangent: cute.Tensor,
    down: cute.Tensor,
    gated: cute.Tensor,
    raised: cute.Tensor,
    d_gated: cute.Tensor,
    d_raised: cute.Tensor,
    product: cute.Tensor,
    activation: Constexpr,
    schedule: Constexpr,
) -> None:
    """The two gradients must be the same buffers as the two pre-activations."""
    matmul_kernel.launch(
        stream,
        [(cotangent, down)],
        _Backward(activation),
        (gated, raised, product),
        down.element_type,
        schedule,
    )
