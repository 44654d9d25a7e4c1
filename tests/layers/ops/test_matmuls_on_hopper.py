"""The CuTe kernels of the gated MLP and of FP8, on a card."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shunter import ops
from shunter.layers.ops.fp8 import cutlass, reference
from tests.support import stock_matmuls as stock
from tests.support.numerics import (
    assert_200_runs_are_bit_equal,
    assert_as_accurate,
    assert_close,
    normal,
    with_gradients,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cutlass_and_true_float32")]

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32


def assert_right(op, plain, quantize, *args):
    same_dtype = functools.partial(plain, dot=stock.fp8_dot if quantize else stock.dot)
    ours = with_gradients(functools.partial(op, quantize=quantize), *args)
    assert_as_accurate(ours, with_gradients(same_dtype, *args), with_gradients(plain, *stock.widened(args)))


# Tiles that overhang on every side, a single row, and more tiles than the card has processors.
@pytest.mark.parametrize(
    ("rows", "features", "hidden", "dtype", "activation", "quantize"),
    [
        ((3, 1333), 1016, 1544, BF16, "silu", None),
        ((301,), 72, 200, F16, "gelu", None),
        ((1,), 264, 520, BF16, "gelu_exact", None),
        ((512,), 128, 256, BF16, "relu", None),
        ((3, 1111), 528, 2832, BF16, "silu", "fp8"),
        ((301,), 80, 208, F16, "gelu", "fp8"),
        ((7,), 32, 48, F32, "relu", "fp8"),
    ],
)
def test_gated_mlp(rows, features, hidden, dtype, activation, quantize):
    op, plain = (functools.partial(f, activation=activation) for f in (ops.gated_mlp, stock.gated_mlp))
    assert_right(op, plain, quantize, *stock.mlp_operands(rows, features, hidden, dtype))


@pytest.mark.parametrize(
    ("rows", "features", "hidden", "dtype", "given"),
    [((3, 1333), 1016, 1544, BF16, (0, 1, 2)), ((301,), 72, 200, F16, (0,)), ((512,), 128, 256, BF16, (1,))],
)
def test_gated_mlp_with_biases(rows, features, hidden, dtype, given):
    args = stock.mlp_operands(rows, features, hidden, dtype)
    biases = stock.mlp_biases(*args[1::2], dtype)
    names = [("gate_bias", "up_bias", "down_bias")[i] for i in given]

    def biased(mlp):
        return lambda *args, **settings: mlp(*args[:4], **dict(zip(names, args[4:], strict=True)), **settings)

    assert_right(biased(ops.gated_mlp), biased(stock.gated_mlp), None, *args, *(biases[i] for i in given))


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_the_head_with_a_bias(quantize):
    labels = jnp.asarray(np.random.default_rng(0).integers(5000, size=701)).at[::9].set(-100)

    def op(hidden, table, bias, quantize):
        return ops.linear_cross_entropy(
            hidden, table, labels, bias=bias, reduction="none", chunk_size=240, quantize=quantize
        )

    def plain(hidden, table, bias, dot=stock.dot):
        return stock.losses(hidden, table, labels, dot, bias=bias)

    bias = normal(2, (5027,)).at[5000:].set(-jnp.inf)
    assert_right(op, plain, quantize, normal(0, (701, 144), BF16), normal(1, (5027, 144), scale=0.2), bias)


@pytest.mark.parametrize(("rows", "inputs", "outputs", "dtype"), [(9001, 272, 48, BF16), (5, 16, 4112, F32)])
def test_linear_in_fp8(rows, inputs, outputs, dtype):
    args = stock.mlp_operands((rows,), inputs, outputs, dtype)[:2]
    assert_right(ops.linear, lambda x, kernel, dot=stock.dot: dot(x, kernel), "fp8", *args)


@pytest.mark.parametrize(("reduction", "z_loss"), [("sum", 0.05), ("none", 0.0)])
def test_the_head_in_fp8(reduction, z_loss):
    labels = jnp.asarray(np.random.default_rng(0).integers(50257, size=701)).at[::9].set(-100)
    op = functools.partial(
        ops.linear_cross_entropy, labels=labels, reduction=reduction, z_loss=z_loss, chunk_size=240
    )

    def plain(hidden, table, dot=stock.dot):
        losses = stock.losses(hidden, table, labels, dot, z_loss)
        return losses if reduction == "none" else losses.sum()

    args = normal(0, (701, 144), BF16), normal(1, (50257, 144), scale=0.2)
    if reduction == "none":
        assert_right(op, plain, "fp8", *args)
    else:  # One number's error is a matter of luck, so it cannot be set against another's.
        ours, exact = (
            with_gradients(functools.partial(op, quantize="fp8"), *args),
            with_gradients(plain, *args),
        )
        assert_close(ours[0], exact[0], 2e-3)
        assert_as_accurate(
            ours[1], with_gradients(functools.partial(plain, dot=stock.fp8_dot), *args)[1], exact[1]
        )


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


def test_the_fp8_mlp_takes_zeros_and_outliers():
    x, gate, up, down = jax.device_get(stock.mlp_operands((1024,), 128, 512, BF16))
    op = functools.partial(ops.gated_mlp, quantize="fp8")
    ours, plain, exact = (
        jax.jit(functools.partial(with_gradients, fn))
        for fn in (op, functools.partial(stock.gated_mlp, dot=stock.fp8_dot), stock.gated_mlp)
    )
    x = np.asarray(x, np.float32)
    assert not any(map(np.any, jax.tree.leaves(jax.device_get(ours((0 * x).astype(BF16), gate, up, down)))))
    # These rows and columns lie outside the samples, so the guesses fail.
    loud_rows = np.where(np.arange(1024)[:, None] % 7 == 3, 100, 1)
    loud_columns = np.where(np.arange(512) // 40 == 8, 512, 1).astype(np.float32)
    for rows, *weights in [
        (x * loud_rows, gate, up, down),
        (x, gate * loud_columns, up * loud_columns, down),
        (x, gate, up * (np.arange(512) >= 256), down),
        (x * 1e-6, gate, up, down),
    ]:
        rows = rows.astype(BF16)
        assert_as_accurate(ours(rows, *weights), plain(rows, *weights), exact(rows.astype(F32), *weights))
    for bad in (np.inf, np.nan):
        x[3, 5] = bad
        assert not np.isfinite(np.asarray(ours(x.astype(BF16), gate, up, down)[0], np.float32)[3]).any()


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_200_runs_are_bit_equal(quantize):
    def layers(x, gate, up, down):
        y = ops.gated_mlp(x, gate, up, down, quantize=quantize)
        if quantize:
            y = ops.linear(y, gate[:, :1024], quantize=quantize)
            # A summed loss has kernels of its own.
            head = functools.partial(ops.linear_cross_entropy, y, down, jnp.arange(4096), quantize=quantize)
            return head(reduction="none"), head(reduction="sum")
        return y

    args, run = (
        stock.mlp_operands((4096,), 1024, 4096, BF16),
        jax.jit(functools.partial(with_gradients, layers)),
    )
    assert_200_runs_are_bit_equal(run, *args)
