"""The loss in plain JAX, on whole logits: what the chunked backends are tested against."""

from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.ops.linear_cross_entropy.objective import Objective


def each(
    hidden: jax.Array,
    table: jax.Array,
    labels: jax.Array,
    *,
    objective: Objective,
    dtype: jnp.dtype,
    **unused: Any,
) -> jax.Array:
    logits = jnp.einsum("...f,vf->...v", hidden.astype(dtype), table.astype(dtype))
    statistics = objective.statistics(objective.cap(logits), labels)
    return objective.normaliser_term(statistics.log_sum) - objective.target_term(statistics)


def summed(
    hidden: jax.Array, table: jax.Array, labels: jax.Array, weights: jax.Array, **static: Any
) -> jax.Array:
    return jnp.sum(each(hidden, table, labels, **static) * weights)
