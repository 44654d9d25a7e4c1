"""The arithmetic between the matmuls, which the three kernels share. Exponents are in base 2."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from shunter.layers.ops.attention.masking import Settings
from shunter.layers.ops.attention.mosaic_gpu import hopper, tile_masks
from shunter.layers.ops.attention.mosaic_gpu.hopper import STRIP
from shunter.layers.ops.attention.mosaic_gpu.tile_masks import Corner, Grid, Partial, TileMasks

# The log-sum-exp of a query that sees no key. It makes each of its weights 0 in the backward pass.
SEES_NOTHING = 1e30
_HIGHEST_BOUNDING_CAP = 50.0
# Adding this rounds a float32 to a whole number, and leaves that number in the low bits.
_ROUNDER = 1.5 * 2**23


def exponent_scale(settings: Settings) -> float:
    """What turns the result of `logits` into an exponent. It is left for the exponential's own FMA."""
    return (settings.soft_cap or settings.scale) * math.log2(math.e)


def are_bounded(settings: Settings, dtype: jnp.dtype) -> bool:
    """Whether the forward pass can do without a running maximum.

    exp(logit) and its sums must lie well inside the range of `dtype`, and no weight may be dropped, since
    the sum is then taken of the weights that multiply the values. Those are rounded, so that sum is too
    coarse a logsumexp to hand out.
    """
    low_cap = (settings.soft_cap or math.inf) <= _HIGHEST_BOUNDING_CAP
    return low_cap and dtype == jnp.bfloat16 and not (settings.dropout_rate or settings.return_residual)


def _capped(qk: jax.Array, settings: Settings) -> jax.Array:
    assert settings.soft_cap is not None
    return jnp.tanh(qk * (settings.scale / settings.soft_cap))


def logits(
    qk: jax.Array, partial: Partial, settings: Settings, masks: TileMasks, grid: Grid, at: Corner
) -> jax.Array:
    if settings.soft_cap is None:
        return tile_masks.hide(qk, partial, masks, grid, at, -math.inf)
    # The value is finite, and so is its square, which the cap's derivative takes.
    return tile_masks.hide(_capped(qk, settings), partial, masks, grid, at, -1e18)


def weights(logits: jax.Array, offset: jax.Array, settings: Settings) -> jax.Array:
    return jnp.exp2(logits * exponent_scale(settings) - offset)


def bounded_weights(qk: jax.Array, settings: Settings, polynomial_share: float) -> jax.Array:
    """The weights of scores that `are_bounded`, before any is hidden.

    The cap's tanh doubles the work of the special-function units. So a share of the exponentials, strip by
    strip, is left to the units that multiply and add.
    """
    exponents, strips = _capped(qk, settings) * exponent_scale(settings), []
    for strip in range(exponents.shape[1] // STRIP):
        its_turn = int((strip + 1) * polynomial_share) > int(strip * polynomial_share)
        exp2 = exp2_by_polynomial if its_turn else jnp.exp2
        strips.append(exp2(exponents[:, strip * STRIP : (strip + 1) * STRIP]))
    return lax.concatenate(strips, 1)


def exp2_by_polynomial(x: jax.Array) -> jax.Array:
    """`2 ** x` to 1.1e-4, far below bfloat16's rounding, for `abs(x) < 125`."""
    shifted = x + _ROUNDER
    # XLA, which runs the interpreter, would cancel the two constants.
    whole = (lax.optimization_barrier(shifted) if hopper.interpreted() else shifted) - _ROUNDER
    fraction = x - whole
    # The cubic through (0, 1) with the least worst relative error from -0.5 to 0.5.
    power = ((0.0550091 * fraction + 0.2422110) * fraction + 0.6932829) * fraction + 1.0
    power_bits, whole_bits = (lax.bitcast_convert_type(y, jnp.int32) for y in (power, shifted))
    return lax.bitcast_convert_type(power_bits + (whole_bits << 23), jnp.float32)


def dropped(x: jax.Array, kept: jax.Array | None) -> jax.Array:
    return x if kept is None else lax.select(kept, x, hopper.filled(x.shape, 0.0))


def dropout_mask(
    shape: tuple[int, ...], settings: Settings, masks: TileMasks, at: Corner
) -> jax.Array | None:
    return tile_masks.kept(shape, masks, at, settings.dropout_rate) if settings.dropout_rate else None


def dropout_gain(settings: Settings) -> float:
    return 1 / (1 - settings.dropout_rate)


def slopes(logits: jax.Array, weights: jax.Array, settings: Settings) -> jax.Array:
    """Times a weight's gradient less delta, this is the gradient of `qk`, less `gradient_scale`."""
    return weights if settings.soft_cap is None else weights * (1 - logits * logits)


def less_delta(weight_gradients: jax.Array, unit: jax.Array | None, delta: jax.Array) -> jax.Array:
    return (weight_gradients if unit is None else weight_gradients * unit) - delta


def gradient_scale(settings: Settings) -> float:
    return settings.scale * dropout_gain(settings)
