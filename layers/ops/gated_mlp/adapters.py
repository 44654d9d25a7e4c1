"""`gated_mlp` with LoRA adapters, on the kernels that it has without.

`x @ gate + low @ gate_b` is one sum, so the adapters' terms reach the activation in the kernels' own
accumulators. In FP8 it is one matmul of `[x, low]` with the two weights stacked, and `down_a` joins `down` as
more columns.

The operands are those of the plain op, then `low` (`x` times the first factors of gate and up), `gate_b`,
`up_b` and `down_a`. The results are `hidden @ down` and `hidden @ down_a`. The gradients of the large weights
have matmuls of their own, which XLA drops when those weights are frozen.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.ops.fp8.reference import Operand
from shunter.layers.ops.gated_mlp.reference import Activation, product
from shunter.layers.ops.matmul.matrices import plus_bias

OPERANDS = "... in, in hidden, in hidden, hidden out, hidden, hidden, ... r, r hidden, r hidden, hidden s"
RULE = f"{OPERANDS} -> ... out, ... s"

_ROW_BYTES = 128  # TMA is fastest on rows that start at a multiple of this, and a tile is this deep anyway.


def reference(*operands: Any, activation: Activation) -> tuple[jax.Array, jax.Array]:
    x, gate, up, down, gate_bias, up_bias, low, gate_b, up_b, down_a = operands

    @jax.checkpoint
    def project(gated: jax.Array, raised: jax.Array, *weights: jax.Array) -> Any:
        hidden = product(gated, raised, activation)
        return tuple(jnp.dot(hidden, weight.astype(x.dtype)) for weight in weights)

    gated, raised = (
        plus_bias(jnp.dot(x, weight.astype(x.dtype)) + jnp.dot(low, b), bias)
        for weight, b, bias in ((gate, gate_b, gate_bias), (up, up_b, up_bias))
    )
    return project(gated, raised, down, down_a)


def padded(small: jax.Array, axis: int, itemsize: int = 2) -> jax.Array:
    """With zeros after its rank, which is `axis`. `itemsize` is that of the matmul's operands."""
    padding = [(0, 0)] * small.ndim
    padding[axis] = (0, -small.shape[axis] % (_ROW_BYTES // itemsize))
    return jnp.pad(small, padding)


def _joined(large: jax.Array, small: jax.Array, axis: int) -> jax.Array:
    return jnp.concatenate([large.astype(small.dtype), padded(small, axis, 1)], axis)


@dataclasses.dataclass(frozen=True)
class InFP8:
    """Both passes, from those of a plain FP8 backend. An adapter has the scale of the matrix that it joins.

    Attributes:
        plain_pull_back: Returns the gradient of `x`, the operands of each weight's gradient, and the biases'.
    """

    plain_forward: Callable[..., tuple[jax.Array, Any]]
    plain_pull_back: Callable[..., tuple[jax.Array, Any, Any]]
    matmul: Callable[..., jax.Array]

    def result(self, *operands: Any, **static: Any) -> tuple[jax.Array, jax.Array]:
        return self.forward(*operands, **static)[0]

    def forward(self, *operands: Any, **static: Any) -> tuple[tuple[jax.Array, jax.Array], Any]:
        x, gate, up, down, gate_bias, up_bias, low, gate_b, up_b, down_a = operands
        pairs = (x, low, -1), (gate, gate_b, 0), (up, up_b, 0), (down, down_a, 1)
        y, saved = self.plain_forward(*(_joined(*pair) for pair in pairs), gate_bias, up_bias, **static)
        out = down.shape[1]
        return (y[..., :out], y[..., out : out + down_a.shape[1]]), (saved, gate, up, down, gate_b, down_a)

    def backward(self, saved: Any, cotangents: Any, **static: Any) -> tuple[Any, ...]:
        saved, gate, up, down, gate_b, down_a = saved
        (features, rank), (out, down_rank) = (len(gate), len(gate_b)), (down.shape[1], down_a.shape[1])
        dx, terms, d_biases = self.plain_pull_back(saved, _joined(cotangents[0], cotangents[1], -1), **static)
        (rows_t, d_gated_t), (_, d_raised_t), (hidden_t, dy_t) = terms
        (x_t, low_t), (dy_t, d_low_t) = _split(rows_t, features), _split(dy_t, out)
        matmul = functools.partial(self.matmul, dtype=dx.dtype, long_sums=True)
        return (
            dx[..., :features],
            matmul((x_t, d_gated_t)).astype(gate.dtype),
            matmul((x_t, d_raised_t)).astype(up.dtype),
            matmul((hidden_t, dy_t)).astype(down.dtype),
            *d_biases,
            dx[..., features : features + rank],
            matmul((low_t, d_gated_t))[:rank],
            matmul((low_t, d_raised_t))[:rank],
            matmul((hidden_t, d_low_t))[:, :down_rank],
        )


def _split(operand: Operand, rows: int) -> tuple[Operand, Operand]:
    return Operand(operand.values[:rows], operand.scale), Operand(operand.values[rows:], operand.scale)
