"""The loss in plain JAX, on whole logits: what the chunked backends are tested against."""

from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.ops.linear_cross_entropy.objective import Objective
from shunter.layers.ops.matmul.matrices import plus_bias


def each(
    hidden: jax.Array,
    table: jax.Array,
    labels: jax.Array,
    bias: jax.Array | None,
    *,
    objective: Objective,
    dtype: jnp.dtype,
    **unused: Any,
) -> jax.Array:
    logits = jnp.einsum("...f,vf->...v", hidden.astype(dtype), table.astype(dtype))
    statistics = objective.statistics(objective.cap(plus_bias(logits, bias)), labels)
    return objective.normaliser_term(statistics.log_sum) - objective.target_term(statistics)


def summed(*operands: Any, **static: Any) -> jax.Array:
    """The last operand is the tokens' weights."""
    return jnp.sum(each(*operands[:-1], **static) * operands[-1])
