# The gated MLP's two fused kernels in 16 bits: epilogues for the matmul in matmul/kernel.py.
#
# Forward:  x @ gate and x @ up share each tile of x. The epilogue adds their biases, and writes both
#           sums and their gated product.
# Backward: The product's cotangent, dy @ down.T, never reaches memory. The epilogue reads the two
#           pre-activations, overwrites them with their gradients, and makes the product again.
# Adapters: Their terms continue the same sums: low @ gate_b and low @ up_b, or d_low @ down_a.T.
# Tiling:   A thread takes 8 columns of a row, and neighbouring threads take neighbouring columns.
# Limits:   Both feature sizes are multiples of 8.

import dataclasses
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from shunter.layers.ops.cute import words
from shunter.layers.ops.gated_mlp import activation_kernel
from shunter.layers.ops.matmul import kernel as matmul_kernel
from shunter.layers.ops.matmul.kernel import (
    EPILOGUE_WARPS,
    HALF_ROW_BYTES,
    PANEL,
    ROWS,
    Epilogue,
    Half,
    transposed,
)

FORWARD_TILE, BACKWARD_TILE = (2 * ROWS, PANEL), (2 * ROWS, 2 * PANEL)


def load_bias(bias: cute.Tensor, half: Half, column: Int32) -> list[Float32]:
    """Eight numbers. Each group of rows has a row of `bias`."""
    packed = words.load(words.address(bias, half.part, column), 4, column < bias.shape[1])
    return words.unpack(packed, bias.element_type)


def _plus_bias(packed: list[Int32], bias: cute.Tensor | None, half: Half, column: Int32) -> list[Int32]:
    """Rounds the sum, so that both passes see the same pre-activation."""
    if bias is None:
        return packed
    dtype, shifts = bias.element_type, load_bias(bias, half, column)
    return words.pack(
        [x + shift for x, shift in zip(words.unpack(packed, dtype), shifts, strict=True)], dtype
    )


@dataclasses.dataclass(frozen=True)
class Forward(Epilogue):
    activation: str

    @cute.jit
    def finish(self, tensors: Any, half: Half) -> None:
        for line in cutlass.range(half.thread // 8, half.rows, 4 * EPILOGUE_WARPS, unroll=1):
            self._vector(tensors, half, line)

    def _vector(self, tensors: Any, half: Half, line: Int32) -> None:
        gate_bias, up_bias, *results = tensors
        row, column = half.row + line, half.column + half.thread % 8 * 8
        source = half.address + line * HALF_ROW_BYTES + half.thread % 8 * 16
        dtype = results[-1].element_type
        gate, up = words.load_shared(source), words.load_shared(source + PANEL)
        gate, up = _plus_bias(gate, gate_bias, half, column), _plus_bias(up, up_bias, half, column)
        product = activation_kernel.product(
            self.activation, words.unpack(gate, dtype), words.unpack(up, dtype)
        )
        exists = words.inside(results[-1].shape, row, column, FORWARD_TILE)
        for matrix, packed in zip(results, (gate, up, words.pack(product, dtype)), strict=True):
            if matrix is not None:
                words.store(words.address(matrix, row, column), packed, exists, words.STREAMING)


@dataclasses.dataclass(frozen=True)
class Backward(Epilogue):
    activation: str
    slots = 2  # Of 16 bytes, that a thread loads ahead for each row.

    @cute.jit
    def finish(self, tensors: Any, half: Half) -> None:
        first, ahead = half.thread // 16 * 4, cute.make_rmem_tensor((4, self.slots, 4), Int32)
        self._load(tensors, half, first, True, ahead)
        for line in cutlass.range(first, ROWS, 8 * EPILOGUE_WARPS, unroll=1):
            saved, following = ahead.load(), line + 8 * EPILOGUE_WARPS
            self._load(tensors, half, following, following < ROWS, ahead)
            cute.arch.sync_warp()  # Or the assembler moves those loads to the loop's end.
            self._vectors(tensors, half, line, saved)

    def _exists(self, matrix: cute.Tensor, half: Half, line: Int32) -> Any:
        return words.inside(matrix.shape, half.row + line, half.column + half.thread % 16 * 8, BACKWARD_TILE)

    def _load(self, tensors: Any, half: Half, line: Int32, when: Any, target: cute.Tensor) -> None:
        row, column = half.row + line, half.column + half.thread % 16 * 8
        for j, matrix in enumerate(tensors[:2]):
            start = words.address(matrix, row, column)
            for i in range(4):
                exists = self._exists(matrix, half, line + i) & when
                for k, word in enumerate(
                    words.load(start + i * words.row_bytes(matrix), 4, exists, words.STREAMING)
                ):
                    target[k, j, i] = word

    def _vectors(self, tensors: Any, half: Half, line: Int32, saved: Any) -> None:
        row, column = half.row + line, half.column + half.thread % 16 * 8
        source = half.address + line * HALF_ROW_BYTES + half.thread % 16 * 16
        dtype, stride = tensors[0].element_type, words.row_bytes(tensors[0])
        gate, up, product = (words.address(matrix, row, column) for matrix in tensors[:3])
        exists = [self._exists(tensors[0], half, line + i) for i in range(4)]
        for i in range(4):
            operands = [[Int32(saved[k, j, i]) for k in range(4)] for j in range(2)]
            operands.append(words.load_shared(source + i * HALF_ROW_BYTES))
            results = self._row(
                tensors, half, line + i, (saved, i), [words.unpack(x, dtype) for x in operands]
            )
            for target, values in zip((product, gate, up), results, strict=True):
                words.store(target + i * stride, words.pack(values, dtype), exists[i], words.STREAMING)

    def _row(self, tensors: Any, half: Half, line: Int32, loaded: Any, operands: Any) -> Any:
        return activation_kernel.product_and_gradients(self.activation, *operands)


def forward(
    stream: Any,
    x: cute.Tensor,
    gate: cute.Tensor,
    up: cute.Tensor,
    gate_bias: cute.Tensor | None,  # Each is `[1, hidden]`.
    up_bias: cute.Tensor | None,
    low: cute.Tensor | None,
    gate_b: cute.Tensor | None,
    up_b: cute.Tensor | None,
    gated: cute.Tensor | None,
    raised: cute.Tensor | None,
    product: cute.Tensor,
    activation: Constexpr,
    schedule: Constexpr,
) -> None:
    matmul_kernel.launch(
        stream,
        [(x, transposed(gate), transposed(up))],
        Forward(activation),
        (gate_bias, up_bias, gated, raised, product),
        x.element_type,
        schedule,
        tail=None if low is None else (low, transposed(gate_b), transposed(up_b)),
    )


def backward(
    stream: Any,
    cotangent: cute.Tensor,
    down: cute.Tensor,
    gated: cute.Tensor,
    raised: cute.Tensor,
    d_low: cute.Tensor | None,
    down_a: cute.Tensor | None,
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
        Backward(activation),
        (gated, raised, product),
        down.element_type,
        schedule,
        tail=None if d_low is None else (d_low, down_a),
    )
