"""What holds for both norms, which are one op inside."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shunter import ops
from tests.layers.ops.norm.cases import rms_norm
from tests.support import stock_passes as stock
from tests.support.numerics import assert_as_accurate, assert_close, normal, with_gradients


@pytest.mark.parametrize(("op", "plain"), [(rms_norm, stock.rms_norm), (ops.layer_norm, stock.layer_norm)])
def test_bf16_is_as_accurate_as_flax_and_weights_keep_f32_gradients(op, plain):
    x = normal(0, (64, 96), jnp.bfloat16)
    args = x, normal(1, (96,)), normal(2, x.shape, x.dtype) if op is rms_norm else normal(2, (96,))
    ours, theirs = with_gradients(op, *args), with_gradients(plain, *args)
    assert jax.tree.map(jnp.result_type, ours) == jax.tree.map(jnp.result_type, theirs)
    assert_as_accurate(ours, theirs, with_gradients(plain, *stock.widened(args)))


@pytest.mark.parametrize("op", [ops.rms_norm, ops.layer_norm])
def test_a_float32_stream_stays_float32_under_a_bf16_norm(op):
    update, stream = normal(0, (4, 8), jnp.bfloat16), normal(1, (4, 8))
    out, summed = op(update, residual=stream, dtype=jnp.bfloat16)
    assert out.dtype == jnp.bfloat16
    np.testing.assert_array_equal(summed, update + stream)


@pytest.mark.parametrize("op", [ops.rms_norm, ops.layer_norm])
def test_zeros_integers_and_empty_batches(op):
    out, (gradient,) = with_gradients(op, jnp.zeros((2, 8)))
    assert not out.any() and np.isfinite(gradient).all()
    assert_close(op(np.arange(8)), op(np.arange(8.0)), 1e-6)
    assert op(jnp.zeros((0, 8))).shape == (0, 8)
