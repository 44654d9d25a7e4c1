"""The arithmetic between the matmuls, which the three kernels share. Exponents are in base 2."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from shunter.layers.ops.attention.masking import Settings
from shunter.layers.ops.attention.mosaic_gpu import hopper, tile_masks
from shunter.layers.ops.attention.mosaic_gpu.tile_masks import Corner, Grid, Partial, TileMasks

# The log-sum-exp of a query that sees no key. It makes each of its weights 0 in the backward pass.
SEES_NOTHING = 1e30


def exponent_scale(settings: Settings) -> float:
    """What turns the result of `logits` into an exponent. It is left for the exponential's own FMA."""
    return (settings.soft_cap or settings.scale) * math.log2(math.e)


def logits(
    products: jax.Array, partial: Partial, settings: Settings, masks: TileMasks, grid: Grid, at: Corner
) -> jax.Array:
    if settings.soft_cap is None:
        return tile_masks.hide(products, partial, masks, grid, at, -math.inf)
    # The value is finite, and so is its square, which the cap's derivative takes.
    return tile_masks.hide(
        jnp.tanh(products * (settings.scale / settings.soft_cap)), partial, masks, grid, at, -1e18
    )


def weights(logits: jax.Array, offset: jax.Array | float, settings: Settings) -> jax.Array:
    return jnp.exp2(logits * exponent_scale(settings) - offset)


def dropped(x: jax.Array, kept: jax.Array | None) -> jax.Array:
    return x if kept is None else lax.select(kept, x, hopper.filled(x.shape, 0.0))


def dropout_mask(
    shape: tuple[int, ...], settings: Settings, masks: TileMasks, at: Corner
) -> jax.Array | None:
    return tile_masks.kept(shape, masks, at, settings.dropout_rate) if settings.dropout_rate else None


def dropout_gain(settings: Settings) -> float:
    return 1 / (1 - settings.dropout_rate)


def slopes(logits: jax.Array, weights: jax.Array, settings: Settings) -> jax.Array:
    """Times a weight's gradient less delta, this is the raw product's gradient, less `gradient_scale`."""
    return weights if settings.soft_cap is None else weights * (1 - logits * logits)


def gradient_scale(settings: Settings) -> float:
    return settings.scale * dropout_gain(settings)
