"""`grouped_matmul` on the CuTe kernels in kernel.py."""

from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.ops.cute import call as cute_call
from shunter.layers.ops.grouped_matmul import groups
from shunter.layers.ops.matmul.schedule import PAIR, ROWS, Schedule

residuals = "rows in, groups in out, rows, groups, groups"

_STEP = 64  # 16-bit numbers of the contraction that the matmul takes at a time.


def supports(x: jax.ShapeDtypeStruct, kernels: jax.ShapeDtypeStruct, *_: Any) -> str | None:
    if x.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it computes in bfloat16 or float16, not {x.dtype.name}"
    if any(size % 8 for size in kernels.shape[1:]):
        return f"it needs feature sizes that are multiples of 8, and the kernels are {kernels.shape}"
    if min(x.shape[0], kernels.shape[0]) < 2:  # The DSL drops such a dimension from a TMA descriptor.
        return "it needs two rows and two groups on each device"
    if max(x.shape[0] * max(kernels.shape[1:]), kernels.size) >= 2**31:
        return "it takes arrays of under 2**31 elements on each device"
    return cute_call.unsupported(x, kernels)


def by_rows(x: jax.Array, kernels: jax.Array, *bounds: jax.Array, transposed: bool) -> jax.Array:
    from shunter.layers.ops.grouped_matmul import kernel

    tiles = groups.tiles(*groups.local_bounds(*bounds), len(x), PAIR * ROWS)
    steps = jnp.where(tiles.group >= 0, -(-x.shape[1] // _STEP), 1)
    result = jax.ShapeDtypeStruct((len(x), kernels.shape[1 if transposed else 2]), x.dtype)
    table = cute_call.as_words(*tiles, steps.astype(jnp.int32))
    return cute_call.call(
        kernel.by_rows, [result], x, kernels, table, transposed=transposed, schedule=Schedule()
    )[0]


def by_contraction(x: jax.Array, cotangent: jax.Array, *bounds: jax.Array) -> jax.Array:
    from shunter.layers.ops.grouped_matmul import kernel

    starts, ends = groups.local_bounds(*bounds)
    # An empty group takes one step, over zeros.
    steps = jnp.maximum(-(-(ends - starts) // _STEP), 1)
    table = cute_call.as_words(jnp.arange(len(starts), dtype=jnp.int32), starts, ends, steps)
    result = jax.ShapeDtypeStruct((len(starts) * x.shape[1], cotangent.shape[1]), x.dtype)
    schedule = Schedule(splits=len(starts), apart=True)
    (stacked,) = cute_call.call(kernel.by_contraction, [result], x, cotangent, table, schedule=schedule)
    return stacked.reshape(len(starts), x.shape[1], -1)


def forward(*shards: jax.Array) -> jax.Array:
    return by_rows(*shards, transposed=False)


def _backward(saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    x, kernels, *bounds = saved
    dx = by_rows(cotangent, kernels, *bounds, transposed=True)
    return dx, by_contraction(x, cotangent, *bounds), None, None, None


vjp = (lambda *shards: (forward(*shards), shards), _backward)
