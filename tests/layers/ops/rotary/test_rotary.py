import functools

import jax.numpy as jnp
import pytest

from shunter import ops
from tests.support import stock_passes as stock
from tests.support.numerics import assert_as_accurate, assert_close, normal, with_gradients


@pytest.mark.parametrize(("interleaved", "angles"), [(False, (2, 7, 5)), (True, (7, 5)), (False, (1, 7, 5))])
def test_it_is_a_complex_product(interleaved, angles):
    args = normal(0, (2, 7, 3, 10)), normal(1, angles), normal(2, angles)
    ours, theirs = (functools.partial(fn, interleaved=interleaved) for fn in (ops.rotary, stock.rotary))
    assert_close(with_gradients(ours, *args), with_gradients(theirs, *args), 1e-6)


def test_a_fused_projection_is_cut_apart_and_its_values_are_not_turned():
    args = normal(0, (2, 7, 7, 10)), normal(1, (7, 5)), normal(2, (7, 5))
    ours, theirs = (functools.partial(fn, key_heads=2) for fn in (ops.rotary, stock.rotary))
    assert_close(with_gradients(ours, *args), with_gradients(theirs, *args), 1e-6)
    with pytest.raises(ValueError, match=r"the 7 heads .* 4 of keys"):
        ops.rotary(*args, key_heads=4)


def test_bf16_is_rounded_once():
    args = normal(0, (9, 4, 16), jnp.bfloat16), normal(1, (9, 8)), normal(2, (9, 8))
    ours = with_gradients(ops.rotary, *args)
    assert ours[0].dtype == jnp.bfloat16
    exact = with_gradients(stock.rotary, *stock.widened(args))
    assert_as_accurate(ours, with_gradients(stock.rotary, *args), exact)


@pytest.mark.parametrize(
    ("x", "angles", "message"),
    [
        ((7, 3, 8), (7, 8), "one value for each pair"),
        ((7, 3, 8), (7, 1, 4), "no axis for the heads"),
        ((7, 3, 8), (6, 4), r"broadcast to \(7, 4\)"),
        ((7, 3, 9), (7, 4), "an even dim"),
    ],
)
def test_bad_arguments_are_refused_with_the_fix(x, angles, message):
    with pytest.raises(ValueError, match=message):
        ops.rotary(jnp.ones(x), jnp.ones(angles), jnp.ones(angles))
