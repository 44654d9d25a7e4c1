"""LayerNorm on the CuTe kernel in norm_kernel.py."""

from typing import Any

import jax

from shunter.layers.ops import norm_call

supports = norm_call.unsupported
residuals = "... features, features, features"

_Operands = tuple[jax.Array, jax.Array | None, jax.Array | None]


def forward(x: jax.Array, scale: jax.Array | None, bias: jax.Array | None, **static: Any) -> jax.Array:
    return norm_call.forward(x, None, scale, bias, centered=True, **static)[0]


def _forward_and_save(
    x: jax.Array, scale: jax.Array | None, bias: jax.Array | None, **static: Any
) -> tuple[jax.Array, _Operands]:
    return forward(x, scale, bias, **static), (x, scale, bias)


def _backward(saved: _Operands, d_out: jax.Array, *, epsilon: float, **unused: Any) -> _Operands:
    return norm_call.backward(*saved, d_out, None, epsilon=epsilon, centered=True)


vjp = (_forward_and_save, _backward)
