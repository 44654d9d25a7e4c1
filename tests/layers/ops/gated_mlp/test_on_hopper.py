"""The CuTe kernels of `gated_mlp`, on a Hopper GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shunter import ops
from tests.support import stock_matmuls as stock
from tests.support.numerics import (
    assert_200_runs_are_bit_equal,
    assert_as_accurate,
    with_gradients,
)
from tests.support.op_checks import (
    assert_matmuls_are_right,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cutlass_and_true_float32")]

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32


# Tiles that overhang on every side, a single row, and more tiles than the GPU has processors.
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
    assert_matmuls_are_right(op, plain, quantize, *stock.mlp_operands(rows, features, hidden, dtype))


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

    assert_matmuls_are_right(
        biased(ops.gated_mlp), biased(stock.gated_mlp), None, *args, *(biases[i] for i in given)
    )


@pytest.mark.parametrize(
    ("rows", "features", "hidden", "ranks", "quantize"),
    [
        ((2, 2048), 2048, 6144, (16, 8, 20), None),
        ((301,), 72, 200, (64, 72, 130), None),
        ((1,), 264, 520, (16, 8, 20), None),
        ((3, 1111), 528, 2832, (16, 8, 20), "fp8"),
    ],
)
def test_gated_mlp_with_adapters(rows, features, hidden, ranks, quantize):
    args = stock.mlp_operands(rows, features, hidden, BF16)
    factors = stock.adapter_factors(*args[1::2], BF16, ranks=ranks)
    assert_matmuls_are_right(stock.with_adapters(ops.gated_mlp), stock.adapted_mlp, quantize, *args, *factors)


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


def test_200_runs_are_bit_equal():
    run = jax.jit(functools.partial(with_gradients, ops.gated_mlp))
    assert_200_runs_are_bit_equal(run, *stock.mlp_operands((4096,), 1024, 4096, BF16))
