"""The last rows of arrays of over 2**31 elements, on a GPU. ../test_huge_arrays.py runs these."""

import functools

import jax
import jax.numpy as jnp
import pytest

from shunter import ops
from tests.support import stock_passes
from tests.support.numerics import assert_close

pytestmark = pytest.mark.gpu

BF16 = jnp.bfloat16


@pytest.mark.usefixtures("cutlass_and_true_float32")
def test_loss():
    hidden, table, labels = stock_passes.loss_inputs((16400,), 64, 2**17, BF16)

    def last_rows(hidden, labels):
        loss = functools.partial(ops.linear_cross_entropy, reduction="sum", chunk_size=len(labels))
        return jax.jit(jax.grad(loss))(hidden, table, labels)[-16:]

    assert_close(last_rows(hidden, labels), last_rows(hidden[-16:], labels[-16:]), 1e-2)
