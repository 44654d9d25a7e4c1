"""The public function on its XLA backends, against `jax.nn`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shunter import ops
from tests.layers.ops.attention.cases import (
    CASES,
    CAUSAL,
    Case,
    assert_documents_are_independent,
    documents,
    random_case,
    stock,
)
from tests.support.numerics import assert_close, normal, with_gradients


@pytest.mark.parametrize("name", [name for name in CASES if "dropout" not in name])
def test_equals_stock(name):
    CASES[name].assert_right("xla", jnp.float32)


@pytest.mark.parametrize("seed", range(4))
def test_equals_stock_with_random_options(seed):
    random_case(seed, 60).assert_right("xla", jnp.float32)


def test_a_long_sequence_equals_stock():
    options = {**CAUSAL, "segment_ids": documents(1100, 3), "mask": np.tri(1100, k=-2, dtype=bool)}
    Case(1100, 8, options).assert_right("xla", jnp.float32)


def test_a_long_sequence_never_holds_all_its_scores():
    x = jax.ShapeDtypeStruct((1, 8192, 2, 16), jnp.float32)
    gradient = jax.jit(jax.grad(lambda *qkv: ops.attention(*qkv, is_causal=True).sum(), (0, 1, 2)))
    all_scores = 2 * 8192**2 * 4
    assert gradient.lower(x, x, x).compile().memory_analysis().temp_size_in_bytes < all_scores / 4


@pytest.mark.parametrize("length", [40, 1100])
def test_documents_are_independent(length):
    assert_documents_are_independent("xla", length, jnp.float32)


def test_a_shared_float32_bias_gets_a_float32_gradient():
    arrays, bias = Case(33, batch=3).arrays(), normal(5, (1, 2, 33, 33))
    _, (*_, ours) = with_gradients(ops.attention, *arrays, bias)
    _, (*_, exact) = with_gradients(stock, *(x.astype(jnp.float32) for x in arrays), bias)
    assert ours.dtype == jnp.float32
    assert_close(ours, exact, 1e-2)


def test_a_long_sequence_has_sinks_and_a_logsumexp():
    Case(1100, 8, {**CAUSAL, "return_residual": True}, sinks=True).assert_right("xla", jnp.float32)


def test_the_logsumexp_is_that_of_jax_nn_and_joins_two_halves_of_the_keys():
    q, k, v = (x[0] for x in Case(12, 8).arrays(jnp.float32))
    attend = functools.partial(ops.attention, return_residual=True)
    assert_close(attend(q, k, v), jax.nn.dot_product_attention(q, k, v, return_residual=True), 1e-5)

    def by_halves(q, k, v):
        (first, first_lse), (second, second_lse) = attend(q, k[:5], v[:5]), attend(q, k[5:], v[5:])
        return second + (first - second) * jax.nn.sigmoid(first_lse - second_lse)[..., None]

    assert_close(
        with_gradients(by_halves, q, k, v), with_gradients(jax.nn.dot_product_attention, q, k, v), 1e-5
    )


def test_takes_no_batch_dimension_and_a_traced_scale():
    q, k, v = (x[0] for x in Case(9, 8).arrays(jnp.float32))
    ours, theirs = (
        with_gradients(lambda q, scale, fn=fn: fn(q, k, v, scale=scale), q, jnp.float32(0.3))
        for fn in (ops.attention, jax.nn.dot_product_attention)
    )
    assert_close(ours, theirs, 1e-5)


@pytest.mark.parametrize("broadcast", [False, True])
def test_dropout_keeps_weights_independently_at_its_rate(broadcast):
    length, rate = 128, 0.3
    zeros, identity = (
        jnp.zeros((2, length, 2, length)),
        jnp.eye(length)[None, :, None] * jnp.ones((2, 1, 2, 1)),
    )
    drop = functools.partial(ops.attention, dropout_rate=rate, broadcast_dropout=broadcast)
    weights, again = (drop(zeros, zeros, identity, dropout_rng=jax.random.key(seed)) for seed in (0, 1))
    kept = np.asarray(weights > 0)
    np.testing.assert_allclose(weights[kept], 1 / length / (1 - rate), rtol=1e-5)
    assert kept.mean() == pytest.approx(1 - rate, abs=0.015)

    def correlation(a, b):
        return abs(np.corrcoef(np.ravel(a), np.ravel(b))[0, 1])

    neighbours = [np.roll(kept, 1, 1), np.roll(kept, 1, 3), again > 0]
    assert max(correlation(kept, other) for other in neighbours) < 0.03
    for shared in (correlation(kept[0], kept[1]), correlation(kept[:, :, 0], kept[:, :, 1])):
        assert shared == pytest.approx(float(broadcast), abs=0.03)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": jnp.zeros((1, 4, 3, 8)), "value": jnp.zeros((1, 4, 3, 8))}, "4 query heads .* 3 key heads"),
        ({"mask": jnp.zeros((4, 4))}, "mask must be boolean"),
        ({"bias": jnp.zeros((3, 4))}, "does not broadcast"),
        ({"segment_ids": jnp.zeros((1, 5), int)}, r"segment_ids must be \[batch, length\]"),
        ({"sinks": jnp.zeros(2)}, r"one score for each head, shape \(4,\)"),
        ({"dropout_rate": 0.1}, "needs a key"),
        ({"soft_cap": 0.0}, "soft_cap must be positive"),
        ({"soft_cap": float("inf")}, "positive and finite"),
        ({"scale": jnp.ones(8)}, "scale must be one number"),
        ({"implementation": "mosaic_gpu"}, "runs on cuda.*Use implementation='xla'"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    x = jnp.zeros((1, 4, 4, 8))
    with pytest.raises(Exception, match=message):
        ops.attention(**{"query": x, "key": x, "value": x, **change})
