"""Attention that also returns its weights after dropout, or its dropout mask."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shunter
from tests.layers.fuse.fusing import assert_equal, counts, reasons
from tests.support.numerics import normal

KEY = jax.random.key(0)
SIZES = {"a": 2, "b": 4, "h": 3, "g": 2, "q": 5, "k": 7, "d": 8}
CAUSAL = np.tri(5, 7, dtype=bool)
PADDED = CAUSAL & (np.arange(7) >= 2)  # The first two queries see nothing.
BIAS = np.where(np.arange(7) >= 2, normal(3, (3, 5, 7)), np.float32(-3e38))


def attend(q, k, v, kept, spelling="bqhd,bkhd->bhqk"):
    of_q, of_k, of_weights = spelling.replace("->", ",").split(",")
    dropped = jnp.where(kept, jax.nn.softmax(jnp.einsum(spelling, q, k) / 3, of_weights.index("k")) / 0.8, 0)
    return jnp.einsum(f"{of_weights},{of_k}->{of_q}", dropped, v), dropped


def operands(spelling="bqhd,bkhd->bhqk"):
    of_q, of_k, of_weights = ([SIZES[x] for x in part] for part in spelling.replace("->", ",").split(","))
    return [normal(i, shape) for i, shape in enumerate((of_q, of_k, of_k))], of_weights


@pytest.mark.parametrize("shared", [False, True], ids=["each", "broadcast"])
@pytest.mark.parametrize(
    "spelling",
    ["bqhd,bkhd->bhqk", "bhqd,bhkd->kbqh", "bqhgd,bkhd->bghqk", "abqhd,abkhd->abhqk", "qd,kd->qk"],
)
def test_the_weights_and_the_mask_are_those_that_made_the_result(spelling, shared):
    qkv, shape = operands(spelling)
    drawn = [1 if shared and x not in "qk" else SIZES[x] for x in spelling.split("->")[1]]

    def fn(q, k, v):
        kept = jax.random.bernoulli(KEY, 0.8, drawn)
        return *attend(q, k, v, jnp.broadcast_to(kept, shape), spelling), kept

    fused = shunter.fuse(fn)
    assert counts(fused, *qkv) == {"attention": 1}, reasons(fused, *qkv)
    kept = np.asarray(jax.jit(fused)(*qkv)[2])
    assert 0.6 < kept.mean() < 0.95 and (kept != fn(*qkv)[2]).any()
    assert_equal(lambda *qkv: attend(*qkv, kept, spelling), lambda *qkv: fused(*qkv)[:2], *qkv)


def test_in_a_scan_each_step_has_its_own_mask():
    (q, k, v), shape = operands()

    def fn(q):
        def layer(q, key):
            out, dropped = attend(q, k, v, jax.random.bernoulli(key, 0.8, shape))
            return out, (out, dropped)

        return jax.lax.scan(layer, q, jax.random.split(KEY, 2))[1]

    assert counts(shunter.fuse(fn), q) == {"attention": 1}
    outs, weights = shunter.fuse(fn)(q)
    np.testing.assert_allclose(outs, jnp.einsum("lbhqk,bkhd->lbqhd", weights, v), atol=1e-5)
    assert ((weights[0] == 0) != (weights[1] == 0)).any()


def test_weights_that_go_unused_are_not_computed():
    qkv, shape = operands()

    def lowered(results):
        fused = shunter.fuse(lambda *qkv: attend(*qkv, jax.random.bernoulli(KEY, 0.8, shape))[:results])
        return jax.jit(lambda *qkv: fused(*qkv)[0]).lower(*qkv).as_text()

    assert lowered(2).count("dot_general") == lowered(1).count("dot_general") == 2


@pytest.mark.filterwarnings("ignore::shunter.FallbackWarning")
@pytest.mark.parametrize("use", ["sliced", "twice"])
def test_a_mask_that_cannot_be_the_ops_leaves_the_plain_code(use):
    (q, k, v), shape = operands()

    def fn(q):
        if use == "sliced":
            return attend(q, k, v, jax.random.bernoulli(KEY, 0.8, (*shape[:3], 9))[..., 1:8])
        kept = jax.random.bernoulli(KEY, 0.8, shape)
        return attend(attend(q, k, v, kept)[0], k, v, kept)

    fused = shunter.fuse(fn)
    assert counts(fused, q) == ({"attention": 1} if use == "twice" else {})
    assert "returned after dropout" in reasons(fused, q)
    out, weights = fused(q)
    np.testing.assert_allclose(out, jnp.einsum("bhqk,bkhd->bqhd", weights, v), atol=1e-5)


def test_weights_from_before_dropout_can_be_returned_under_any_mask():
    (q, k, v), shape = operands()

    def fn(q, seen):
        weights = jax.nn.softmax(jnp.where(seen, jnp.einsum("bqhd,bkhd->bhqk", q, k), -1e30))
        dropped = jnp.where(jax.random.bernoulli(KEY, 0.8, shape), weights / 0.8, 0)
        return jnp.einsum("bhqk,bkhd->bqhd", dropped, v), weights

    fused = shunter.fuse(fn)
    assert counts(fused, q, PADDED) == {"attention": 1}
    assert "returned after dropout" not in reasons(fused, q, PADDED)
    np.testing.assert_allclose(fused(q, PADDED)[1], fn(q, PADDED)[1], atol=1e-6)


@pytest.mark.filterwarnings("ignore::shunter.FallbackWarning")
@pytest.mark.parametrize(
    ("weights_of", "is_fused"),
    [
        (lambda s, seen: jax.nn.softmax(jnp.where(seen, s, -1e30)), False),
        (lambda s, seen: jax.nn.softmax(s + jnp.where(seen, 0, -1e9)), False),
        (lambda s, seen: jax.nn.softmax(jnp.where(CAUSAL, s + BIAS, -1e9)), False),
        (lambda s, seen: jnp.where(seen, jax.nn.softmax(jnp.where(seen, s, -1e30)), 0), True),
        (lambda s, seen: jax.nn.softmax(jnp.where(CAUSAL, s, -1e30)), True),
    ],
    ids=["selected", "added", "padding in a bias", "masked again", "causal"],
)
def test_returned_weights_made_the_result_in_fully_masked_rows_too(weights_of, is_fused):
    (q, k, v), shape = operands()

    def fn(q, seen):
        weights = weights_of(jnp.einsum("bqhd,bkhd->bhqk", q, k), seen)
        dropped = jnp.where(jax.random.bernoulli(KEY, 0.8, shape), weights / 0.8, 0)
        return jnp.einsum("bhqk,bkhd->bqhd", dropped, v), dropped

    fused = shunter.fuse(fn)
    out, weights = fused(q, PADDED)
    np.testing.assert_allclose(out, jnp.einsum("bhqk,bkhd->bqhd", weights, v), atol=1e-5)
    assert bool(counts(fused, q, PADDED)) == is_fused
    assert ("returned after dropout" in reasons(fused, q, PADDED)) != is_fused
