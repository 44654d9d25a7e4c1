"""Both passes of `linear` in FP8. Backends differ only in how they round and multiply."""

import dataclasses

import jax

from shunter.layers.ops.fp8.reference import GRADIENTS, VALUES, Arithmetic, Operand
from shunter.layers.ops.matrices import as_rows, shaped_like


@dataclasses.dataclass(frozen=True)
class Passes:
    fp8: Arithmetic

    def result(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return self.forward(x, kernel)[0]

    def forward(self, x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple[Operand, Operand]]:
        rows, rows_t = self.fp8.quantize(as_rows(x, self.fp8.row_multiple), VALUES)
        weight, weight_t = self.fp8.quantize(kernel, VALUES)
        return shaped_like(self.fp8.matmul((rows, weight_t), dtype=x.dtype), x), (rows_t, weight)

    def backward(self, saved: tuple[Operand, Operand], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows_t, weight = saved
        dy, dy_t = self.fp8.quantize(as_rows(cotangent, self.fp8.row_multiple), GRADIENTS)
        dx = shaped_like(self.fp8.matmul((dy, weight), dtype=cotangent.dtype), cotangent)
        return dx, self.fp8.matmul((rows_t, dy_t), dtype=cotangent.dtype)
