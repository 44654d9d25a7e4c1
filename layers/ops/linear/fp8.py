"""Both passes of `linear` in FP8. Backends differ only in how they make an operand."""

import dataclasses
from collections.abc import Callable

import jax

from shunter.layers.ops.fp8.reference import GRADIENTS, VALUES, Operand, matmul
from shunter.layers.ops.matrices import as_rows, shaped_like


@dataclasses.dataclass(frozen=True)
class Passes:
    quantize: Callable[..., tuple[Operand, Operand]]
    row_multiple: int = 1

    def result(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return self.forward(x, kernel)[0]

    def forward(self, x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple[Operand, Operand]]:
        rows, rows_t = self.quantize(as_rows(x, self.row_multiple), VALUES)
        weight, weight_t = self.quantize(kernel, VALUES)
        return shaped_like(matmul(rows, weight_t, x.dtype), x), (rows_t, weight)

    def backward(self, saved: tuple[Operand, Operand], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows_t, weight = saved
        dy, dy_t = self.quantize(as_rows(cotangent, self.row_multiple), GRADIENTS)
        dx = shaped_like(matmul(dy, weight, cotangent.dtype), cotangent)
        return dx, matmul(rows_t, dy_t, cotangent.dtype)
