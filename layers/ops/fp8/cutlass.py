"""Makes FP8 operands with the CuTe kernel. Importing this file imports the CuTe DSL."""

import jax
from jax.typing import DTypeLike

from shunter.layers.ops import cute_call
from shunter.layers.ops.fp8 import cast_kernel, reference
from shunter.layers.ops.fp8.reference import Operand

ALIGNMENT = 16


def unsupported(x: jax.ShapeDtypeStruct, *weights: jax.ShapeDtypeStruct) -> str | None:
    for weight in weights:
        if any(size % ALIGNMENT for size in weight.shape):
            return (
                f"FP8 needs feature sizes that are multiples of {ALIGNMENT}, and a weight is {weight.shape}"
            )
    return cute_call.unsupported(x, *weights)


def quantize(matrix: jax.Array, dtype: DTypeLike, peak: jax.Array | None = None) -> tuple[Operand, Operand]:
    """The matrix and its transpose in FP8. `peak`, if given, bounds the matrix's magnitudes.

    XLA merges equal calls, so layers that read one input, as queries, keys and values do, share its rounding.
    """
    scale = reference.scale_for(reference.peak(matrix) if peak is None else peak, dtype)
    shapes = (jax.ShapeDtypeStruct(matrix.shape, dtype), jax.ShapeDtypeStruct(matrix.shape[::-1], dtype))
    plain, transposed = cute_call.call(cast_kernel.cast, shapes, matrix, scale[None])
    return Operand(plain, scale), Operand(transposed, scale)
