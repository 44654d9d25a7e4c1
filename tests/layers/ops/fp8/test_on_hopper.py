"""The CuTe kernels of the FP8 recipe, on a Hopper GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shunter
from shunter import ops
from shunter.layers.ops.fp8 import cutlass, reference
from shunter.layers.ops.grouped_matmul import calls
from tests.support import stock_matmuls as stock
from tests.support.numerics import (
    assert_200_runs_are_bit_equal,
    assert_close,
    normal,
    with_gradients,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cutlass_and_true_float32")]

BF16, F32 = jnp.bfloat16, jnp.float32


@pytest.mark.parametrize(("dtype", "narrow"), [(BF16, reference.VALUES), (F32, reference.GRADIENTS)])
def test_a_cast_gives_the_bits_that_jax_gives_whether_or_not_the_guess_holds(dtype, narrow):
    x, quantize = np.asarray(normal(0, (2064, 528))), jax.jit(lambda x: cutlass.quantize(x, narrow))
    spot = np.zeros_like(x)
    spot[2063, 527] = 1
    for matrix in (x, x - 1e7 * spot, 0 * x, 1e-9 * spot, x * 1e37):
        matrix = matrix.astype(dtype)
        plain, transposed = jax.device_get(quantize(matrix))
        expected = (matrix.astype(F32) / plain.scale).astype(narrow).astype(F32)
        assert_close(expected.astype(np.float64) * plain.scale, matrix, 0.13)
        np.testing.assert_array_equal(plain.values.astype(F32), expected)
        np.testing.assert_array_equal(transposed.values.astype(F32), expected.T)
    assert np.isnan(quantize(np.where(spot, np.inf, x).astype(dtype))[0].scale)


def test_an_outlier_anywhere_in_a_large_matrix_sets_its_scale():
    """It has more blocks than the least, whose notes are read in several turns."""
    x = jax.random.normal(jax.random.key(0, impl="rbg"), (16384, 9216), BF16)

    @jax.jit
    def cast(x, row):
        x = x.at[row, row // 2].set(1e7)
        plain, transposed = cutlass.quantize(x, reference.VALUES)
        expected = (x / plain.scale).astype(reference.VALUES).view(jnp.uint8)
        same = [(found.view(jnp.uint8) == expected).all() for found in (plain.values, transposed.values.T)]
        return plain.scale, *same

    for row in range(0, len(x), 509):
        assert cast(x, row) == (2.0**15, True, True), row


def test_200_runs_are_bit_equal():
    def layers(x, gate, up, down):
        y = ops.linear(ops.gated_mlp(x, gate, up, down, quantize="fp8"), gate[:, :1024], quantize="fp8")
        # A summed loss has kernels of its own.
        head = functools.partial(ops.linear_cross_entropy, y, down, jnp.arange(4096), quantize="fp8")
        return head(reduction="none"), head(reduction="sum")

    run = jax.jit(functools.partial(with_gradients, layers))
    assert_200_runs_are_bit_equal(run, *stock.mlp_operands((4096,), 1024, 4096, BF16))


def pulled_back(op, x, kernel, dy):
    return jax.vjp(lambda kernel: op(x, kernel, quantize="fp8"), kernel)[1](dy)[0]


def by_linear(x, dy, implementation="cutlass"):
    op = functools.partial(ops.linear, implementation=implementation)
    return pulled_back(op, x, jnp.zeros((x.shape[1], dy.shape[1])), dy)


def by_accumulation(x, dy):
    def add(sums, part):
        return sums + by_linear(*part), None

    parts = [array.reshape(2, -1, array.shape[1]) for array in (x, dy)]
    return shunter.accumulate(add, jnp.zeros((x.shape[1], dy.shape[1])), parts)[0]


def by_groups(x, dy, sizes=(100, 0, 16283, 1)):
    sizes = jnp.array(sizes)
    op = functools.partial(ops.grouped_matmul, group_sizes=sizes)
    return pulled_back(op, x, jnp.zeros((len(sizes), x.shape[1], dy.shape[1])), dy).sum(0)


def by_short_groups(x, dy):
    count, rest = divmod(len(x), calls.LONGEST_DIRECT_SUM)
    return by_groups(x, dy, [calls.LONGEST_DIRECT_SUM] * count + [rest])


@pytest.mark.parametrize("tokens", [16, 128, 144, 384, 4224])
def test_a_sum_of_any_length_takes_each_token_once(tokens):
    """The last length is split in two. Small integers leave nothing to round."""
    x, dy = np.random.default_rng(0).integers(-1, 2, (2, tokens, 256)).astype(np.float32)
    found = jax.jit(by_linear)(x.astype(BF16), dy.astype(BF16))
    np.testing.assert_array_equal(found, x.T @ dy)


@pytest.mark.parametrize(
    "gradient",
    [
        by_linear,
        functools.partial(by_linear, implementation="xla"),
        by_accumulation,
        by_groups,
        by_short_groups,
    ],
    ids=["linear", "xla", "accumulation", "groups", "short groups"],
)
def test_a_sum_over_many_tokens_does_not_shrink(gradient):
    """The terms mostly agree in sign, which is the hard case, and the operands are exact in FP8."""
    x = (np.asarray(normal(0, (16384, 2064))) + 0.5).astype(reference.VALUES).astype(np.float32)
    dy = (np.asarray(normal(1, (16384, 2320))) + 0.5).astype(reference.GRADIENTS).astype(np.float32)
    exact = (x.T @ dy).astype(np.float64)
    with jax.default_matmul_precision("default"):
        found = np.asarray(jax.jit(gradient)(x.astype(BF16), dy.astype(BF16)), np.float64)
    print("bias", bias := np.vdot(found, exact) / np.vdot(exact, exact) - 1)
    assert abs(bias) < 0.003
    assert_close(found, exact, 2**-7)
