"""The CuTe kernels of `rotary`, on a Hopper GPU."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

from shunter import ops
from tests.support import stock_passes as stock
from tests.support.numerics import (
    normal,
)
from tests.support.op_checks import (
    assert_both_passes_repeat,
    assert_right_on_hopper,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cutlass_and_true_float32")]

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32


@pytest.mark.parametrize(
    ("shape", "dtype", "settings"),
    [
        ((2, 129, 12, 64), BF16, {"key_heads": 2}),
        ((2, 129, 8, 64), BF16, {"interleaved": True}),
        ((33, 3, 10), F32, {"key_heads": 1, "interleaved": True}),
        ((1, 7, 5, 88), F16, {}),
    ],
)
def test_rotary(shape, dtype, settings):
    angles = normal(1, (shape[-3], shape[-1] // 2), scale=3.0)
    ours, plain = (functools.partial(fn, **settings) for fn in (ops.rotary, stock.rotary))
    assert_right_on_hopper(ours, plain, normal(0, shape, dtype), np.cos(angles), np.sin(angles))


def test_200_runs_are_bit_equal():
    x, weight = normal(0, (2100, 2048), BF16), normal(1, (2048,))
    assert_both_passes_repeat(ops.rotary, x.reshape(-1, 32, 64), weight[:32], weight[32:64])
