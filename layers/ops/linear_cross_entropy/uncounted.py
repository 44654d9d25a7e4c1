"""Keeps the tokens that do not count out of the loss, whatever their rows of `hidden` hold.

A weight of 0 is not enough: 0 times NaN is NaN, and in FP8 a large row would set the scale of all the others.
So those rows become zeros before any backend sees them. Their labels go too: a word that the bias rules out
has an infinite loss.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

_LARGEST = 2.0**40  # No model's state, and a z-loss can still square its logits.


def cleared(
    hidden: jax.Array, labels: jax.Array, weights: jax.Array, ignored: jax.Array, dtype: jnp.dtype
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The first three, with zeros, no label and no gradient at the tokens that nothing needs."""
    # The gradient of a weight is its token's loss, at 0 too. Unless that is asked for, XLA drops this test.
    has_loss = jnp.all(jnp.abs(hidden.astype(dtype)).astype(jnp.float32) < _LARGEST, axis=-1)
    unweighted = ignored | (weights == 0)
    unneeded = ignored | (unweighted & ~(_is_differentiated(weights) & _beside(has_loss, unweighted)))
    hidden = jnp.where(_beside(unneeded, hidden)[..., None], 0, hidden)
    return hidden, jnp.where(unneeded, -1, labels), jnp.where(unneeded, 0, weights)


@jax.custom_jvp
def _is_differentiated(array: jax.Array) -> jax.Array:
    return jnp.array(False)


@functools.partial(_is_differentiated.defjvp, symbolic_zeros=True)
def _under_a_derivative(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    # A derivative further out may still vary it.
    answer = _is_differentiated(*primals) | (not isinstance(tangents[0], SymbolicZero))
    return answer, SymbolicZero(jax.typeof(answer).to_tangent_aval())


def _beside(flags: jax.Array, array: jax.Array) -> jax.Array:
    """Explicit axes may split the labels one way and `hidden` another. Then the flags move."""
    own, wanted = (jax.typeof(x).sharding for x in (flags, array))
    spec = wanted.spec.partitions[: flags.ndim]
    if not (any(own.spec.partitions) and any(wanted.spec.partitions)) or own.spec.partitions == spec:
        return flags
    return jax.reshard(flags, wanted.update(spec=jax.P(*spec)))
