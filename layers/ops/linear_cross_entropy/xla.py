"""The pass over a chunk's logits in plain JAX, for any device."""

import jax
import jax.numpy as jnp

from shunter.layers.ops.linear_cross_entropy.chunked import Chunked
from shunter.layers.ops.linear_cross_entropy.objective import Objective, Statistics
from shunter.layers.ops.matmul.matrices import plus_bias


def softmax_pass(
    logits: jax.Array,
    labels: jax.Array,
    weights: jax.Array | None,
    log_sums: jax.Array | None,
    *,
    bias: jax.Array | None = None,
    columns: int,
    objective: Objective,
) -> tuple[jax.Array | None, Statistics | None]:
    capped = objective.cap(plus_bias(logits, bias)[:, :columns])
    statistics = None
    if log_sums is None:
        statistics = objective.statistics(capped, labels)
        log_sums = statistics.log_sum
    if weights is None:
        return None, statistics
    is_label = jax.nn.one_hot(labels, columns, dtype=bool)
    gradient = objective.gradient(capped, is_label, log_sums[:, None]) * weights[:, None]
    return jnp.pad(gradient.astype(logits.dtype), ((0, 0), (0, logits.shape[1] - columns))), statistics


# XLA may keep the gradient beside the logits, so a chunk is half of what the in-place kernel takes.
backend = Chunked(softmax_pass, chunk_bytes=1 << 29)
