"""`ops.layer_norm` against Flax. ../norm has what it shares with `rms_norm`."""

import jax.numpy as jnp
import numpy as np
import pytest

from shunter import ops
from tests.support import stock_passes as stock
from tests.support.numerics import assert_close, normal, with_gradients


@pytest.mark.parametrize("given", ["scale bias", "scale", "bias residual", "", "scale bias residual"])
def test_layer_norm_equals_flax(given):
    others = {"scale": normal(1, (33,)), "bias": normal(2, (33,)), "residual": normal(3, (2, 5, 33))}
    args = normal(0, (2, 5, 33)), {name: others[name] for name in given.split()}
    ours = with_gradients(lambda x, others: ops.layer_norm(x, **others, epsilon=0.1), *args)
    plain = with_gradients(lambda x, others: stock.layer_norm(x, **others, epsilon=0.1), *args)
    assert_close(ours, plain, 1e-5)


def test_a_large_mean_costs_layer_norm_no_accuracy():
    x = np.asarray(normal(0, (4, 64))) + np.float32(1000)
    exact = x.astype(np.float64) - x.mean(-1, np.float64, keepdims=True)
    assert_close(ops.layer_norm(x), exact / exact.std(-1, keepdims=True), 1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.layer_norm(x, bias=x), r"bias must have shape \(8,\)"),
        (lambda x: ops.layer_norm(x, residual=x[0]), "layer_norm needs a residual shaped like x"),
        (lambda x: ops.layer_norm(x[0, 0]), "a scalar"),
    ],
)
def test_bad_arguments_are_refused_with_the_fix(call, message):
    with pytest.raises(ValueError, match=message):
        call(jnp.ones((4, 8)))
