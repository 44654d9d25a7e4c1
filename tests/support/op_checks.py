"""Checks that the tests of several ops make."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import stock_matmuls as stock
from tests.support.hopper import both_passes
from tests.support.numerics import (
    assert_200_runs_are_bit_equal,
    assert_as_accurate,
    assert_close,
    normal,
    relative_error,
    with_gradients,
)
from tests.support.stock_passes import widened

BF16, F32 = jnp.bfloat16, jnp.float32


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def _assert_right(float32_tolerance, op, plain, *args):
    ours, exact = with_gradients(op, *args), with_gradients(plain, *widened(args))
    if args[0].dtype == F32:
        assert_close(ours, exact, float32_tolerance)
    else:
        assert_as_accurate(ours, with_gradients(plain, *args), exact)


assert_right_on_hopper = functools.partial(_assert_right, 3e-6)
assert_right_on_tpu = functools.partial(_assert_right, 1e-5)


def assert_matmuls_are_right(op, plain, quantize, *args):
    same_dtype = functools.partial(plain, dot=stock.fp8_dot if quantize else stock.dot)
    ours = with_gradients(functools.partial(op, quantize=quantize), *args)
    assert_as_accurate(ours, with_gradients(same_dtype, *args), with_gradients(plain, *stock.widened(args)))


def assert_like_the_usual_recipe(ours, plain, *args):
    ours, exact = with_gradients(ours, *args), with_gradients(plain, *stock.widened(args))
    assert_as_accurate(ours, with_gradients(functools.partial(plain, dot=stock.fp8_dot), *args), exact)
    # Less error than this would mean that a matmul was not rounded at all.
    assert min(jax.tree.leaves(jax.tree.map(relative_error, ours[1], exact[1]))) > 0.015


def assert_both_passes_repeat(fn, *args):
    assert_200_runs_are_bit_equal(jax.jit(lambda *args: jax.tree.leaves(both_passes(fn)(*args))), *args)


def assert_padding_changes_no_bit(fn):
    """`fn` takes rows of 2048 features. The padding brings them to over 2**31 elements."""
    tail = normal(0, (16, 2048), BF16)

    @functools.partial(jax.jit, static_argnums=1)
    def last_rows(tail, padding):
        x = jnp.pad(tail, ((padding, 0), (0, 0)))
        out, pull_back = jax.vjp(fn, x)
        out, cotangent = jax.lax.optimization_barrier((out[-16:], x))  # So that two such arrays are enough.
        return out, pull_back(cotangent)[0][-16:]

    np.testing.assert_equal(*(widened(last_rows(tail, padding)) for padding in (2**20 - 8, 0)))


def assert_last_rows_are_right(op, features, hidden):
    """`op` takes the operands of `gated_mlp`, here after 2**18 rows of padding."""
    x, *weights = stock.mlp_operands((272,), features, hidden, BF16)
    last = jax.jit(lambda x, *weights: op(jnp.pad(x, ((2**18, 0), (0, 0))), *weights)[2**18 :])(x, *weights)
    assert_close(last, jax.jit(op)(x, *weights), 5e-3)
