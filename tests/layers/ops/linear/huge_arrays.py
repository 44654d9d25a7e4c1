"""The last rows of arrays of over 2**31 elements, on a GPU. ../test_huge_arrays.py runs these."""

import pytest

from shunter import ops
from tests.support.op_checks import assert_last_rows_are_right

pytestmark = pytest.mark.gpu


def linear_in_fp8(x, kernel, *_):
    return ops.linear(x, kernel, quantize="fp8")


@pytest.mark.usefixtures("cutlass_and_true_float32")
def test_linear_in_fp8():
    assert_last_rows_are_right(linear_in_fp8, 8192, 64)
