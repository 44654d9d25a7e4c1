"""The `"mosaic_tpu"` backend of the summed loss.

No chunk of logits is kept to form the gradients from, so they wait for the backward pass, as for each token.
"""

from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.ops.linear_cross_entropy.mosaic_tpu import each

supports, tilings, collectives = each.supports, each.tilings, each.collectives
residuals = f"{each.residuals}, ..., grad(4)"


def _forward_and_save(*operands: Any, **static: Any) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    *unweighted, weights = operands
    part, losses, log_sums = each.terms(*unweighted, **static)
    return part.complete(jnp.sum(losses * weights)), (*unweighted, log_sums, weights, losses)


def _backward(saved: tuple[jax.Array, ...], cotangent: jax.Array, **static: Any) -> tuple[Any, ...]:
    *unweighted, weights, losses = saved
    return *each.backward(unweighted, cotangent * weights, **static), cotangent * losses


def forward(*operands: jax.Array, **static: Any) -> jax.Array:
    return _forward_and_save(*operands, **static)[0]


vjp = (_forward_and_save, _backward)
