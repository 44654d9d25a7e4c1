"""The CuTe kernels of `rms_norm`, on a Hopper GPU."""

import jax.numpy as jnp
import pytest

from tests.layers.ops.norm.cases import NORM_CASES, rms_norm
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
def test_rms_norm(shape, dtype):
    assert_right_on_hopper(
        rms_norm, stock.rms_norm, normal(0, shape, dtype), normal(1, shape[-1:]), normal(2, shape, dtype)
    )


def test_with_operands_missing_or_of_mixed_dtypes():
    x = normal(0, (65, 256), BF16)
    assert_right_on_hopper(rms_norm, stock.rms_norm, x, None, None)
    assert_right_on_hopper(rms_norm, stock.rms_norm, x, normal(1, (256,), BF16), normal(2, x.shape))


def test_200_runs_are_bit_equal():
    x, weight = normal(0, (2100, 2048), BF16), normal(1, (2048,))
    assert_both_passes_repeat(rms_norm, x, weight, x[::-1])
