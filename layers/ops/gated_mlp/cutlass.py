"""`gated_mlp` in 16 bits on Hopper: CuTe kernels where an epilogue gains, and XLA for the other matmuls."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.ops.cute import call as cute_call
from shunter.layers.ops.gated_mlp import fused_kernel
from shunter.layers.ops.gated_mlp.reference import Activation
from shunter.layers.ops.matmul.call import Term, matmul
from shunter.layers.ops.matmul.matrices import as_rows, shaped_like
from shunter.layers.ops.matmul.schedule import Schedule, occupancy

tilings = (8, 16, 4)  # Bands of rows. The weights are read from memory once for each.
residuals = "... in, in hidden, in hidden, hidden out, hidden, hidden, ... hidden, ... hidden"


def supports(*shards: jax.ShapeDtypeStruct, activation: Activation) -> str | None:
    if not isinstance(activation, str):
        return "it has kernels only for the activations that have a name"
    if shards[0].dtype not in (jnp.bfloat16, jnp.float16):
        return f"it computes in bfloat16 or float16, not {shards[0].dtype.name}"
    for weight in shards[1:4]:
        if any(size % 8 for size in weight.shape):
            return f"it needs feature sizes that are multiples of 8, and a weight is {weight.shape}"
    return cute_call.unsupported(*shards)


def at_least_two_rows(x: jax.Array) -> jax.Array:
    """The DSL drops a dimension of size 1 from a TMA descriptor, and the copy then faults."""
    return as_rows(x, 2 if x.size == x.shape[-1] else 1)


def gated_product(
    x: jax.Array,
    gate: jax.Array,
    up: jax.Array,
    *biases: jax.Array | None,
    adapters: Sequence[jax.Array | None] = (None,) * 3,
    activation: str,
    tiling: int,
    save: bool,
) -> Any:
    """The two projections, if they are to be saved, and their gated product, each as rows."""
    rows = at_least_two_rows(x)
    hidden = jax.ShapeDtypeStruct((len(rows), gate.shape[1]), x.dtype)
    return cute_call.call(
        fused_kernel.forward,
        (hidden, hidden, hidden) if save else (None, None, hidden),
        *(rows, gate, up, *(None if bias is None else bias[None] for bias in biases), *adapters),
        activation=activation,
        schedule=Schedule(tiling),
    )


def pull_back_product(
    dy: jax.Array,
    down: jax.Array,
    gated: jax.Array,
    raised: jax.Array,
    *,
    adapters: Sequence[jax.Array | None] = (None,) * 2,
    activation: str,
    tiling: int,
) -> Any:
    """The gradients of the two projections, and their gated product again."""
    return cute_call.call(
        fused_kernel.backward,
        [jax.ShapeDtypeStruct(gated.shape, gated.dtype)] * 3,
        *(dy, down, gated, raised, *adapters),
        aliases={2: 0, 3: 1},
        activation=activation,
        schedule=Schedule(tiling),
    )


def input_gradient(d_gated: jax.Array, gate: jax.Array, d_raised: jax.Array, up: jax.Array) -> jax.Array:
    if occupancy(len(d_gated), len(gate)) > 0.9:  # XLA adds the two terms up in a pass of its own.
        return matmul(Term(d_gated, gate), Term(d_raised, up), dtype=d_gated.dtype)
    return d_gated @ gate.T + d_raised @ up.T


def _forward(*operands: Any, save: bool, **static: Any) -> tuple[jax.Array, Any]:
    x, gate, up, down, *biases = operands
    *saved, product = gated_product(x, gate, up, *biases, save=save, **static)
    return shaped_like(product @ down, x), save and (*operands, *(shaped_like(s, x) for s in saved))


def _backward(saved: Any, cotangent: jax.Array, **static: Any) -> tuple[Any, ...]:
    x, gate, up, down, *biases, gated, raised = saved
    rows, dy, gated, raised = map(at_least_two_rows, (x, cotangent, gated, raised))
    d_gated, d_raised, product = pull_back_product(dy, down, gated, raised, **static)
    dx = input_gradient(d_gated, gate, d_raised, up)
    d_biases = (None if b is None else d.sum(0) for b, d in zip(biases, (d_gated, d_raised), strict=True))
    return shaped_like(dx, x), rows.T @ d_gated, rows.T @ d_raised, product.T @ dy, *d_biases


def forward(*shards: jax.Array, **static: Any) -> jax.Array:
    return _forward(*shards, **static, save=False)[0]


vjp = (functools.partial(_forward, save=True), _backward)
