"""`ops.rms_norm` against Flax. ../norm has what it shares with `layer_norm`."""

import jax.numpy as jnp
import pytest

from shunter import ops
from tests.layers.ops.norm.cases import rms_norm
from tests.support import stock_passes as stock
from tests.support.numerics import assert_close, normal, with_gradients


@pytest.mark.parametrize(
    ("shape", "scaled", "added"), [((2, 5, 33), True, True), ((7, 16), True, False), ((9,), False, True)]
)
def test_rms_norm_equals_flax(shape, scaled, added):
    args = normal(0, shape), normal(1, shape[-1:]) if scaled else None, normal(2, shape) if added else None
    ours = with_gradients(lambda *args: rms_norm(*args, epsilon=0.1), *args)
    assert_close(ours, with_gradients(lambda *args: stock.rms_norm(*args, epsilon=0.1), *args), 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.rms_norm(x, jnp.ones(4)), r"scale must have shape \(8,\)"),
        (lambda x: ops.rms_norm(x, residual=x[0]), "residual shaped like x"),
        (lambda x: ops.rms_norm(x, implementation="cutlass"), "xla"),
    ],
)
def test_bad_arguments_are_refused_with_the_fix(call, message):
    with pytest.raises(ValueError, match=message):
        call(jnp.ones((4, 8)))
