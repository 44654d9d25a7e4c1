"""The activations and their derivatives as device code. Importing this file imports the CuTe DSL."""

import math
from collections.abc import Sequence

from cutlass import Float32, cute

from shunter.layers.ops.cute.words import LOG2_E, exp2, ptx

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715


def _activate(name: str, x: Float32) -> tuple[Float32, Float32]:
    """The value and the slope. The compiler drops the slope where it is not used."""
    if name == "silu":
        share = cute.arch.rcp_approx(1.0 + exp2(x * -LOG2_E))
        value = x * share
        return value, share + value * (1.0 - share)
    if name == "gelu":  # (1 + tanh z) / 2 is the sigmoid of 2 z.
        square = x * x
        share = cute.arch.rcp_approx(
            1.0 + exp2(x * (square * (-LOG2_E * _GELU_CUBIC) - LOG2_E * _GELU_LINEAR))
        )
        value = x * share
        return value, share + value * (1.0 - share) * (square * (3 * _GELU_CUBIC) + _GELU_LINEAR)
    if name == "gelu_exact":
        share = Float32(cute.math.erf(x * math.sqrt(0.5))) * 0.5 + 0.5
        return x * share, share + x * exp2(x * x * (-0.5 * LOG2_E)) * (2 * math.pi) ** -0.5
    assert name == "relu", name
    return ptx("max.NaN.f32 $0, $2, 0f00000000; set.gt.f32.f32 $1, $2, 0f00000000;", [Float32] * 2, x)


def product(name: str, gates: Sequence[Float32], ups: Sequence[Float32]) -> list[Float32]:
    return [_activate(name, gate)[0] * up for gate, up in zip(gates, ups, strict=True)]


def product_and_slopes(name: str, gates: Sequence[Float32], ups: Sequence[Float32]) -> list[list[Float32]]:
    """The product, and its derivatives by the gates and by the ups."""
    values, slopes = zip(*(_activate(name, gate) for gate in gates), strict=True)
    return [*([x * up for x, up in zip(xs, ups, strict=True)] for xs in (values, slopes)), list(values)]


def product_and_gradients(
    name: str, gates: Sequence[Float32], ups: Sequence[Float32], cotangents: Sequence[Float32]
) -> tuple[list[Float32], list[Float32], list[Float32]]:
    """The product, and the gradients of the gates and of the ups."""
    products, d_gates, d_ups = [], [], []
    for gate, up, cotangent in zip(gates, ups, cotangents, strict=True):
        value, slope = _activate(name, gate)
        products.append(value * up)
        d_gates.append(cotangent * up * slope)
        d_ups.append(cotangent * value)
    return products, d_gates, d_ups
