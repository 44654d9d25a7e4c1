"""`linear_cross_entropy` in FP8, on the plain JAX backend."""

import functools

import jax
import jax.numpy as jnp
import pytest

from shunter import ops
from tests.support import stock_matmuls as stock
from tests.support.numerics import assert_as_accurate, assert_close, normal, with_gradients
from tests.support.op_checks import (
    assert_like_the_usual_recipe,
)


@pytest.mark.parametrize("chunk_size", [None, 10])
def test_the_head_rounds_as_little_as_the_usual_recipe(chunk_size):
    labels, weights = jnp.arange(45) * 2, normal(2, (45,))
    loss = functools.partial(ops.linear_cross_entropy, labels=labels, quantize="fp8", chunk_size=chunk_size)
    args = normal(0, (45, 24)), normal(1, (101, 24), scale=0.3)
    each = functools.partial(loss, reduction="none")
    assert_like_the_usual_recipe(each, functools.partial(stock.losses, labels=labels), *args)
    summed = jax.jit(jax.grad(functools.partial(loss, reduction="sum", weights=weights), (0, 1)))(*args)
    assert_close(summed, jax.jit(jax.grad(lambda *args: each(*args) @ weights, (0, 1)))(*args), 1e-5)


def test_biases_are_added_outside_fp8():
    """So a huge one costs the weights no range."""
    labels = jnp.arange(45) * 2
    args = normal(0, (45, 24)), normal(1, (101, 24), scale=0.3), normal(2, (101,)).at[1].set(-1e9)

    def ours(hidden, table, bias):
        return ops.linear_cross_entropy(
            hidden, table, labels, bias=bias, quantize="fp8", reduction="none", chunk_size=16
        )

    def plain(hidden, table, bias, dot=stock.dot):
        return stock.losses(hidden, table, labels, dot, bias=bias)

    usual = with_gradients(functools.partial(plain, dot=stock.fp8_dot), *args)
    assert_as_accurate(with_gradients(ours, *args), usual, with_gradients(plain, *args))


def test_the_head_refuses_a_forward_derivative():
    hidden, table = normal(0, (4, 16)), normal(1, (8, 16))
    loss = functools.partial(
        ops.linear_cross_entropy, labels=jnp.arange(4), quantize="fp8", implementation="xla"
    )
    with pytest.raises(NotImplementedError, match="quantize=None"):
        jax.jvp(loss, (hidden, table), (hidden, table))
