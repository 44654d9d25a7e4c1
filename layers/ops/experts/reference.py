"""`experts` in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.ops.experts.routing import routed
from shunter.layers.ops.gated_mlp import reference as gated_mlp
from shunter.layers.ops.grouped_matmul.reference import grouped_matmul
from shunter.layers.ops.matmul.matrices import as_rows, shaped_like

ACTIVATIONS = (*gated_mlp.ACTIVATIONS, "clamped_swiglu")
_LIMIT, _SHARPNESS = 7.0, 1.702  # Those of gpt-oss.


def product(gated: jax.Array, raised: jax.Array, *, activation: str) -> jax.Array:
    if activation != "clamped_swiglu":
        return gated_mlp.product(gated, raised, activation)
    gated = jnp.minimum(gated, _LIMIT)
    return gated * jax.nn.sigmoid(_SHARPNESS * gated) * (jnp.clip(raised, -_LIMIT, _LIMIT) + 1)


def experts(
    x: jax.Array,
    gate: jax.Array,
    up: jax.Array,
    down: jax.Array,
    indices: jax.Array,
    weights: jax.Array,
    numbers: jax.Array,
    *biases: Any,
    activation: str,
) -> jax.Array:
    routing = routed(as_rows(indices), numbers)
    # Widened for the gradient, which adds up a token's rows.
    rows = routing.dispatched(as_rows(x).astype(jnp.promote_types(x.dtype, jnp.float32))).astype(x.dtype)
    gated, raised = (
        routing.plus_bias(grouped_matmul(rows, kernels, *routing.bounds), bias)
        for kernels, bias in zip((gate, up), biases, strict=True)
    )
    results = grouped_matmul(product(gated, raised, activation=activation), down, *routing.bounds)
    return shaped_like(routing.combined(results, as_rows(weights)), x)
