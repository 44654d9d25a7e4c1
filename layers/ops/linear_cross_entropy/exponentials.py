"""A chunk in bfloat16 on Hopper with no pass over its logits: their matmul writes exponentials instead.

A row of the logits' gradient is those exponentials, less their sum at the label, times `weight / sum`. That
factor is one number a row, so it can multiply the small operands of the other two matmuls. The exponentials
need a shift before any logit is known. The label's logit is cheap to find, and is near enough to the largest
in all but badly mispredicted rows, which are mended afterwards.
"""

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from shunter.layers.ops.cute import call as cute_call
from shunter.layers.ops.linear_cross_entropy.objective import Objective, Statistics
from shunter.layers.ops.matmul.schedule import PANEL, Schedule, occupancy

# On an H100 this saves 6% to 8% from 256 to 2048 features, 5% at 4096, and nothing at 8192.
_FEATURES = range(256, 4096 + 1, 8)


def serves(objective: Objective, rows: int, table: jax.Array) -> bool:
    """float16 lacks the range, and cuBLAS has smaller tiles for a matmul that would leave ours idle."""
    plain = objective == Objective(objective.vocabulary)
    suits = table.shape[1] in _FEATURES and occupancy(rows, len(table)) > 0.9
    return plain and table.dtype == jnp.bfloat16 and suits


def unscaled_gradient(
    hidden: jax.Array, table: jax.Array, labels: jax.Array, columns: int
) -> tuple[jax.Array, jax.Array, Statistics]:
    """Returns the logits' gradient for weights of 1, with each row times its sum; the sums; `Statistics`."""
    from shunter.layers.ops.linear_cross_entropy import exponentials_kernel

    rows, padded = len(hidden), len(table)
    inside = jnp.clip(labels, 0, columns - 1)  # A token with any other label has a weight of 0 or NaN.
    terms = hidden.astype(jnp.float32) * table[inside]
    # Below the label's logit however the matmul rounds it, so that no row's sum is less than 1.
    floors = jnp.sum(terms - jnp.abs(terms) / 128, axis=1)
    for_each_panel = ShapeDtypeStruct((padded // PANEL, rows), jnp.float32)
    values, shifts, masses, picked = cute_call.call(
        exponentials_kernel.exponentials,
        (
            ShapeDtypeStruct((rows, padded), jnp.bfloat16),
            *(for_each_panel, for_each_panel),
            ShapeDtypeStruct((1, rows), jnp.float32),
        ),
        *(hidden, table, cute_call.as_words(floors, inside)),
        columns=columns,
        schedule=Schedule(band=16 if hidden.shape[1] <= 2048 else 4),  # A band has to stay in the L2 cache.
    )
    shift = shifts.max(0)
    sums = jnp.sum(masses * jnp.exp(shifts - shift), axis=0)
    (gradient,) = cute_call.call(
        exponentials_kernel.complete,
        [ShapeDtypeStruct(values.shape, values.dtype)],
        *(values, shifts, cute_call.as_words(floors, shift, jnp.exp(picked[0] - shift) - sums, inside)),
        aliases={0: 0},
    )
    picked = jnp.where(labels == inside, picked[0], 0)
    return gradient, sums, Statistics(shift + jnp.log(sums), picked, jnp.zeros_like(sums))
