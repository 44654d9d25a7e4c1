"""The last rows of arrays of over 2**31 elements, on a GPU. ../test_huge_arrays.py runs these."""

import functools

import pytest

from shunter import ops
from tests.support.numerics import normal
from tests.support.op_checks import (
    assert_padding_changes_no_bit,
)

pytestmark = pytest.mark.gpu


@pytest.mark.usefixtures("cutlass_and_true_float32")
def test_rms_norm():
    assert_padding_changes_no_bit(functools.partial(ops.rms_norm, scale=normal(1, (2048,))))
