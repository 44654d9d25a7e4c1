"""Makes FP8 operands with the CuTe kernel. This file imports without the DSL."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from shunter.layers.ops import cute_call
from shunter.layers.ops.fp8 import reference
from shunter.layers.ops.fp8.reference import ALIGNMENT, Operand
from shunter.layers.ops.matmul_schedule import PAIR, PANEL, PROCESSORS, ROWS, Schedule

_LONGEST_PIECE = 8192


def unsupported(x: jax.ShapeDtypeStruct, *weights: jax.ShapeDtypeStruct) -> str | None:
    for weight in weights:
        if any(size % ALIGNMENT for size in weight.shape):
            return (
                f"FP8 needs feature sizes that are multiples of {ALIGNMENT}, and a weight is {weight.shape}"
            )
    return cute_call.unsupported(x, *weights)


def quantize(
    matrix: jax.Array, dtype: DTypeLike, bound: jax.Array | None = None, each: int = 4
) -> tuple[Operand, Operand]:
    """The matrix and its transpose in FP8. `bound`, if given, bounds the matrix's magnitudes.

    XLA merges equal calls, so layers that read one input, as queries, keys and values do, share its rounding.
    """
    from shunter.layers.ops.fp8 import cast_kernel

    tiles = math.prod(-(-size // cast_kernel.TILE) for size in matrix.shape)
    shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape in (matrix.shape, matrix.shape[::-1])]
    if bound is None:
        blocks = min(tiles, each * PROCESSORS)
        shapes += [jax.ShapeDtypeStruct((size,), jnp.float32) for size in (1, blocks * cast_kernel.WARPS + 1)]
        plain, transposed, (scale,), _ = cute_call.call(
            cast_kernel.scale_and_cast, shapes, matrix, blocks=blocks
        )
    else:
        scale = reference.scale_for(bound, dtype)
        plain, transposed = cute_call.call(cast_kernel.cast, shapes, matrix, scale[None], blocks=tiles)
    return Operand(plain, scale), Operand(transposed, scale)


def matmul(
    *terms: tuple[Operand, Operand],
    dtype: DTypeLike,
    onto: jax.Array | None = None,
    long_sums: bool = False,
    band: int = 8,
) -> jax.Array:
    """As `reference.matmul`. The terms have the same shapes."""
    from shunter.layers.ops.fp8 import matmul_kernel

    (rows, depth), columns = terms[0][0].values.shape, len(terms[0][1].values)
    schedule = Schedule(band, -(-depth // _LONGEST_PIECE) if long_sums else 1)
    tiles = -(-rows // (PAIR * ROWS)) * -(-columns // (2 * PANEL))
    # Few tiles would leave most of the card idle, so blocks share out the contraction too.
    apart = min(PROCESSORS // PAIR // tiles, depth // 2048)
    if apart > 1 and len(terms) == 1 and onto is None:
        schedule = Schedule(band, max(apart, schedule.pieces), apart=True)
    operands = [x for a, b in terms for x in (a.values, b.values, a.scale[None], b.scale[None])]
    (result,) = cute_call.call(
        matmul_kernel.matmul,
        [jax.ShapeDtypeStruct((rows * (schedule.pieces if schedule.apart else 1), columns), dtype)],
        *(*operands, onto),
        aliases=None if onto is None else {len(operands): 0},
        schedule=schedule,
    )
    return result.reshape(-1, rows, columns).sum(0) if schedule.apart else result


ARITHMETIC = reference.Arithmetic(quantize, matmul, ALIGNMENT)
