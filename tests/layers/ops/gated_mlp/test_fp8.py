"""`gated_mlp` in FP8, on the plain JAX backend."""

import functools

import jax
import jax.numpy as jnp
import pytest

from shunter import ops
from tests.support import stock_matmuls as stock
from tests.support.numerics import assert_as_accurate, assert_close, with_gradients
from tests.support.op_checks import (
    assert_like_the_usual_recipe,
)

gated_mlp = functools.partial(ops.gated_mlp, quantize="fp8")


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_it_rounds_as_little_as_the_usual_recipe(dtype):
    args = stock.mlp_operands((3, 11), 27, 45, dtype)
    assert_like_the_usual_recipe(gated_mlp, stock.gated_mlp, *args)


def test_biases_are_added_outside_fp8():
    """So a huge one costs the weights no range."""
    ours, plain = map(stock.with_biases, (gated_mlp, stock.gated_mlp))
    args = stock.mlp_operands((33,), 27, 45)
    args += tuple(stock.mlp_biases(*args[1::2]))
    usual = with_gradients(functools.partial(plain, dot=stock.fp8_dot), *args)
    assert_as_accurate(with_gradients(ours, *args), usual, with_gradients(plain, *args))


def test_tiny_cotangents_do_not_underflow():
    args = stock.mlp_operands((16,), 16, 32)
    y, pull_back = jax.vjp(jax.jit(gated_mlp), *args)
    assert_close([gradient * 2.0**60 for gradient in pull_back(y * 2.0**-60)], pull_back(y), 1e-6)


def test_vmap_scan_and_remat_change_nothing():
    x, *weights = stock.mlp_operands((2, 8), 16, 32)

    def looped(x, *weights):
        return jax.lax.map(lambda rows: jax.checkpoint(gated_mlp)(rows, *weights), x)

    expected = with_gradients(gated_mlp, x, *weights)
    for fn in (looped, jax.vmap(gated_mlp, (0, None, None, None))):
        assert_close(with_gradients(fn, x, *weights), expected, 1e-2)
