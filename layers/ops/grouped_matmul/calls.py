"""Calls the grouped kernels from JAX. This file imports without the CuTe DSL."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from shunter.layers.ops.cute import call as cute_call
from shunter.layers.ops.fp8 import cutlass as fp8
from shunter.layers.ops.fp8.reference import VALUES, Operand
from shunter.layers.ops.grouped_matmul import groups
from shunter.layers.ops.matmul.schedule import PAIR, ROWS, pair_tiles

# Which axes of the kernels are a matmul's columns, its contraction and the groups.
FORWARD, BACKWARD = (2, 1, 0), (1, 2, 0)
FP8_FORWARD = (0, 2, 1)  # Of the transpose that `quantize_kernels` makes.
# Up to this many rows, the tensor cores' own FP8 sum shrinks by under 0.1%. See matmul/main_loops.py.
LONGEST_DIRECT_SUM = 1536


def unsupported(x: jax.ShapeDtypeStruct, kernels: jax.ShapeDtypeStruct, multiple: int) -> str | None:
    if x.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it computes in bfloat16 or float16, not {x.dtype.name}"
    if any(size % multiple for size in kernels.shape[1:]):
        return f"it needs feature sizes that are multiples of {multiple}, and the kernels are {kernels.shape}"
    if min(x.shape[0], kernels.shape[0]) < 2:  # The DSL drops such a dimension from a TMA descriptor.
        return "it needs two rows and two groups on each device"
    if max((x.shape[0] + ROWS * kernels.shape[0]) * max(kernels.shape[1:]), kernels.size) >= 2**31:
        return "it takes arrays of under 2**31 elements on each device"
    return cute_call.unsupported(x, kernels)


def row_table(starts: jax.Array, ends: jax.Array, rows: int, *, zeros: bool) -> jax.Array:
    """The tiles of `by_rows`. Rows that are in no group become `zeros`, or else are not written."""
    group, start, end = groups.tiles(starts, ends, rows, PAIR * ROWS)
    return cute_call.as_words(group, start, end if zeros else jnp.where(group < 0, start, end))


def by_rows(
    terms: Sequence[tuple[jax.Array, jax.Array]],
    order: tuple[int, int, int],
    table: jax.Array,
    dtype: DTypeLike,
    scale: jax.Array | None = None,
) -> jax.Array:
    """The sum of `x @ kernels[group]` over the terms."""
    from shunter.layers.ops.grouped_matmul import kernel

    result = jax.ShapeDtypeStruct((len(terms[0][0]), terms[0][1].shape[order[0]]), dtype)
    operands = *(each for term in terms for each in term), table, None if scale is None else scale[None]
    return cute_call.call(kernel.by_rows, [result], *operands, order=order)[0]


def by_contraction(left: jax.Array, right: jax.Array, *bounds: jax.Array) -> jax.Array:
    """Each group's `left.T @ right`."""
    from shunter.layers.ops.grouped_matmul import kernel

    table = cute_call.as_words(jnp.arange(len(bounds[0]), dtype=jnp.int32), *bounds)
    return _stacked(kernel.by_contraction, (left.shape[1], right.shape[1]), left.dtype, table, left, right)


def by_fp8_contraction(
    left: Operand, right: Operand, bounds: Sequence[jax.Array], dtype: DTypeLike
) -> jax.Array:
    """Each group's `left @ right.T`, over its columns of both, which are a multiple of 128."""
    from shunter.layers.ops.grouped_matmul import kernel

    each = len(left.values), len(right.values)
    operands = left.values, right.values, left.scale[None], right.scale[None]
    return _stacked(
        kernel.by_fp8_contraction, each, dtype, *short_and_long(pair_tiles(*each), *bounds), *operands
    )


def short_and_long(tiles_a_group: int, starts: jax.Array, ends: jax.Array) -> list[jax.Array]:
    """Two tables of every group. Each begins with its own groups, and says how many tiles those have."""
    is_long = ends - starts > LONGEST_DIRECT_SUM
    order = jnp.argsort(is_long, stable=True).astype(jnp.int32)
    return [
        cute_call.as_words(at, starts[at], ends[at], jnp.full_like(at, own.sum() * tiles_a_group))
        for at, own in ((order, ~is_long), (order[::-1], is_long))
    ]


def _stacked(launch: Any, each: tuple[int, int], dtype: DTypeLike, *operands: jax.Array) -> jax.Array:
    """The first operand is a table of the groups."""
    result = jax.ShapeDtypeStruct((len(operands[0]) * each[0], each[1]), dtype)
    return cute_call.call(launch, [result], *operands)[0].reshape(-1, *each)


def quantize_kernels(kernels: jax.Array, through: DTypeLike) -> tuple[jax.Array, jax.Array, jax.Array]:
    """In FP8 for `FP8_FORWARD` and for `BACKWARD`, and the one scale of all groups."""
    plain, transposed = fp8.quantize(kernels.reshape(-1, kernels.shape[2]), VALUES, through=through)
    return transposed.values.reshape(-1, *kernels.shape[:2]), plain.values.reshape(kernels.shape), plain.scale


def transposed_rows(
    x: jax.Array, rows: jax.Array, scale: jax.Array, dtype: DTypeLike, factors: jax.Array | float = 1.0
) -> Operand:
    """`(x[rows] * factors[:, None]).T` in FP8. Row -1 is zeros."""
    from shunter.layers.ops.grouped_matmul import transpose_kernel

    picks = cute_call.as_words(jnp.maximum(rows, 0), jnp.where(rows < 0, 0, factors / scale))
    result = jax.ShapeDtypeStruct((x.shape[1], len(rows)), dtype)
    return Operand(cute_call.call(transpose_kernel.transpose, [result], x, picks)[0], scale)
