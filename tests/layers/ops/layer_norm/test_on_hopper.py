"""The CuTe kernels of `layer_norm`, on a Hopper GPU."""

import jax.numpy as jnp
import pytest

from shunter import ops
from tests.layers.ops.norm.cases import NORM_CASES
from tests.support import stock_passes as stock
from tests.support.numerics import (
    normal,
)
from tests.support.op_checks import (
    assert_both_passes_repeat,
    assert_right_on_hopper,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cutlass_and_true_float32")]

BF16 = jnp.bfloat16


@pytest.mark.parametrize(("shape", "dtype"), NORM_CASES)
def test_layer_norm(shape, dtype):
    args = normal(0, shape, dtype) + 2, normal(1, shape[-1:]), normal(2, shape[-1:])
    assert_right_on_hopper(ops.layer_norm, stock.layer_norm, *args)


@pytest.mark.parametrize(("shape", "dtype"), NORM_CASES[:3])
def test_layer_norm_with_a_residual(shape, dtype):
    args = normal(0, shape, dtype) + 2, normal(1, shape[-1:]), normal(2, shape[-1:]), normal(3, shape, dtype)
    assert_right_on_hopper(lambda *args: ops.layer_norm(*args[:3], residual=args[3]), stock.layer_norm, *args)


def test_with_a_bias_and_no_scale():
    assert_right_on_hopper(
        ops.layer_norm, stock.layer_norm, normal(0, (65, 256), BF16), None, normal(1, (256,))
    )


def test_200_runs_are_bit_equal():
    x, weight = normal(0, (2100, 2048), BF16), normal(1, (2048,))
    assert_both_passes_repeat(ops.layer_norm, x, weight, weight)
