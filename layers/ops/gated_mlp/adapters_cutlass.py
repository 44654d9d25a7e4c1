"""`gated_mlp` with adapters in 16 bits on Hopper."""

import functools
from typing import Any

import jax

from shunter.layers.ops.gated_mlp import adapters, cutlass
from shunter.layers.ops.gated_mlp.adapters import padded
from shunter.layers.ops.matmul.matrices import shaped_like

tilings, supports = cutlass.tilings, cutlass.supports
residuals = f"{adapters.OPERANDS}, ... hidden, ... hidden"


def _forward(*operands: Any, save: bool, **static: Any) -> tuple[Any, Any]:
    x, gate, up, down, gate_bias, up_bias, low, gate_b, up_b, down_a = operands
    small = padded(cutlass.at_least_two_rows(low), 1), padded(gate_b, 0), padded(up_b, 0)
    *saved, product = cutlass.gated_product(
        x, gate, up, gate_bias, up_bias, adapters=small, save=save, **static
    )
    results = shaped_like(product @ down, x), shaped_like(product @ down_a, x)
    return results, save and (*operands, *(shaped_like(each, x) for each in saved))


def _backward(saved: Any, cotangents: Any, **static: Any) -> tuple[Any, ...]:
    x, gate, up, down, *biases, low, gate_b, up_b, down_a, gated, raised = saved
    rows, low, dy, d_low, gated, raised = map(cutlass.at_least_two_rows, (x, low, *cotangents, gated, raised))
    small = padded(d_low, 1), padded(down_a, 1)
    d_gated, d_raised, product = cutlass.pull_back_product(dy, down, gated, raised, adapters=small, **static)
    return (
        shaped_like(cutlass.input_gradient(d_gated, gate, d_raised, up), x),
        *(rows.T @ d_gated, rows.T @ d_raised, product.T @ dy),
        *(None if bias is None else d.sum(0) for bias, d in zip(biases, (d_gated, d_raised), strict=True)),
        shaped_like(d_gated @ gate_b.T + d_raised @ up_b.T, x),
        *(low.T @ d_gated, low.T @ d_raised, product.T @ d_low),
    )


def forward(*shards: jax.Array, **static: Any) -> Any:
    return _forward(*shards, **static, save=False)[0]


vjp = (functools.partial(_forward, save=True), _backward)
