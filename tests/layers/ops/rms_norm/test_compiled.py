"""The CuTe kernels of `rms_norm`, compiled for a Hopper GPU that is not present."""

import jax
import jax.numpy as jnp
import pytest

from shunter import ops
from tests.layers.ops.norm.cases import rms_norm
from tests.support.hopper import (
    both_passes,
    cute_kernels,
    lower_for_hopper,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("only_cutlass")]

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
Shape = jax.ShapeDtypeStruct


def test_odd_sizes_and_every_option_compile():
    fn, args = both_passes(ops.rms_norm), [Shape((5, 20), F16)]
    assert len(cute_kernels(lower_for_hopper(fn, *args))) == 2


def test_identical_layers_share_one_kernel_for_each_pass():
    def layers(x, scale):
        stream = x
        for _ in range(16):
            x, stream = rms_norm(x, scale, stream)
        return x, stream

    assert (
        len(
            cute_kernels(
                lower_for_hopper(both_passes(layers, 2), Shape((64, 2048), BF16), Shape((2048,), F32))
            )
        )
        == 2
    )


def test_a_row_too_wide_for_the_registers_is_refused_by_its_size():
    with pytest.raises(ValueError, match="at most 16384 features, not 16392"):
        lower_for_hopper(ops.rms_norm, Shape((2, 16392), BF16))
