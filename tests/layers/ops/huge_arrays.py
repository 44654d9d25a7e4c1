"""The last rows of arrays of over 2**31 elements, on a card. test_huge_arrays.py runs these."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shunter import ops
from tests.layers.ops.attention.cases import CAUSAL, Case
from tests.support import stock_matmuls, stock_passes
from tests.support.numerics import assert_close, normal, with_gradients

pytestmark = pytest.mark.gpu

BF16 = jnp.bfloat16


def test_attention():
    case = Case(128, 128, CAUSAL, heads=(32, 1))
    batch = 2**31 // (128 * 32 * 128) + 1

    @jax.jit
    def last_of_many(*arrays):
        many = (jnp.pad(x, ((batch - 1, 0), (0, 0), (0, 0), (0, 0))) for x in arrays)
        return case.function("mosaic_gpu")(*many)[-1:]

    assert_close(
        with_gradients(last_of_many, *case.arrays()),
        with_gradients(jax.jit(case.function("xla")), *case.arrays()),
        1e-2,
    )


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "rotary"])
@pytest.mark.usefixtures("cutlass_and_true_float32")
def test_passes(name):
    tail, scale = normal(0, (16, 2048), BF16), normal(1, (2048,))

    def rotary(x):
        angles = jnp.full((len(x), 32), 0.7)
        return ops.rotary(x.reshape(-1, 32, 64), angles, -angles).reshape(x.shape)

    @functools.partial(jax.jit, static_argnums=1)
    def last_rows(tail, padding):
        x = jnp.pad(tail, ((padding, 0), (0, 0)))
        fn = rotary if name == "rotary" else functools.partial(getattr(ops, name), scale=scale)
        out, pull_back = jax.vjp(fn, x)
        out, cotangent = jax.lax.optimization_barrier((out[-16:], x))  # So that two such arrays are enough.
        return out, pull_back(cotangent)[0][-16:]

    np.testing.assert_equal(*(stock_passes.widened(last_rows(tail, padding)) for padding in (2**20 - 8, 0)))


@pytest.mark.usefixtures("cutlass_and_true_float32")
def test_loss():
    hidden, table, labels = stock_passes.loss_inputs((16400,), 64, 2**17, BF16)

    def last_rows(hidden, labels):
        loss = functools.partial(ops.linear_cross_entropy, reduction="sum", chunk_size=len(labels))
        return jax.jit(jax.grad(loss))(hidden, table, labels)[-16:]

    assert_close(last_rows(hidden, labels), last_rows(hidden[-16:], labels[-16:]), 1e-2)


def linear_in_fp8(x, kernel, *_):
    return ops.linear(x, kernel, quantize="fp8")


@pytest.mark.parametrize(("op", "features", "hidden"), [(ops.gated_mlp, 64, 8192), (linear_in_fp8, 8192, 64)])
@pytest.mark.usefixtures("cutlass_and_true_float32")
def test_matmuls(op, features, hidden):
    x, *weights = stock_matmuls.mlp_operands((272,), features, hidden, BF16)
    last = jax.jit(lambda x, *weights: op(jnp.pad(x, ((2**18, 0), (0, 0))), *weights)[2**18 :])(x, *weights)
    assert_close(last, jax.jit(op)(x, *weights), 5e-3)
