"""Both passes of `experts` on given grouped matmuls. Between them it keeps just the pre-activations."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.ops.experts.reference import product
from shunter.layers.ops.experts.routing import Routing, routed
from shunter.layers.ops.matmul.matrices import as_rows, shaped_like


@dataclasses.dataclass(frozen=True)
class Passes:
    by_rows: Callable[..., jax.Array]  # `x @ kernels[group]`, or with `transposed` its transpose.
    by_contraction: Callable[..., jax.Array]  # Each group's `x.T @ y`.

    def result(self, *shards: Any, activation: str) -> jax.Array:
        return self.forward(*shards, activation=activation)[0]

    def forward(self, *shards: Any, activation: str) -> tuple[jax.Array, Any]:
        x, gate, up, down, indices, weights, numbers, *biases = shards
        routing = routed(as_rows(indices), numbers)
        rows = routing.dispatched(as_rows(x))
        gated, raised = (
            routing.plus_bias(self.by_rows(rows, kernels, *routing.bounds, transposed=False), bias)
            for kernels, bias in zip((gate, up), biases, strict=True)
        )
        hidden = product(*_widened(gated, raised), activation=activation).astype(x.dtype)
        results = self.by_rows(hidden, down, *routing.bounds, transposed=False)
        return shaped_like(routing.combined(results, as_rows(weights)), x), (shards, routing, gated, raised)

    def backward(self, saved: Any, cotangent: jax.Array, *, activation: str) -> tuple[Any, ...]:
        # Without the barrier XLA would keep the forward pass's rows and product, and not make them again.
        (x, gate, up, down, _, weights, _, *biases), routing, *before = jax.lax.optimization_barrier(saved)
        bounds, dy = routing.bounds, routing.dispatched(as_rows(cotangent))
        # A routing weight can multiply the hidden row in place of the result, which is then not needed.
        weight, unweighted = _widened(
            weights.reshape(-1, 1)[routing.order], self.by_rows(dy, down, *bounds, transposed=True)
        )
        hidden, pull_back = jax.vjp(
            lambda *halves: product(*halves, activation=activation), *_widened(*before)
        )
        d_weights = (hidden * unweighted).sum(1)[routing.places].reshape(weights.shape).astype(weights.dtype)
        d_gated, d_raised = (half.astype(x.dtype) for half in pull_back(unweighted * weight))
        d_down = self.by_contraction((hidden * weight).astype(x.dtype), dy, *bounds)

        rows = routing.dispatched(as_rows(x))
        d_gate, d_up = (self.by_contraction(rows, half, *bounds) for half in (d_gated, d_raised))
        through_gate, through_up = _widened(
            self.by_rows(d_gated, gate, *bounds, transposed=True),
            self.by_rows(d_raised, up, *bounds, transposed=True),
        )
        dx = shaped_like(routing.combined(through_gate + through_up), x).astype(x.dtype)
        d_biases = (
            None if bias is None else self._sums(half, routing)
            for bias, half in zip(biases, (d_gated, d_raised), strict=True)
        )
        return dx, d_gate, d_up, d_down, None, d_weights, None, *d_biases

    def _sums(self, rows: jax.Array, routing: Routing) -> jax.Array:
        """Each expert's sum of its rows. As a matmul it needs no atomics, and 8 is the narrowest one."""
        return self.by_contraction(jnp.ones((len(rows), 8), rows.dtype), rows, *routing.bounds)[:, 0]


def _widened(*arrays: jax.Array) -> list[jax.Array]:
    return [x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in arrays]
