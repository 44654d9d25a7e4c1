"""The Mosaic TPU kernels of `rms_norm` in the interpreter, on two cores, with its race detector on."""

import jax
import jax.numpy as jnp
import pytest

import shunter
from shunter import ops
from tests.support import stock_passes as stock
from tests.support.numerics import normal
from tests.support.op_checks import assert_right_on_tpu, slow

pytestmark = pytest.mark.usefixtures("small_tpu_and_no_race")

BF16, F32 = jnp.bfloat16, jnp.float32


@pytest.mark.parametrize(
    ("shape", "dtype", "operands"),
    [((3, 101, 200), BF16, 3), slow((37, 1001), F32, 2), slow((1, 20), BF16, 1)],
)
def test_rms_norm(shape, dtype, operands):
    def rms_norm(x, scale=None, residual=None):
        return ops.rms_norm(x, scale, residual=residual)

    args = normal(0, shape, dtype), normal(1, shape[-1:]), normal(2, shape, dtype)
    assert_right_on_tpu(rms_norm, stock.rms_norm, *args[:operands])


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x: ops.rms_norm(x.astype(jnp.float16)), "not float16"),
        (lambda x: ops.rms_norm(jnp.tile(x, 1024)), "8192 features does not fit this chip's 4 MiB of VMEM"),
    ],
)
def test_what_a_kernel_cannot_take_falls_back_with_the_reason(call, reason):
    with pytest.raises(shunter.FallbackError, match=reason):
        jax.eval_shape(call, jax.ShapeDtypeStruct((8, 8, 8), F32))
