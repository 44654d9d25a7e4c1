"""The CuTe kernels of `linear_cross_entropy` in FP8 and with a bias, on a Hopper GPU."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

from shunter import ops
from tests.support import stock_matmuls as stock
from tests.support.numerics import (
    assert_as_accurate,
    assert_close,
    normal,
    with_gradients,
)
from tests.support.op_checks import (
    assert_matmuls_are_right,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cutlass_and_true_float32")]

BF16 = jnp.bfloat16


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
    assert_matmuls_are_right(
        op, plain, quantize, normal(0, (701, 144), BF16), normal(1, (5027, 144), scale=0.2), bias
    )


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
        assert_matmuls_are_right(op, plain, "fp8", *args)
    else:  # One number's error is a matter of luck, so it cannot be set against another's.
        ours, exact = (
            with_gradients(functools.partial(op, quantize="fp8"), *args),
            with_gradients(plain, *args),
        )
        assert_close(ours[0], exact[0], 2e-3)
        assert_as_accurate(
            ours[1], with_gradients(functools.partial(plain, dot=stock.fp8_dot), *args)[1], exact[1]
        )
