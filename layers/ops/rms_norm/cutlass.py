"""RMSNorm on the CuTe kernel in norm_kernel.py."""

from typing import Any

import jax

from shunter.layers.ops import norm_call

supports = norm_call.unsupported
residuals = "... features, features"

_Results = tuple[jax.Array, jax.Array | None]


def forward(x: jax.Array, scale: jax.Array | None, residual: jax.Array | None, **static: Any) -> _Results:
    return norm_call.forward(x, residual, scale, None, centered=False, **static)


def _forward_and_save(
    x: jax.Array, scale: jax.Array | None, residual: jax.Array | None, **static: Any
) -> tuple[_Results, _Results]:
    out, summed = forward(x, scale, residual, **static)
    return (out, summed), (x if summed is None else summed, scale)


def _backward(saved: _Results, cotangents: _Results, *, epsilon: float, **unused: Any) -> tuple[Any, ...]:
    d_out, d_summed = cotangents
    d_x, d_scale, _ = norm_call.backward(*saved, None, d_out, d_summed, epsilon=epsilon, centered=False)
    return d_x, d_scale, None if d_summed is None else d_x


vjp = (_forward_and_save, _backward)
