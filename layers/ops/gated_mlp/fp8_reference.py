"""Both passes of `gated_mlp` in FP8, in plain JAX. It rounds where the Hopper kernels do."""

from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.ops.fp8.reference import GRADIENTS, VALUES, matmul, quantize
from shunter.layers.ops.gated_mlp.reference import Activation, product
from shunter.layers.ops.matrices import as_rows, shaped_like


def _widened(*matrices: jax.Array) -> list[jax.Array]:
    return [matrix.astype(jnp.float32) for matrix in matrices]


def result(*operands: jax.Array, activation: Activation) -> jax.Array:
    return forward(*operands, activation=activation)[0]


def forward(
    x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array, *, activation: Activation
) -> tuple[jax.Array, Any]:
    rows, rows_t = quantize(as_rows(x), VALUES)
    weights, (gate_t, up_t, down_t) = zip(*(quantize(w, VALUES) for w in (gate, up, down)), strict=True)
    gated, raised = matmul((rows, gate_t), dtype=jnp.bfloat16), matmul((rows, up_t), dtype=jnp.bfloat16)
    hidden, _ = quantize(product(gated.astype(jnp.float32), raised.astype(jnp.float32), activation), VALUES)
    return shaped_like(matmul((hidden, down_t), dtype=x.dtype), x), (rows_t, *weights, gated, raised)


def backward(saved: Any, cotangent: jax.Array, *, activation: Activation) -> tuple[jax.Array, ...]:
    rows_t, gate, up, down, gated, raised = saved
    dtype = cotangent.dtype
    dy, dy_t = quantize(as_rows(cotangent), GRADIENTS)
    # Without the barrier XLA would keep the forward pass's product, rather than make it again.
    gated, raised, d_hidden = _widened(
        *jax.lax.optimization_barrier((gated, raised, matmul((dy, down), dtype=jnp.bfloat16)))
    )
    hidden, pull_back = jax.vjp(lambda gated, raised: product(gated, raised, activation), gated, raised)
    (d_gated, d_gated_t), (d_raised, d_raised_t) = (quantize(d, GRADIENTS) for d in pull_back(d_hidden))
    return (
        shaped_like(matmul((d_gated, gate), (d_raised, up), dtype=dtype), cotangent),
        matmul((rows_t, d_gated_t), dtype=dtype),
        matmul((rows_t, d_raised_t), dtype=dtype),
        matmul((quantize(hidden, VALUES)[1], dy_t), dtype=dtype),
    )
