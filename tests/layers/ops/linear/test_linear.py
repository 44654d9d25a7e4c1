"""`ops.linear` without quantization. ../matmul has what it shares with `gated_mlp`."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from shunter import ops
from tests.support.numerics import assert_close, normal, with_gradients


@pytest.mark.parametrize("rows", [(), (5,), (2, 3, 7), (0,)])
def test_linear_equals_flax(rows):
    def flax_linear(x, kernel, bias):
        layer = nnx.Linear(13, 9, rngs=nnx.Rngs(0))
        layer.kernel[...], layer.bias[...] = kernel, bias
        return layer(x)

    args = normal(0, (*rows, 13)), normal(1, (13, 9)), normal(2, (9,))
    assert_close(with_gradients(ops.linear, *args), with_gradients(flax_linear, *args), 1e-6)


def test_integer_activations_take_the_weights_dtype():
    np.testing.assert_array_equal(ops.linear(np.array([[1, 2]]), np.full((2, 1), 0.5, np.float32)), [[1.5]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: ops.linear(x, w.T), r"\(2, 4\) and \(6, 4\). Transpose"),
        (lambda x, w: ops.linear(x, w, x[0]), r"Pass one of shape \(6,\)"),
        (lambda x, w: ops.linear(x, w, quantize="int8"), "Pass 'fp8', or None"),
        (lambda x, w: ops.linear(x, w, quantize="fp8", dtype=jnp.complex64), "cannot quantize complex64"),
    ],
)
def test_bad_arguments_are_refused_with_the_fix(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 4), np.float32), np.ones((4, 6), np.float32))
