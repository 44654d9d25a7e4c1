"""The last rows of arrays of over 2**31 elements, on a GPU. ../test_huge_arrays.py runs these."""

import jax.numpy as jnp
import pytest

from shunter import ops
from tests.support.op_checks import assert_padding_changes_no_bit

pytestmark = pytest.mark.gpu


@pytest.mark.usefixtures("cutlass_and_true_float32")
def test_rotary():
    def rotary(x):
        angles = jnp.full((len(x), 32), 0.7)
        return ops.rotary(x.reshape(-1, 32, 64), angles, -angles, implementation="cutlass").reshape(x.shape)

    assert_padding_changes_no_bit(rotary)
