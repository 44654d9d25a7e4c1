"""Float32 operands on the float16 kernels.

At JAX's default precision a GPU rounds the operands of a float32 matmul to TensorFloat-32, whose 11
significant bits are those of float16. Float16 lacks only the range. So each operand is scaled by a power of
two, for each sequence and key head, until its largest element is nearly float16's. Elements down to 2^-28 of
that one keep all 11 bits. Results leave the kernels in float32.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from shunter.layers.ops.attention.masking import Band, Masks
from shunter.layers.ops.attention.mosaic_gpu.problem import Operands

TOP = 14  # A scaled operand is below 2 ** TOP.
_WIDEST_EXPONENT = 60  # So that a product of two units is still a normal float32.


class Scaled(NamedTuple):
    values: jax.Array  # [batch, length, heads, size], in float16
    unit: jax.Array  # [batch, key heads]: what a 1 among the values stands for


def scaled(x: jax.Array, key_heads: int, matters: jax.Array | None = None) -> Scaled:
    """Rows where `matters`, `[batch, length]`, is false become zeros, since padding may hold anything."""
    if matters is not None:
        x = jnp.where(matters[..., None, None], x, 0)
    by_key_head = x.reshape(*x.shape[:2], key_heads, -1)
    largest = jnp.where(jnp.isfinite(by_key_head), jnp.abs(by_key_head), 0).max((1, 3))
    unit = _power_of_two_above(largest) * 2.0**-TOP
    return Scaled(times(x, 1 / unit).astype(jnp.float16), unit)


def for_gradient(operands: Operands, units: tuple[jax.Array, ...]) -> tuple[Operands, tuple[jax.Array, ...]]:
    """Scales the weights and the scores' gradients into float16 too. Returns the units of dQ, dK and dV."""
    query_unit, key_unit, value_unit, cotangent_unit = units
    (batch, key_heads), size = value_unit.shape, operands.value.shape[3]
    # A bound on a weight's gradient less delta: that times a weight then stays below 2 ** TOP.
    deltas = jnp.where(jnp.isfinite(operands.delta), jnp.abs(operands.delta), 0).reshape(batch, key_heads, -1)
    products = cotangent_unit * value_unit
    bound = products * (size * 4.0**TOP) + deltas.max(2)
    scaled = operands._replace(
        lse=operands.lse - TOP, delta=times(operands.delta, 1 / bound, 1), gradient_unit=products / bound
    )
    return scaled, tuple(unit * 2.0**-TOP for unit in (bound * key_unit, bound * query_unit, cotangent_unit))


def _power_of_two_above(x: jax.Array) -> jax.Array:
    exponent = jnp.where(x == 0, -_WIDEST_EXPONENT, jnp.frexp(x)[1])
    return jnp.ldexp(jnp.float32(1), jnp.maximum(exponent, TOP - _WIDEST_EXPONENT))


def times(x: jax.Array, factor: jax.Array, heads_axis: int = 2) -> jax.Array:
    """Multiplies by a number for each sequence and key head."""
    by_head = jnp.repeat(factor, x.shape[heads_axis] // factor.shape[1], 1)
    return x * jnp.expand_dims(by_head, [axis for axis in range(1, x.ndim) if axis != heads_axis])


def rows_that_matter(masks: Masks, band: Band, queries: int, keys: int) -> tuple[jax.Array, jax.Array]:
    """Which queries may see a key, and which keys may be seen: `[batch, queries]` and `[batch, keys]`."""

    def side(count: int, others: int, lengths: jax.Array | None, reach: int | None, axis: int) -> jax.Array:
        positions = jnp.arange(count)[None]
        matters = positions < (count if reach is None else others + reach)
        if lengths is not None:
            matters &= positions < lengths[:, None]
        return matters if masks.dense is None else matters & masks.dense.any((1, axis))

    return (
        side(queries, keys, masks.query_lengths, band.left, 3),
        side(keys, queries, masks.key_lengths, band.right, 2),
    )
