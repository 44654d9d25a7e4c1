"""Attention that also returns its weights after dropout, or its dropout mask."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import shunter
from tests.layers.fuse.fusing import assert_equal, counts, reasons, traced_rows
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


def through_a_ref(q, k, v, kept):
    out, dropped = attend(q, k, v, kept)
    (ref := jax.new_ref(jnp.zeros_like(dropped)))[...] = dropped
    return out, ref[...]


def by_a_scaled_mask(q, k, v, kept):
    def weights():
        return jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))

    scaled = kept / 0.8
    return jnp.einsum("bhqk,bkhd->bqhd", weights() * scaled, v), weights() * scaled


def drawn_twice_by_flax(q, k, v, _):
    dropout = {"dropout_rng": KEY, "dropout_rate": 0.2}
    return linen.dot_product_attention(q, k, v, **dropout), linen.dot_product_attention_weights(
        q, k, **dropout
    )


@pytest.mark.parametrize(
    "form",
    [
        through_a_ref,
        by_a_scaled_mask,
        drawn_twice_by_flax,
        lambda *args: (attend(*args)[0], attend(*args)[1]),
        lambda *args: (jax.checkpoint(lambda: attend(*args)[0])(), attend(*args)[1]),
    ],
)
def test_weights_that_leave_by_another_way_made_the_result_too(form):
    (q, k, v), shape = operands()
    fused = shunter.fuse(lambda q: form(q, k, v, jax.random.bernoulli(KEY, 0.8, shape)))
    assert counts(fused, q) == {"attention": 1}
    out, weights = jax.jit(fused)(q)
    np.testing.assert_allclose(out, jnp.einsum("bhqk,bkhd->bqhd", weights, v), atol=1e-5)


def test_a_callback_gets_the_weights_that_made_the_result():
    (q, k, v), shape = operands()
    seen = []

    def fn(q):
        out, dropped = attend(q, k, v, jax.random.bernoulli(KEY, 0.8, shape))
        jax.debug.callback(seen.append, dropped)
        return out

    assert counts(shunter.fuse(fn), q) == {"attention": 1}
    out = jax.jit(shunter.fuse(fn))(q)
    jax.effects_barrier()
    np.testing.assert_allclose(out, jnp.einsum("bhqk,bkhd->bqhd", *seen, v), atol=1e-5)


@pytest.mark.parametrize("gathered", [jnp.stack, lambda weights: jnp.stack(weights).std()])
def test_the_weights_of_all_layers_can_be_returned_as_one(gathered):
    (q, k, v), shape = operands()

    def fn(kept, q):
        weights = []
        for layer in range(3):
            q, dropped = attend(q, k, v, kept[layer])
            weights.append(dropped)
        return jnp.square(q).sum(), gathered(weights)

    assert_plain_but_for_the_draw(fn, (3, *shape), q, sites=3)


def test_layers_that_share_a_mask_and_return_none_need_no_second_look_at_masked_rows():
    (q, k, v), shape = operands()

    def fn(q, seen):
        for _ in range(2):
            q = masked(MASKINGS["selected"], jax.random.bernoulli(KEY, 0.8, shape), q, k, v, seen)[0]
        return q

    rows = traced_rows(shunter.fuse(fn), q, PADDED)
    assert [(row.fused, "computed again" in row.reason) for row in rows] == [(True, False)] * 2


def test_weights_that_go_unused_are_not_computed():
    qkv, shape = operands()

    def lowered(results):
        fused = shunter.fuse(lambda *qkv: attend(*qkv, jax.random.bernoulli(KEY, 0.8, shape))[:results])
        return jax.jit(lambda *qkv: fused(*qkv)[0]).lower(*qkv).as_text()

    assert lowered(2).count("dot_general") == lowered(1).count("dot_general") == 2


def assert_plain_but_for_the_draw(fn, drawn, *args, sites=1, tolerance=2e-5):
    """`fn(kept, *args)`, fused, is itself unfused under the mask that it shows, gradients included."""

    def drawing(*args):
        kept = jax.random.bernoulli(KEY, 0.8, drawn)
        return fn(kept, *args), kept

    assert counts(shunter.fuse(drawing), *args) == {"attention": sites}
    kept = np.asarray(jax.jit(shunter.fuse(drawing))(*args)[1])
    assert 0.7 < kept.mean() < 0.9 and (kept != drawing(*args)[1]).any()
    without_the_mask = shunter.fuse(lambda *args: drawing(*args)[0])
    assert_equal(functools.partial(fn, kept), without_the_mask, *args, tolerance=tolerance)


@pytest.mark.parametrize(
    ("drawn", "first", "second"),
    [
        ((4, 3, 5, 7), lambda kept: kept, lambda kept: kept),
        ((2, 4, 3, 5, 7), lambda kept: kept[0], lambda kept: kept[1]),
        ((4, 3, 5, 22), lambda kept: kept[..., 1:8], lambda kept: kept[..., 8::2]),
        ((900,), lambda kept: kept[:420].reshape(4, 3, 5, 7), lambda kept: kept[480:].reshape(7, 5, 3, 4).T),
        ((12, 8), lambda kept: kept[:5, :7], lambda kept: kept[5:, 3:].T),
    ],
    ids=["shared", "one for each layer", "sliced", "flat", "broadcast"],
)
def test_two_sites_can_read_one_mask(drawn, first, second):
    def fn(kept, q, k, v):
        hidden, weights = attend(q, k, v, first(kept))
        return attend(hidden, k, v, second(kept)), weights

    assert_plain_but_for_the_draw(fn, drawn, *operands()[0], sites=2)


def test_layers_that_slice_one_mask_drop_different_weights():
    qkv, shape = operands()

    def fn(*qkv):
        kept = jax.random.bernoulli(KEY, 0.8, (2, *shape))
        return [attend(*qkv, kept[layer])[0] for layer in range(2)]

    assert counts(shunter.fuse(fn), *qkv) == {"attention": 2}
    first, second = shunter.fuse(fn)(*qkv)
    assert np.abs(first - second).mean() > 0.1


@pytest.mark.parametrize("both_return", [False, True])
def test_overlapping_parts_of_a_mask_can_show_only_one_ops_choice(both_return):
    (q, k, v), shape = operands()

    def fn(q):
        kept = jax.random.bernoulli(KEY, 0.8, (*shape[:3], 9))
        return attend(q, k, v, kept[..., :7])[: 1 + both_return], attend(q, k, v, kept[..., 2:])

    fused = shunter.fuse(fn)
    assert counts(fused, q) == {"attention": 2 - both_return}
    assert ("Draw a mask for each" in reasons(fused, q)) == both_return
    for out, weights in fused(q)[not both_return :]:
        np.testing.assert_allclose(out, jnp.einsum("bhqk,bkhd->bqhd", weights, v), atol=1e-5)


def test_weights_from_before_dropout_can_be_returned_under_any_mask():
    (q, k, v), shape = operands()

    def fn(q, seen):
        weights = jax.nn.softmax(jnp.where(seen, jnp.einsum("bqhd,bkhd->bhqk", q, k), -1e30))
        dropped = jnp.where(jax.random.bernoulli(KEY, 0.8, shape), weights / 0.8, 0)
        return jnp.einsum("bhqk,bkhd->bqhd", dropped, v), weights

    fused = shunter.fuse(fn)
    assert counts(fused, q, PADDED) == {"attention": 1}
    assert "computed again" not in traced_rows(fused, q, PADDED)[0].reason
    np.testing.assert_allclose(fused(q, PADDED)[1], fn(q, PADDED)[1], atol=1e-6)


MASKINGS = {
    "selected": lambda s, seen: jax.nn.softmax(jnp.where(seen, s, -1e30)),
    "added": lambda s, seen: jax.nn.softmax(s + jnp.where(seen, 0, -1e9)),
    "lowest added": lambda s, seen: jax.nn.softmax(s + jnp.where(seen, 0, np.finfo(np.float32).min)),
    "padding in a bias": lambda s, seen: jax.nn.softmax(jnp.where(CAUSAL, s + BIAS, -1e9)),
    "both": lambda s, seen: jax.nn.softmax(jnp.where(seen, s + BIAS[..., ::-1], -1e9)),
    "masked again": lambda s, seen: jnp.where(seen, jax.nn.softmax(jnp.where(seen, s, -1e30)), 0),
}


def masked(weights_of, kept, q, k, v, seen):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    weights = weights_of(jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32), seen)
    dropped = jnp.where(kept, weights / 0.8, 0).astype(v.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", dropped, v), dropped


@pytest.mark.parametrize("drawn", [(4, 3, 5, 7), (5, 7)], ids=["each", "broadcast"])
@pytest.mark.parametrize("masking", MASKINGS)
def test_returned_weights_made_the_result_in_fully_masked_rows_too(masking, drawn):
    (q, k, v), _ = operands()
    seen = np.stack([PADDED, CAUSAL, CAUSAL, PADDED])[:, None]
    fn = functools.partial(masked, MASKINGS[masking])
    assert_plain_but_for_the_draw(fn, drawn, q, k[:, :, :1], v[:, :, :1], seen)


def test_weights_that_are_thinned_a_second_time_for_the_caller():
    (q, k, v), shape = operands()

    def fn(kept, q, seen):
        weights = MASKINGS["selected"](jnp.einsum("bqhd,bkhd->bhqk", q, k), seen)
        return jnp.einsum("bhqk,bkhd->bqhd", jnp.where(kept, weights / 0.8, 0), v), weights * kept

    assert_plain_but_for_the_draw(fn, shape, q, PADDED)


def test_an_added_mask_lets_gradients_into_fully_masked_rows_under_dropout_too():
    (q, k, v), shape = operands()

    def gradient(wrap, kept):
        rows = wrap(lambda q, seen: masked(MASKINGS["added"], kept(), q, k, v, seen)[0][:, :2].sum())
        return jax.grad(rows)(q, PADDED)

    expected = gradient(lambda fn: fn, lambda: True) * 0.8
    found = gradient(shunter.fuse, lambda: jax.random.bernoulli(KEY, 0.8, shape))
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("keys", [7, 9], ids=["whole", "sliced"])
def test_on_a_mesh_unused_weights_need_no_collective(keys, kind):
    def fn(kept, *args):
        return masked(MASKINGS["selected"], kept[..., :7], *args)

    def loss(*args):
        fused = shunter.fuse(lambda *args: fn(jax.random.bernoulli(KEY, 0.8, (4, 3, 5, keys)), *args))
        return (fused(*args)[0] ** 2).sum()

    with jax.set_mesh(jax.make_mesh((2,), ("data",), (kind,))):
        args = jax.device_put((*operands()[0], np.broadcast_to(PADDED, (4, 1, 5, 7))), jax.P("data"))
        assert_plain_but_for_the_draw(fn, (4, 3, 5, keys), *args)
        assert not shunter.explain(jax.grad(loss, (0, 1, 2)), *args).collectives


@pytest.mark.gpu
@pytest.mark.parametrize("masking", ["selected", "added"])
def test_fully_masked_rows_have_the_returned_dropout_on_a_gpu(masking):
    q, k, v = (normal(i, (2, 256, heads, 64), jnp.bfloat16) for i, heads in enumerate((4, 2, 2)))
    seen = np.tri(256, dtype=bool) & (np.arange(256) >= np.array([0, 150])[:, None, None, None])
    fn = functools.partial(masked, MASKINGS[masking])
    assert_plain_but_for_the_draw(fn, (2, 4, 256, 256), q / 8, k, v, seen, tolerance=3e-2)
