"""A chunk in FP8 on Hopper, with the softmax fused into the kernels on either side of it."""

import math

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from shunter.layers.ops.cute import call as cute_call
from shunter.layers.ops.fp8 import cutlass
from shunter.layers.ops.fp8.reference import GRADIENTS, Operand, peak, scale_for
from shunter.layers.ops.linear_cross_entropy.objective import Objective, Statistics
from shunter.layers.ops.matmul.schedule import PANEL, Schedule


def serves(objective: Objective) -> bool:
    return objective.soft_cap is None and not objective.label_smoothing


def logits(hidden: Operand, table: Operand, labels: jax.Array, columns: int) -> tuple[jax.Array, Statistics]:
    from shunter.layers.ops.linear_cross_entropy import fp8_kernel

    rows, padded = len(hidden.values), len(table.values)
    logits, log_sums = cute_call.call(
        fp8_kernel.logits,
        (
            ShapeDtypeStruct((rows, padded), jnp.bfloat16),
            ShapeDtypeStruct((padded // PANEL, rows), jnp.float32),
        ),
        *(hidden.values, table.values, hidden.scale[None], table.scale[None]),
        columns=columns,
        schedule=Schedule(band=16),
    )
    picked = jnp.take_along_axis(logits, labels[:, None], axis=1, mode="clip")[:, 0].astype(jnp.float32)
    picked = jnp.where((labels >= 0) & (labels < columns), picked, 0)
    return logits, Statistics(jax.nn.logsumexp(log_sums, axis=0), picked, jnp.zeros_like(picked))


def gradient(
    logits: jax.Array, labels: jax.Array, weights: jax.Array, log_sums: jax.Array, objective: Objective
) -> tuple[Operand, Operand]:
    """The logits' gradient and its transpose. That of the padding is finite, and meets only zeros."""
    from shunter.layers.ops.linear_cross_entropy import fp8_kernel

    factors = weights * (1 + 2 * objective.z_loss * log_sums)
    scale = scale_for(peak(jnp.stack([weights, factors, factors - weights])), GRADIENTS)
    # A token that does not count gets zeros, even where the padding's exponential would overflow.
    shifts = jnp.where(weights == 0, jnp.inf, log_sums * math.log2(math.e))
    plain, transposed = cute_call.call(
        fp8_kernel.gradient,
        [ShapeDtypeStruct(shape, GRADIENTS) for shape in (logits.shape, logits.shape[::-1])],
        *(logits, cute_call.as_words(shifts, factors / scale, weights / scale, labels)),
        blocks=cutlass.tiles(logits),
    )
    return Operand(plain, scale), Operand(transposed, scale)
