"""Makes FP8 operands with the CuTe kernel. This file imports without the DSL."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from shunter.layers.ops.cute import call as cute_call
from shunter.layers.ops.fp8 import reference
from shunter.layers.ops.fp8.reference import ALIGNMENT, Operand
from shunter.layers.ops.matmul import call
from shunter.runtime.jaxpr.addable import addable

_BLOCKS = 1056  # Each draws the sample once. This is 8 for each processor of an H100; 4 took 3% longer.
_MOST_TILES_A_BLOCK = 4  # With 12, the weights of 128 experts took an eighth longer.


def unsupported(x: jax.ShapeDtypeStruct, *weights: jax.ShapeDtypeStruct) -> str | None:
    for weight in weights:
        if any(size % ALIGNMENT for size in weight.shape):
            return (
                f"FP8 needs feature sizes that are multiples of {ALIGNMENT}, and a weight is {weight.shape}"
            )
    return cute_call.unsupported(x, *weights)


def tiles(matrix: jax.Array) -> int:
    from shunter.layers.ops.fp8.cast_kernel import TILE

    return math.prod(-(-size // TILE) for size in matrix.shape)


def quantize(
    matrix: jax.Array,
    dtype: DTypeLike,
    bound: jax.Array | None = None,
    through: DTypeLike | None = None,
) -> tuple[Operand, Operand]:
    """The matrix and its transpose in FP8. `bound`, if given, bounds the matrix's magnitudes.

    XLA merges equal calls, so layers that read one input, as queries, keys and values do, share its rounding.
    """
    from shunter.layers.ops.fp8 import cast_kernel

    through = jnp.dtype(through or matrix.dtype).name
    if cute_call.unsupported(jax.ShapeDtypeStruct(matrix.shape, matrix.dtype)):
        matrix = matrix.astype(through)
    shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape in (matrix.shape, matrix.shape[::-1])]
    if bound is None:
        blocks = min(tiles(matrix), max(_BLOCKS, tiles(matrix) // _MOST_TILES_A_BLOCK))
        shapes += [jax.ShapeDtypeStruct((size,), jnp.float32) for size in (1, blocks * cast_kernel.WARPS + 1)]
        plain, transposed, (scale,), _ = cute_call.call(
            cast_kernel.scale_and_cast, shapes, matrix, blocks=blocks, through=through
        )
    else:
        scale = reference.scale_for(bound, dtype)
        plain, transposed = cute_call.call(
            cast_kernel.cast, shapes, matrix, scale[None], blocks=tiles(matrix), through=through
        )
    return Operand(plain, scale), Operand(transposed, scale)


def matmul(*terms: tuple[Operand, Operand], **settings: Any) -> jax.Array:
    """As `reference.matmul`, for terms of equal shapes."""
    return call.matmul(*(call.Term(a.values, b.values, a.scale, b.scale) for a, b in terms), **settings)


def weight_gradient(term: tuple[Operand, Operand], *, dtype: DTypeLike) -> jax.Array:
    """As the reference's, and marked so that gradient accumulation can have the kernel add to its sums."""
    return addable(matmul(term, dtype=dtype, long_sums=True), _add_product, *term[0], *term[1])


def _add_product(total: jax.Array, *arrays: jax.Array) -> jax.Array:
    return matmul((Operand(*arrays[:2]), Operand(*arrays[2:])), dtype=total.dtype, onto=total, long_sums=True)


ARITHMETIC = reference.Arithmetic(quantize, matmul, weight_gradient, ALIGNMENT)
