"""The Mosaic TPU kernels of `gated_mlp` in the interpreter, on two cores, with its race detector on."""

import functools

import jax
import jax.numpy as jnp
import pytest

import shunter
from shunter import ops
from tests.support.numerics import normal
from tests.support.op_checks import assert_right_on_tpu, slow

pytestmark = pytest.mark.usefixtures("small_tpu_and_no_race")

BF16, F32 = jnp.bfloat16, jnp.float32


@pytest.mark.parametrize(
    ("activation", "dtype"), [("silu", BF16), slow("gelu", F32), slow("gelu_exact", F32), slow("relu", F32)]
)
def test_gated_mlp(activation, dtype):
    act = (
        functools.partial(jax.nn.gelu, approximate=False)
        if activation == "gelu_exact"
        else getattr(jax.nn, activation)
    )

    def plain(x, *weights):
        gate, up, down = (weight.astype(x.dtype) for weight in weights)
        return (act(x @ gate) * (x @ up)) @ down

    weights = (normal(seed, shape, scale=0.2) for seed, shape in enumerate([(24, 300), (24, 300), (300, 20)]))
    assert_right_on_tpu(
        functools.partial(ops.gated_mlp, activation=activation),
        plain,
        normal(3, (2, 150, 24), dtype),
        *weights,
    )


def test_what_the_kernels_cannot_take_falls_back_with_the_reason():
    with pytest.raises(shunter.FallbackError, match="activations that have a name"):
        jax.eval_shape(
            lambda x: ops.gated_mlp(x, x[0], x[0], x[0], activation=jnp.tanh),
            jax.ShapeDtypeStruct((8, 8, 8), F32),
        )
