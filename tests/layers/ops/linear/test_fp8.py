"""`linear` in FP8, on the plain JAX backend."""

import functools

import jax
import jax.numpy as jnp
import pytest

import shunter
from shunter import ops
from tests.support import stock_matmuls as stock
from tests.support.numerics import assert_close, normal
from tests.support.op_checks import (
    assert_like_the_usual_recipe,
)

linear = functools.partial(ops.linear, quantize="fp8")


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_it_rounds_as_little_as_the_usual_recipe(dtype):
    args = stock.mlp_operands((3, 11), 27, 45, dtype)
    assert_like_the_usual_recipe(linear, lambda x, kernel, dot=stock.dot: dot(x, kernel), *args[:2])


def test_the_forward_derivative_is_that_of_the_exact_matmul():
    x, kernel, tangent = normal(0, (4, 16)), normal(1, (16, 8)), normal(2, (4, 16))
    y, dy = jax.jvp(lambda x: linear(x, kernel, implementation="xla"), (x,), (tangent,))
    assert_close((y, dy), (linear(x, kernel), tangent @ kernel), 1e-6)


def test_a_second_derivative_is_near_the_exact_one():
    x, kernel = normal(0, (16,)), normal(1, (16, 8))
    hessian = jax.jit(jax.hessian(lambda x: jnp.sum(linear(x, kernel, implementation="xla") ** 2)))(x)
    assert_close(hessian, 2 * kernel @ kernel.T, 0.1)


def test_explain_says_that_a_cpu_only_imitates_fp8():
    (row,) = shunter.explain(linear, normal(0, (16, 16)), normal(1, (16, 16))).to_dict()["kernels"]
    assert row["confirmed"] == {"FP8 matmul": False}
