"""The CuTe kernels of `layer_norm`, compiled for a Hopper GPU that is not present."""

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

F32 = jnp.float32
Shape = jax.ShapeDtypeStruct


def test_odd_sizes_and_every_option_compile():
    x, weight = Shape((37, 1001), F32), Shape((1001,), F32)
    fn = both_passes(lambda *given: ops.layer_norm(*given[:3], residual=given[3]))
    args = x, weight, weight, x
    assert len(cute_kernels(lower_for_hopper(fn, *args))) == 2
