"""The FP8 recipe, on the plain JAX backend."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shunter
from shunter import ops
from shunter.layers.ops.fp8 import reference as fp8
from tests.support import stock_matmuls as stock
from tests.support.numerics import assert_as_accurate, assert_close, normal, relative_error, with_gradients

linear = functools.partial(ops.linear, quantize="fp8")
gated_mlp = functools.partial(ops.gated_mlp, quantize="fp8")


def assert_like_the_usual_recipe(ours, plain, *args):
    ours, exact = with_gradients(ours, *args), with_gradients(plain, *stock.widened(args))
    assert_as_accurate(ours, with_gradients(functools.partial(plain, dot=stock.fp8_dot), *args), exact)
    # Less error than this would mean that a product was not rounded at all.
    assert min(jax.tree.leaves(jax.tree.map(relative_error, ours[1], exact[1]))) > 0.015


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_linear_and_gated_mlp_round_as_little_as_the_usual_recipe(dtype):
    args = stock.mlp_operands((3, 11), 27, 45, dtype)
    assert_like_the_usual_recipe(linear, lambda x, kernel, dot=stock.dot: dot(x, kernel), *args[:2])
    assert_like_the_usual_recipe(gated_mlp, stock.gated_mlp, *args)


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
    operands, labels = stock.mlp_operands((33,), 27, 45), jnp.arange(45) * 2
    loss = functools.partial(ops.linear_cross_entropy, quantize="fp8", reduction="none", chunk_size=16)
    for ours, plain, args in [
        (
            *map(stock.with_biases, (gated_mlp, stock.gated_mlp)),
            (*operands, *stock.mlp_biases(*operands[1::2])),
        ),
        (
            lambda hidden, table, bias: loss(hidden, table, labels, bias=bias),
            lambda hidden, table, bias, dot=stock.dot: stock.losses(hidden, table, labels, dot, bias=bias),
            (normal(0, (45, 24)), normal(1, (101, 24), scale=0.3), normal(2, (101,)).at[1].set(-1e9)),
        ),
    ]:
        usual = with_gradients(functools.partial(plain, dot=stock.fp8_dot), *args)
        assert_as_accurate(with_gradients(ours, *args), usual, with_gradients(plain, *args))


@pytest.mark.parametrize("dtype", [fp8.VALUES, fp8.GRADIENTS])
def test_a_scale_is_the_least_power_of_two_that_fits(dtype):
    largest = float(jnp.finfo(dtype).max)
    peaks = np.append(np.exp(np.random.default_rng(0).uniform(-60, 88, 500)), [largest, 3.4e38])
    scales = np.asarray(fp8.scale_for(jnp.asarray(peaks, jnp.float32), dtype), np.float64)
    np.testing.assert_array_equal(scales, 2 ** np.ceil(np.log2(peaks / largest)))


def test_zeros_and_outliers_stay_finite_and_infinity_shows():
    x, *weights = stock.mlp_operands((16,), 16, 32)
    run = jax.jit(lambda *args: (with_gradients(linear, *args[:2]), with_gradients(gated_mlp, *args)))
    assert not any(leaf.any() for leaf in jax.tree.leaves(run(0 * x, *(0 * w for w in weights))))
    for outlier in (1e4, 1e15):
        results = run(x.at[3, 5].set(outlier), *weights)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))
        assert_close(results[0][0], x.at[3, 5].set(outlier) @ weights[0], 0.1)
    assert not any(np.isfinite(y[3]).any() for y, _ in run(x.at[3, 5].set(jnp.inf), *weights))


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


def test_the_forward_derivative_is_that_of_the_exact_product():
    x, kernel, tangent = normal(0, (4, 16)), normal(1, (16, 8)), normal(2, (4, 16))
    y, dy = jax.jvp(lambda x: linear(x, kernel, implementation="xla"), (x,), (tangent,))
    assert_close((y, dy), (linear(x, kernel), tangent @ kernel), 1e-6)


def test_a_second_derivative_is_near_the_exact_one():
    x, kernel = normal(0, (16,)), normal(1, (16, 8))
    hessian = jax.jit(jax.hessian(lambda x: jnp.sum(linear(x, kernel, implementation="xla") ** 2)))(x)
    assert_close(hessian, 2 * kernel @ kernel.T, 0.1)


def test_the_head_refuses_a_forward_derivative():
    hidden, table = normal(0, (4, 16)), normal(1, (8, 16))
    loss = functools.partial(
        ops.linear_cross_entropy, labels=jnp.arange(4), quantize="fp8", implementation="xla"
    )
    with pytest.raises(NotImplementedError, match="quantize=None"):
        jax.jvp(loss, (hidden, table), (hidden, table))


def test_explain_says_that_a_cpu_only_imitates_fp8():
    (row,) = shunter.explain(linear, normal(0, (16, 16)), normal(1, (16, 16))).to_dict()["kernels"]
    assert row["confirmed"] == {"FP8 matmul": False}
