"""The CuTe kernels of `linear`, on a Hopper GPU."""

import jax.numpy as jnp
import pytest

from shunter import ops
from tests.support import stock_matmuls as stock
from tests.support.op_checks import assert_matmuls_are_right

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cutlass_and_true_float32")]

BF16, F32 = jnp.bfloat16, jnp.float32


@pytest.mark.parametrize(("rows", "inputs", "outputs", "dtype"), [(9001, 272, 48, BF16), (5, 16, 4112, F32)])
def test_linear_in_fp8(rows, inputs, outputs, dtype):
    args = stock.mlp_operands((rows,), inputs, outputs, dtype)[:2]
    assert_matmuls_are_right(ops.linear, lambda x, kernel, dot=stock.dot: dot(x, kernel), "fp8", *args)
