"""The last rows of arrays of over 2**31 elements, on a GPU. ../test_huge_arrays.py runs these."""

import pytest

from shunter import ops
from tests.support.op_checks import assert_last_rows_are_right

pytestmark = pytest.mark.gpu


@pytest.mark.usefixtures("cutlass_and_true_float32")
def test_gated_mlp():
    assert_last_rows_are_right(ops.gated_mlp, 64, 8192)
