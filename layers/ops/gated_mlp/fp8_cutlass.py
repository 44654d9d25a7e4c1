"""`gated_mlp` in FP8 on Hopper. The wide operands leave a product's epilogue already scaled and transposed.

Their scales must therefore be known before they exist. The gated product's is guessed, then checked. Those of
the gradients come from a bound, which wastes some of e5m2's range and cannot overflow.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from shunter.layers.ops import cute_call
from shunter.layers.ops.fp8 import cutlass
from shunter.layers.ops.fp8.reference import EXPECTED, GRADIENTS, VALUES, Operand, scale_for
from shunter.layers.ops.gated_mlp import fp8_kernel, reference
from shunter.layers.ops.matmul.schedule import PROCESSORS, Schedule
from shunter.layers.ops.matrices import as_rows, shaped_like

_SAMPLE = 128
# At this ratio of the largest value to the mean, subnormal numbers add a tenth to the rounding's variance.
_HEADROOM = 2.0**13
_STEEPEST_SLOPE = 1.13  # Of any named activation. None of them exceeds its argument in magnitude, either.

tilings = (16, 8, 32)
expects = EXPECTED


def supports(*shards: ShapeDtypeStruct, activation: reference.Activation) -> str | None:
    if not isinstance(activation, str):
        return "it has kernels only for the activations that have a name"
    return cutlass.unsupported(*shards)


def _guess_scale(rows: jax.Array, gate: jax.Array, up: jax.Array, activation: str) -> jax.Array:
    """A scale for the gated product that suits a small sample of it."""
    rows = rows[:: max(1, len(rows) // _SAMPLE)]
    gated, raised = (
        jnp.dot(rows, w[:, :_SAMPLE].astype(rows.dtype), preferred_element_type=jnp.float32)
        for w in (gate, up)
    )
    return scale_for(jnp.mean(jnp.abs(reference.product(gated, raised, activation))) * _HEADROOM, VALUES)


def _longest_row(matrix: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.max(jnp.sum(jnp.square(matrix.astype(jnp.float32)), axis=1)))


def _forward(
    x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array, *, activation: str, tiling: int
) -> tuple[jax.Array, Any]:
    matrix = as_rows(x, cutlass.ALIGNMENT)
    rows, rows_t = cutlass.quantize(matrix, VALUES)
    weights, (gate_t, up_t, down_t) = zip(
        *(cutlass.quantize(w, VALUES, through=x.dtype) for w in (gate, up, down)), strict=True
    )
    guess = _guess_scale(matrix, gate, up, activation)

    shape = (len(matrix), len(down))
    wide, narrow = ShapeDtypeStruct(shape, jnp.bfloat16), ShapeDtypeStruct(shape, VALUES)
    factors = jnp.stack([rows.scale * gate_t.scale, rows.scale * up_t.scale, 1 / guess])
    peaks, gated, raised, hidden = cute_call.call(
        fp8_kernel.forward,
        (ShapeDtypeStruct((3,), jnp.float32), wide, wide, narrow),
        *(rows.values, gate_t.values, up_t.values, factors, jnp.zeros(3, jnp.float32)),
        aliases={4: 0},
        activation=activation,
        schedule=Schedule(tiling),
        hint=".cs",
    )
    tight = scale_for(peaks[2], VALUES)
    scale = jnp.where(tight <= guess, guess, tight)
    (hidden,) = cute_call.call(
        fp8_kernel.mend,
        (narrow,),
        *(jnp.stack([guess, scale]), gated, raised, hidden),
        aliases={3: 0},
        activation=activation,
        processors=PROCESSORS,
    )
    # By Cauchy and Schwarz, no gradient of a pre-activation exceeds this times the cotangent's longest row.
    gain = _longest_row(weights[2].values) * down_t.scale * jnp.maximum(peaks[0], _STEEPEST_SLOPE * peaks[1])
    y = shaped_like(cutlass.matmul((Operand(hidden, scale), down_t), dtype=x.dtype), x)
    return y, ((gate, up, down), rows_t, *weights, gated, raised, tight, gain)


def _backward(saved: Any, cotangent: jax.Array, *, activation: str, tiling: int) -> tuple[jax.Array, ...]:
    operands, rows_t, gate, up, down, gated, raised, hidden_scale, gain = saved
    dtype, matrix = cotangent.dtype, as_rows(cotangent, cutlass.ALIGNMENT)
    longest = _longest_row(matrix)
    dy, dy_t = cutlass.quantize(matrix, GRADIENTS, longest)
    # Rounding can lengthen a row by an eighth.
    scale = scale_for(1.125 * longest * gain, GRADIENTS)

    plain, transposed = (
        ShapeDtypeStruct(gated.shape, GRADIENTS),
        ShapeDtypeStruct(gated.shape[::-1], GRADIENTS),
    )
    *gradients, hidden_t = cute_call.call(
        fp8_kernel.backward,
        (plain, plain, transposed, transposed, ShapeDtypeStruct(transposed.shape, VALUES)),
        *(
            dy.values,
            down.values,
            jnp.stack([dy.scale * down.scale / scale, 1 / hidden_scale]),
            gated,
            raised,
        ),
        activation=activation,
        schedule=Schedule(tiling),
        hint=".cs",
        height=4,
        across=4,
        early=True,
    )
    d_gated, d_raised, d_gated_t, d_raised_t = (Operand(values, scale) for values in gradients)
    terms = (rows_t, d_gated_t), (rows_t, d_raised_t), (Operand(hidden_t, hidden_scale), dy_t)
    return (
        shaped_like(cutlass.matmul((d_gated, gate), (d_raised, up), dtype=dtype), cotangent),
        *(cutlass.matmul(term, dtype=dtype).astype(w.dtype) for term, w in zip(terms, operands, strict=True)),
    )


def forward(*shards: jax.Array, **static: Any) -> jax.Array:
    return _forward(*shards, **static)[0]


vjp = (_forward, _backward)
