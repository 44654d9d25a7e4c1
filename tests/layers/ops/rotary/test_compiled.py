"""The CuTe kernels of `rotary`, compiled for a Hopper GPU that is not present."""

import functools

import jax
import jax.numpy as jnp
import pytest

from shunter import ops
from tests.support.hopper import (
    both_passes,
    cute_kernels,
    lower_for_hopper,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("only_cutlass")]

BF16, F32 = jnp.bfloat16, jnp.float32
Shape = jax.ShapeDtypeStruct


def test_odd_sizes_and_every_option_compile():
    angles = Shape((33, 5), F32)
    fn = both_passes(functools.partial(ops.rotary, interleaved=True))
    args = Shape((33, 3, 10), BF16), angles, angles
    assert len(cute_kernels(lower_for_hopper(fn, *args))) == 2
