"""The last rows of arrays of over 2**31 elements, on a GPU. ../test_huge_arrays.py runs these."""

import jax
import jax.numpy as jnp
import pytest

from tests.layers.ops.attention.cases import CAUSAL, Case
from tests.support.numerics import assert_close, with_gradients

pytestmark = pytest.mark.gpu


def test_attention():
    case = Case(128, 128, CAUSAL, heads=(32, 1))
    batch = 2**31 // (128 * 32 * 128) + 1

    @jax.jit
    def last_of_many(*arrays):
        many = (jnp.pad(x, ((batch - 1, 0), (0, 0), (0, 0), (0, 0))) for x in arrays)
        return case.function("mosaic_gpu")(*many)[-1:]

    assert_close(
        with_gradients(last_of_many, *case.arrays()),
        with_gradients(jax.jit(case.function("xla")), *case.arrays()),
        1e-2,
    )
