"""The gradient of `experts` in plain JAX. Between the passes it keeps what the kernels keep.

JAX's own gradient keeps each tile's copy of its expert's weights, for every layer at once.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.ops.experts import reference
from shunter.layers.ops.gated_mlp.reference import product
from shunter.layers.ops.grouped_matmul.reference import by_contraction, grouped_matmul
from shunter.layers.ops.matmul.matrices import as_rows, shaped_like


def _forward(*shards: Any, activation: str) -> tuple[jax.Array, Any]:
    out, saved = reference.forward(grouped_matmul, *shards, activation=activation)
    return out, (shards, *saved)


def _backward(saved: Any, cotangent: jax.Array, *, activation: str) -> tuple[Any, ...]:
    # The barriers keep XLA from starting this layer's work early, and from putting any of it off.
    (shards, routing, gated, raised), cotangent = jax.lax.optimization_barrier((saved, cotangent))
    x, gate, up, down, _, weights, _, *biases = shards
    bounds, wide = routing.bounds, jnp.promote_types(x.dtype, jnp.float32)
    has_expert = routing.experts < len(gate)
    factors = jnp.where(has_expert, weights.ravel()[routing.order], 0).astype(wide)[:, None]

    dy = routing.dispatched(as_rows(cotangent))
    hidden, pull_back = jax.vjp(
        functools.partial(product, activation=activation), gated.astype(wide), raised.astype(wide)
    )
    d_hidden = grouped_matmul(dy, down.mT, *bounds).astype(wide)
    d_weights = (d_hidden * hidden).sum(1)[routing.places].reshape(weights.shape).astype(weights.dtype)
    d_down = by_contraction((hidden * factors).astype(x.dtype), dy, *bounds)
    halves = [half.astype(x.dtype) for half in pull_back(d_hidden * factors)]
    d_down, halves, x = jax.lax.optimization_barrier((d_down, halves, x))

    rows = routing.dispatched(as_rows(x))
    d_gate, d_up = (by_contraction(rows, half, *bounds) for half in halves)
    through = [grouped_matmul(half, w.mT, *bounds) for half, w in zip(halves, (gate, up), strict=True)]
    dx = shaped_like(jnp.add(*(each[routing.places].sum(1, wide) for each in through)).astype(x.dtype), x)
    d_biases = (
        None
        if bias is None
        else jax.ops.segment_sum(half.astype(wide), routing.experts, len(bias)).astype(bias.dtype)
        for bias, half in zip(biases, halves, strict=True)
    )
    return jax.lax.optimization_barrier((dx, d_gate, d_up, d_down, None, d_weights, None, *d_biases))


vjp = (_forward, _backward)
