import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shunter import ops
from tests.support import stock_passes as stock
from tests.support.numerics import assert_as_accurate, assert_close, normal, with_gradients


def rms_norm(x, scale, residual, **settings):
    return ops.rms_norm(x, scale, residual=residual, **settings)


@pytest.mark.parametrize(
    ("shape", "scaled", "added"), [((2, 5, 33), True, True), ((7, 16), True, False), ((9,), False, True)]
)
def test_rms_norm_equals_flax(shape, scaled, added):
    args = normal(0, shape), normal(1, shape[-1:]) if scaled else None, normal(2, shape) if added else None
    ours = with_gradients(lambda *args: rms_norm(*args, epsilon=0.1), *args)
    assert_close(ours, with_gradients(lambda *args: stock.rms_norm(*args, epsilon=0.1), *args), 1e-5)


@pytest.mark.parametrize("given", ["scale bias", "scale", "bias residual", "", "scale bias residual"])
def test_layer_norm_equals_flax(given):
    others = {"scale": normal(1, (33,)), "bias": normal(2, (33,)), "residual": normal(3, (2, 5, 33))}
    args = normal(0, (2, 5, 33)), {name: others[name] for name in given.split()}
    ours = with_gradients(lambda x, others: ops.layer_norm(x, **others, epsilon=0.1), *args)
    plain = with_gradients(lambda x, others: stock.layer_norm(x, **others, epsilon=0.1), *args)
    assert_close(ours, plain, 1e-5)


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


def test_a_large_mean_costs_layer_norm_no_accuracy():
    x = np.asarray(normal(0, (4, 64))) + np.float32(1000)
    exact = x.astype(np.float64) - x.mean(-1, np.float64, keepdims=True)
    assert_close(ops.layer_norm(x), exact / exact.std(-1, keepdims=True), 1e-3)


@pytest.mark.parametrize("op", [ops.rms_norm, ops.layer_norm])
def test_zeros_integers_and_empty_batches(op):
    out, (gradient,) = with_gradients(op, jnp.zeros((2, 8)))
    assert not out.any() and np.isfinite(gradient).all()
    assert_close(op(np.arange(8)), op(np.arange(8.0)), 1e-6)
    assert op(jnp.zeros((0, 8))).shape == (0, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.rms_norm(x, jnp.ones(4)), r"scale must have shape \(8,\)"),
        (lambda x: ops.layer_norm(x, bias=x), r"bias must have shape \(8,\)"),
        (lambda x: ops.rms_norm(x, residual=x[0]), "residual shaped like x"),
        (lambda x: ops.layer_norm(x, residual=x[0]), "layer_norm needs a residual shaped like x"),
        (lambda x: ops.layer_norm(x[0, 0]), "a scalar"),
        (lambda x: ops.rms_norm(x, implementation="cutlass"), "xla"),
    ],
)
def test_refusals_say_what_to_do(call, message):
    with pytest.raises(ValueError, match=message):
        call(jnp.ones((4, 8)))
