"""`experts` in plain JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.ops.experts.routing import Routing, routed
from shunter.layers.ops.gated_mlp import reference as gated_mlp
from shunter.layers.ops.grouped_matmul import reference as grouped
from shunter.layers.ops.matmul.matrices import as_rows, shaped_like

ACTIVATIONS = (*gated_mlp.ACTIVATIONS, "clamped_swiglu")


def experts(*operands: Any, activation: str) -> jax.Array:
    return forward(grouped.grouped_matmul, *operands, activation=activation)[0]


def in_fp8(*operands: Any, activation: str) -> jax.Array:
    return forward(grouped.in_fp8, *operands, activation=activation)[0]


def forward(
    grouped_matmul: Callable[..., jax.Array],
    x: jax.Array,
    gate: jax.Array,
    up: jax.Array,
    down: jax.Array,
    indices: jax.Array,
    weights: jax.Array,
    numbers: jax.Array,
    *biases: Any,
    activation: str,
) -> tuple[jax.Array, tuple[Routing, jax.Array, jax.Array]]:
    """Also returns the routing and the two pre-activations."""
    routing = routed(as_rows(indices), numbers)
    # Widened for the gradient, which adds up a token's rows.
    rows = routing.dispatched(as_rows(x).astype(jnp.promote_types(x.dtype, jnp.float32))).astype(x.dtype)
    gated, raised = (
        routing.plus_bias(grouped_matmul(rows, kernels, *routing.bounds), bias)
        for kernels, bias in zip((gate, up), biases, strict=True)
    )
    results = grouped_matmul(gated_mlp.product(gated, raised, activation), down, *routing.bounds)
    return shaped_like(routing.combined(results, as_rows(weights)), x), (routing, gated, raised)
