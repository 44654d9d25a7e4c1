"""`fuse` on modules, through transformations, and what it says of what it leaves."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals

import shunter
from benchmarks import hand_written
from shunter import ops
from tests.layers.fuse.fusing import SMALL, assert_equal, counts, drawn, reasons, traced_rows
from tests.support.numerics import assert_close, normal

QKV = [normal(i, (2, 6, 2, 8)) for i in range(3)]
IDS = np.int32([[0, 0, 1, 1, 1, 2], [4, 4, 4, 4, 7, 7]])
TOKENS = np.random.default_rng(0).integers(0, SMALL.vocabulary, (2, 7)).astype(np.int32)
HEAD = normal(0, (2, 6, 8)), normal(1, (11, 8)), IDS
MLP = normal(0, (6, 8)), normal(1, (8, 12)), normal(2, (8, 12)), normal(3, (12, 8))


def norm(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def weights_of(q, k, seen=True):
    return jax.nn.softmax(jnp.where(seen, jnp.einsum("bqhd,bkhd->bhqk", q, k), -1e30))


def attend(q, k, v, seen=True):
    return jnp.einsum("bhqk,bkhd->bqhd", weights_of(q, k, seen), v)


def mlp(x, gate, up, down, inside=lambda hidden: hidden):
    return inside(jax.nn.silu(x @ gate) * (x @ up)) @ down


def operands_of_attention(fused, *args):
    (kernel,) = shunter.explain(fused, *args).kernels
    return [shape for shape in kernel.shard_shapes[3:] if shape != "None"]


def test_a_hand_written_model_is_fused_whole_and_explained():
    loss, shapes = hand_written.loss_of(SMALL)
    fused, parameters = shunter.fuse(loss), drawn(shapes)
    report = shunter.explain(jax.grad(fused), parameters, TOKENS)
    rows = report.to_dict()["fusions"]
    layer = ["rms_norm", "rms_norm", "rotary", "rms_norm", "rotary", "attention", "rms_norm", "gated_mlp"]
    assert [row["op"] for row in rows] == [*layer * 2, "rms_norm", "linear_cross_entropy"]
    assert all(row["fused"] and not row["reason"] for row in rows)
    with open(hand_written.__file__) as file:
        lines = {f"hand_written.py:{number}": line for number, line in enumerate(file, 1)}
    words = {"rms_norm": "rsqrt", "rotary": "concatenate", "attention": "softmax", "gated_mlp": "silu"}
    assert all(words.get(row["op"], "optax") in lines[row["source"]] for row in rows)
    assert sorted(kernel.op for kernel in report.kernels) == sorted(row["op"] for row in rows)
    assert "Fusions" in repr(report)
    assert_equal(loss, fused, parameters, TOKENS)


def test_only_and_skip_choose_ops_and_a_second_fuse_adds_only_what_is_new():
    loss, shapes = hand_written.loss_of(SMALL)
    assert counts(shunter.fuse(loss, only="attention"), shapes, TOKENS) == {"attention": 2}
    some = shunter.fuse(loss, skip=["rms_norm", "rotary"])
    assert set(counts(some, shapes, TOKENS)) == {"attention", "gated_mlp", "linear_cross_entropy"}
    once = shunter.fuse(loss)
    assert counts(shunter.fuse(some), shapes, TOKENS) == counts(once, shapes, TOKENS)
    with warnings.catch_warnings(action="error"):
        texts = [
            jax.jit(fn).lower(shapes, TOKENS).as_text().partition("\n")[2]
            for fn in (once, shunter.fuse(once))
        ]
    assert texts[0] == texts[1]
    with pytest.raises(ValueError, match="'rope', which is no op"):
        shunter.fuse(loss, only="rope")


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm, self.statistics = nnx.RMSNorm(8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, *, twice=False):
        return self.dropout(self.statistics(self.norm(x))) * (1 + twice)


@pytest.mark.parametrize("way", ["module", "argument"])
def test_an_nnx_module_keeps_its_state_and_random_streams(way):
    plain, model = Stateful(), Stateful()
    fused = (
        shunter.fuse(model)
        if way == "module"
        else functools.partial(shunter.fuse(Stateful.__call__, only="rms_norm"), model)
    )
    for x in QKV[:2]:
        assert_close(fused(x, twice=True), plain(x, twice=True), 1e-5)
    assert_close(nnx.state(model, nnx.BatchStat), nnx.state(plain, nnx.BatchStat), 1e-5)


def test_a_linen_module_and_a_module_that_is_a_tree():
    model = linen.Sequential([linen.LayerNorm(), linen.MultiHeadDotProductAttention(2)])
    variables, fused = model.init(jax.random.key(0), HEAD[0]), shunter.fuse(model)
    assert counts(fused.apply, variables, HEAD[0]) == {"layer_norm": 1, "attention": 1}
    assert shunter.verify(model, fused, variables, HEAD[0], quiet=True).ok

    tree = jax.tree_util.Partial(lambda scale, x: norm(x) * scale, normal(1, 8))
    gradients = (jax.grad(lambda m: (m(QKV[0]) * QKV[1]).sum())(m) for m in (shunter.fuse(tree), tree))
    assert_close(*gradients, 1e-5)


@pytest.mark.parametrize(
    ("mask", "operands"),
    [
        (lambda i, j, ids: (j <= i) & (i - j < 3), []),
        (lambda i, j, ids: np.tri(6, dtype=bool), []),
        (lambda i, j, ids: (ids[:, None, :, None] == ids[:, None, None]) & (j <= i), ["int32[2,6]"] * 2),
        (lambda i, j, ids: j < ids[:, -1, None, None, None], ["int32[2]"]),
        (lambda i, j, ids: (ids > 0)[:, None, None] & (j <= i), ["bool[2,1,1,6]"]),
    ],
    ids=["window", "table", "segments", "lengths", "padding"],
)
@pytest.mark.parametrize("inside", ["scan", "while", "cond", "remat"])
def test_a_mask_from_outside_a_loop_becomes_its_arguments(mask, operands, inside):
    def fn(q, k, v, ids):
        seen = jnp.asarray(mask(jnp.arange(6)[:, None], jnp.arange(6), ids))
        layer = functools.partial(attend, k=k, v=v, seen=seen)
        return {
            "scan": lambda: lax.scan(lambda x, _: (layer(x), None), q, length=2)[0],
            "while": lambda: lax.while_loop(
                lambda c: c[0] < ids[1, 0], lambda c: (c[0] + 1, layer(c[1])), (0, q)
            )[1],
            "cond": lambda: lax.cond(ids[1, 0] > 0, layer, jnp.negative, q),
            "remat": lambda: jax.checkpoint(attend)(q, k, v, seen),
        }[inside]()

    fused = shunter.fuse(fn)
    assert operands_of_attention(fused, *QKV, IDS) == operands
    assert_close(jax.jit(fused)(*QKV, IDS), jax.jit(fn)(*QKV, IDS), 1e-5)


def test_a_long_causal_mask_is_never_made():
    x = jax.ShapeDtypeStruct((1, 65536, 1, 8), jnp.float32)
    fused = shunter.fuse(lambda x: attend(x, x, x, jnp.tril(jnp.ones((65536, 65536), bool))))
    assert "65536,65536" not in str(jax.make_jaxpr(fused)(x))


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "local_window_size": (2, 0)},
        {"key_value_seq_lengths": np.int32([0, 4]), "query_seq_lengths": np.int32([6, 3])},
        {"bias": normal(5, (1, 4, 6, 6)), "mask": IDS[:, None, :, None] > IDS[:, None, None], "scale": 0.3},
    ],
)
def test_jaxs_own_attention(options):
    fn, args = functools.partial(jax.nn.dot_product_attention, **options), (normal(4, (2, 6, 4, 8)), *QKV[1:])
    assert counts(shunter.fuse(fn), *args) == {"attention": 1}
    assert_equal(fn, shunter.fuse(fn), *args)


def test_a_custom_jvp_keeps_its_rule_and_a_custom_vjp_is_left_alone():
    @jax.custom_jvp
    def straight_through(x):
        return norm(x)

    straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), 3 * tangents[0]))
    fused = shunter.fuse(straight_through)
    assert_equal(straight_through, fused, QKV[0])
    assert shunter.explain(jax.value_and_grad(lambda x: fused(x).sum()), QKV[0]).summary() == "rms_norm=xla"

    own = jax.custom_vjp(norm)
    own.defvjp(lambda x: (norm(x), None), lambda _, cotangent: (2 * cotangent,))
    with pytest.warns(shunter.FallbackWarning, match="found no attention.*custom_vjp"):
        assert_close(jax.grad(lambda x: shunter.fuse(own)(x).sum())(QKV[0]), 2 * jnp.ones_like(QKV[0]), 0)


def test_a_norm_whose_gain_is_made_of_its_own_input():
    def fn(x, y):
        total = x + y
        return norm(total) * total.mean((0, 1, 2)), total

    assert counts(shunter.fuse(fn), *QKV[:2]) == {"rms_norm": 1}
    assert_equal(fn, shunter.fuse(fn), *QKV[:2])


def test_weights_of_zero_get_their_gradient():
    def fn(hidden, table, labels, weights):
        return (optax.softmax_cross_entropy_with_integer_labels(hidden @ table.T, labels) * weights).sum()

    assert_equal(fn, shunter.fuse(fn), *HEAD, (IDS > 0).astype(np.float32))


def test_effects_keep_their_order():
    seen = []

    def fn(x):
        jax.debug.callback(lambda _: seen.append("before"), x, ordered=True)
        x = lax.fori_loop(
            0, 2, lambda _, x: (jax.debug.callback(lambda: seen.append("in"), ordered=True), norm(x))[1], x
        )
        jax.debug.callback(lambda _: seen.append("after"), x, ordered=True)
        return x

    jax.block_until_ready(jax.jit(shunter.fuse(fn))(QKV[0]))
    jax.effects_barrier()
    assert seen == ["before", "in", "in", "after"]


def test_names_stay_in_force(capsys):
    def fn(q, k, v):
        return jnp.sin(checkpoint_name(attend(checkpoint_name(jnp.sin(q) * 2, "query"), k, v), "out")).sum()

    saving = jax.checkpoint(fn, policy=jax.checkpoint_policies.save_only_these_names("query", "out"))
    print_saved_residuals(shunter.fuse(saving), *QKV)
    assert capsys.readouterr().out.count("f32[2,6,2,8]") == 5
    assert counts(shunter.fuse(saving), *QKV) == {"attention": 1}
    named = shunter.fuse(functools.partial(mlp, inside=lambda hidden: checkpoint_name(hidden, "hidden")))
    assert "checkpoint name 'hidden'" in reasons(named, *MLP)


def test_a_policy_that_saves_matmuls_saves_the_ops_in_their_place(capsys):
    for policy in (None, jax.checkpoint_policies.dots_saveable):
        print_saved_residuals(
            shunter.fuse(jax.checkpoint(lambda *args: jnp.sin(mlp(*args)).sum(), policy=policy)), *MLP
        )
        assert ("f32[6,12]" in capsys.readouterr().out) == (policy is not None)


def test_what_is_returned_from_inside_stays_right_and_costs_nothing_if_unused():
    def loss(hidden, table, labels):
        logits = hidden @ table.T
        return (
            optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(),
            logits,
            (logits.argmax(-1) == labels).mean(),
        )

    def with_weights(q, k, v):
        weights = weights_of(q, k)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v), weights

    for fn, args in ((loss, HEAD), (with_weights, QKV)):
        (row,) = traced_rows(shunter.fuse(fn), *args)
        assert row.fused and "returned too" in row.reason
        assert_equal(fn, shunter.fuse(fn), *args)
    assert (
        "2x6x11" not in jax.jit(jax.grad(lambda *args: shunter.fuse(loss)(*args)[0])).lower(*HEAD).as_text()
    )


@pytest.mark.parametrize(
    ("fn", "args", "reason"),
    [
        (
            lambda q, k, v: jnp.einsum("bhqk,bkhd->bqhd", w := weights_of(q, k), v) + (w**2).sum(),
            QKV,
            "also needs",
        ),
        (lambda x: x / jnp.sqrt((x * x).sum(-1, keepdims=True)), QKV[:1], "not their mean"),
        (
            lambda x, *w: (x @ w[0] * jax.nn.sigmoid(2 * (x @ w[0])) * (x @ w[1])) @ w[2],
            MLP,
            "its activation",
        ),
        (
            lambda h, t, soft: optax.softmax_cross_entropy(h @ t.T, soft),
            (*HEAD[:2], normal(2, (2, 6, 11))),
            "integer labels",
        ),
    ],
)
def test_a_near_miss_says_where_and_why(fn, args, reason):
    with pytest.warns(shunter.FallbackWarning, match=f"Nothing in .* is fused.*{reason}"):
        report = shunter.explain(shunter.fuse(fn), *args)
    ((row,), (finding,)) = (
        report.fusions,
        [finding for finding in report.warnings if finding.kind == "fusion"],
    )
    assert not row.fused and row.source.startswith("test_fuse.py:") and row.source in finding.problem


def test_a_gradient_is_left_as_it_is_with_advice():
    gradient = jax.grad(lambda *args: attend(*args).sum())
    with pytest.warns(shunter.FallbackWarning, match=r"jax.value_and_grad\(shunter.fuse\(loss_fn\)\)"):
        assert_close(shunter.fuse(gradient)(*QKV), gradient(*QKV), 1e-6)


@pytest.mark.parametrize("broadcast", [False, True])
def test_attention_dropout_keeps_its_rate_and_is_reported(broadcast):
    def fn(q, v, key):
        return nnx.dot_product_attention(
            q, q, v, dropout_rate=0.25, dropout_rng=key, broadcast_dropout=broadcast
        )

    args = jnp.zeros((2, 64, 2, 64)), jnp.eye(64)[None, :, None] * jnp.ones((2, 1, 2, 1)), jax.random.key(0)
    fused = shunter.fuse(fn)
    weights = np.asarray(fused(*args))
    assert (weights > 0).mean() == pytest.approx(0.75, abs=0.03)
    np.testing.assert_allclose(weights[weights > 0], 1 / 64 / 0.75, rtol=1e-5)
    assert np.array_equal(weights[0], weights[1]) == broadcast
    assert "dropout of 0.25" in traced_rows(fused, *args)[0].reason
    assert shunter.verify(fn, fused, *QKV[:2], args[2], quiet=True).ok


def test_verify_names_the_first_site_that_differs(monkeypatch):
    def fn(x, gate, up, down):
        return lax.scan(lambda x, _: (norm(mlp(norm(x), gate, up, down)), None), x, length=2)[0]

    report = shunter.verify(fn, shunter.fuse(fn), *MLP, quiet=True)
    assert report.ok and [layer.module for layer in report.layers] == [
        "rms_norm",
        "gated_mlp",
        "rms_norm",
        "fn",
    ]

    right = ops.gated_mlp
    monkeypatch.setattr(ops, "gated_mlp", lambda up, **rest: right(up=lax.stop_gradient(up), **rest))
    report = shunter.verify(fn, shunter.fuse(fn), *MLP, quiet=True)
    assert report.first_difference.startswith("gated_mlp at test_fuse.py:")
    assert [layer.ok for layer in report.layers] == [True, False, True, False]


def test_verify_accepts_tables_whose_halves_are_equal():
    def fn(x, angles):
        both = jnp.concatenate([angles, angles], -1)
        return x * jnp.cos(both) + jnp.concatenate([-x[..., 4:], x[..., :4]], -1) * jnp.sin(both)

    report = shunter.verify(fn, shunter.fuse(fn), QKV[0], normal(5, (6, 1, 4)), quiet=True)
    assert report.ok and report.layers[0].module == "rotary"


def test_fp8_takes_the_large_matmuls_with_weights():
    def fn(x, wide, narrow):
        return jnp.tanh(x @ wide) @ narrow, jnp.tanh(x) @ jnp.tanh(wide)

    args = (
        normal(0, (2, 16, 128), jnp.bfloat16),
        normal(1, (128, 128), jnp.bfloat16, 0.1),
        normal(2, (128, 16), jnp.bfloat16),
    )
    fused = shunter.fuse(fn, quantize="fp8")
    assert counts(fused, *args) == {"linear": 1}
    assert_close(fused(*args)[0], jnp.tanh(ops.linear(*args[:2], quantize="fp8")) @ args[2], 0)
