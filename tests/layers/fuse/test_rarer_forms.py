"""Added masks beside large scores, sinks, several batch axes, and other ways to write a norm and a loss."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax

import shunter
from tests.layers.fuse.fusing import assert_equal, counts, reasons
from tests.support.numerics import normal

QKV = [normal(i, (2, 6, 2, 8)) for i in range(3)]
SEEN = (np.arange(6) >= np.array([[2], [0]]))[:, None, None] & np.tri(6, dtype=bool)  # Padded on the left.


def attend(q, k, v, weights_of=jax.nn.softmax):
    return jnp.einsum("bhqk,bkhd->bqhd", weights_of(jnp.einsum("bqhd,bkhd->bhqk", q, k)), v)


def assert_fused_and_equal(op, fn, *args, **options):
    fused = shunter.fuse(fn)
    assert counts(fused, *args) == {op: 1}, reasons(fused, *args)
    assert_equal(fn, fused, *args, **options)


@pytest.mark.parametrize(
    ("dtype", "low", "after", "tolerance"),
    [(jnp.float16, -49152.0, 1.0, 5e-3), (jnp.float32, -1e9, 0.03, 2e-5)],
    ids=["float16", "float32"],
)
def test_large_scores_outlast_a_mask_that_is_added(dtype, low, after, tolerance):
    def fn(q, k, v, seen):
        return attend(q, k, v, lambda s: jax.nn.softmax((s + jnp.where(seen, 0, low).astype(dtype)) * after))

    # Whole numbers, so that both forms have the same scores to round.
    q, k, v = jnp.round(5 * QKV[0]), jnp.round(3 * QKV[1]), QKV[2]
    args = *(x.astype(dtype) for x in (q, k, v)), SEEN
    assert np.abs(fn(*args)[0, :2] - v[0].mean(0)).max() > 0.3
    assert_fused_and_equal("attention", fn, *args, tolerance=tolerance)


def test_each_shard_checks_its_own_fully_masked_rows():
    def fn(q, k, v, seen):
        return attend(q, k, v, lambda s: jax.nn.softmax((s + jnp.where(seen, 0, -1e9)) / 32))

    split = P("data", None, "tensor")
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "tensor"), (jax.sharding.AxisType.Auto,) * 2)):
        arrays = jnp.round(5 * QKV[0]), jnp.round(3 * QKV[1]), QKV[2], SEEN
        args = jax.device_put(arrays, (split, split, split, P("data")))
        assert_fused_and_equal("attention", fn, *args, tolerance=2e-5)
        gradient = jax.grad(lambda *args: (shunter.fuse(fn)(*args) ** 2).sum(), (0, 1, 2))
        assert not shunter.explain(gradient, *args).collectives


def with_sinks(first, low, q, k, v, sinks, seen):
    def weights_of(scores):
        scores = scores + jnp.where(seen, 0, low)
        column = jnp.broadcast_to(sinks, (*scores.shape[:-1], 1))
        joined = jnp.concatenate([column, scores] if first else [scores, column], -1)
        weights = jax.nn.softmax(joined if first else joined - joined.max(-1, keepdims=True))
        return weights[..., 1:] if first else weights[..., :-1]

    return attend(q, k, v, weights_of)


@pytest.mark.parametrize(("first", "low", "batch"), [(False, -1e9, 2), (True, -np.inf, 1)])
def test_sinks(first, low, batch):
    q, k, v, seen = (x[:batch] for x in (*QKV, SEEN))
    assert_fused_and_equal(
        "attention", lambda *args: with_sinks(first, low, *args), q, k, v, normal(3, (2, 1, 1)), seen
    )


def test_a_column_that_differs_from_query_to_query_is_no_sink():
    fused = shunter.fuse(lambda *args: with_sinks(False, -1e9, *args))
    assert "differs from query to query" in reasons(fused, *QKV, normal(3, (6, 1)), SEEN)


def grouped(q, k, v, seen):
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, k) + jnp.where(seen[:, None], 0, -1e30)
    return jnp.einsum("bhgqk,bkhd->bqhgd", jax.nn.softmax(scores), v)


def test_inner_batch_axes_and_query_groups_stay_sharded():
    mesh, fn = shunter.mesh(data=2, fsdp=2, tensor=2), jax.vmap(grouped, (0, 0, 0, None))
    arrays = normal(0, (2, 2, 6, 3, 2, 4)), normal(1, (2, 2, 6, 3, 4)), normal(2, (2, 2, 6, 3, 4)), SEEN
    specs = P("data", "fsdp", None, None, "tensor"), P("data", "fsdp"), P("data", "fsdp"), P("fsdp")
    args = jax.device_put(arrays, tuple(jax.NamedSharding(mesh, spec) for spec in specs))
    assert_fused_and_equal("attention", fn, *args)
    gradient = jax.grad(lambda *args: (shunter.fuse(fn)(*args) ** 2).sum(), (0, 1, 2))
    # Traced with no mesh in sight.
    text = jax.jit(gradient, in_shardings=[x.sharding for x in args]).lower(*arrays).compile().as_text()
    assert set(re.findall("all-gather|all-to-all|all-reduce|collective-permute", text)) == {"all-reduce"}


def test_dropout_differs_along_a_batch_axis_that_may_be_sharded():
    def fn(q, v):
        weights = jax.nn.softmax(q @ q.mT)
        return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, weights.shape), weights * 2, 0) @ v

    with jax.set_mesh(shunter.mesh(data=2, fsdp=4)):
        args = jnp.zeros((2, 2, 3, 16, 4)), jnp.broadcast_to(jnp.eye(16), (2, 2, 3, 16, 16))
        assert counts(shunter.fuse(fn), *args) == {"attention": 1}
        weights = np.asarray(jax.jit(shunter.fuse(fn))(*args))
    assert len(np.unique(weights.reshape(12, -1), axis=0)) == 12


HEAD = normal(0, (6, 8)), normal(1, (11, 8)), np.int32([0, 3, 10, 7, 7, 1])
OF_PROBABILITIES = {
    "one-hot": lambda p, labels: -(jax.nn.one_hot(labels, 11) * jnp.log(p)).sum(-1).mean(),
    "picked first": lambda p, labels: -jnp.log(p[jnp.arange(6), labels]).mean(),
    "picked last": lambda p, labels: -jnp.take_along_axis(jnp.log(p), labels[:, None], -1).sum(),
}


@pytest.mark.parametrize("name", OF_PROBABILITIES)
def test_the_logarithm_of_a_softmax(name):
    def loss(change=lambda p: p):
        return lambda x, table, labels: OF_PROBABILITIES[name](change(jax.nn.softmax(x @ table.T)), labels)

    assert_fused_and_equal("linear_cross_entropy", loss(), *HEAD)
    for change in (lambda p: p + 1e-3, lambda p: p / 2):
        assert not counts(shunter.fuse(loss(change)), *HEAD)


def multiplied_out(formula):
    def fn(x, gain, bias):
        mean, root = x.mean(-1, keepdims=True), lax.rsqrt(x.var(-1, keepdims=True) + 0.1)
        return formula(x, mean, root * gain, bias, root)

    return fn


def test_a_layer_norm_that_is_multiplied_out():
    args = QKV[0] + 0.5, normal(1, 8), normal(2, 8)
    for formula in (
        lambda x, mean, factor, bias, _: x * factor + (bias - mean * factor),
        lambda x, mean, factor, bias, _: x * factor + (-mean * factor),
        lambda x, mean, factor, bias, _: x * factor - mean * factor + bias,
    ):
        assert_fused_and_equal("layer_norm", multiplied_out(formula), *args)
    for look_alike in (
        lambda x, mean, factor, bias, root: x * factor + (bias - mean * root),
        lambda x, mean, factor, bias, _: x * factor + (bias + mean * factor),
        lambda x, mean, factor, bias, _: x * factor + (bias - 2 * mean * factor),
        lambda x, mean, factor, bias, _: x * factor + (bias - mean[:1] * factor),
    ):
        assert not counts(shunter.fuse(multiplied_out(look_alike)), *args)


def test_verify_speaks_of_sites():
    fn = multiplied_out(lambda x, mean, factor, *_: (x - mean) * factor)
    report = str(shunter.verify(fn, shunter.fuse(fn), QKV[0], normal(1, 8), None, quiet=True))
    assert report.split()[:2] == ["site", "op"] and report.endswith("as a whole and in 1 sites inside.")


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["sinks", "small scores", "large scores"])
def test_fully_masked_rows_on_a_gpu(form):
    def fn(q, k, v, sinks, lengths):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
        scores += jnp.where(jnp.arange(256) < lengths[:, None, None, None], 0, -1e9)
        if form == "sinks":
            scores = jnp.concatenate([scores, jnp.broadcast_to(sinks, (2, 4, 256, 1))], -1)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores)[..., :256].astype(v.dtype), v)

    q, k, v = (normal(i, (2, 256, 4, 64), jnp.bfloat16) for i in range(3))
    q = jnp.round(2 * q) if form == "large scores" else q / 8
    args = q, jnp.round(k), v, normal(3, (4, 1, 1)), np.int32([0, 200])
    assert_fused_and_equal("attention", fn, *args, tolerance=3e-2)


@pytest.mark.parametrize("made_inside", [False, True])
def test_gpt_2s_mask_selects_by_arithmetic(made_inside):
    def fn(q, k, v, seen, other=lambda mask: mask):
        mask = jnp.tril(jnp.ones((6, 6))) if made_inside else seen.astype(q.dtype)
        return attend(q, k, v, lambda s: jax.nn.softmax(s / 3 * mask - 1e10 * (1 - other(mask))))

    def with_two_masks(*args):
        return fn(*args, other=lambda mask: mask.mT)

    assert_fused_and_equal("attention", fn, *QKV, SEEN)
    assert not counts(shunter.fuse(with_two_masks), *QKV, SEEN)


EVEN, ODD, FIRST, SECOND = np.s_[..., ::2], np.s_[..., 1::2], np.s_[..., :4], np.s_[..., 4:]


@pytest.mark.parametrize("start", [jnp.zeros_like, lambda x: x], ids=["zeros", "x"])
@pytest.mark.parametrize(
    ("read", "written", "is_rope"),
    [
        ((EVEN, ODD), (EVEN, ODD), True),
        ((FIRST, SECOND), (FIRST, SECOND), True),
        ((EVEN, ODD), (FIRST, SECOND), True),
        ((EVEN, ODD), (EVEN, EVEN), False),
        ((EVEN, ODD), (EVEN, SECOND), False),
        ((FIRST, SECOND), (FIRST, np.s_[..., 3:7]), False),
    ],
)
def test_rope_that_is_written_into_slices(start, read, written, is_rope):
    def fn(x, angles):
        (a, b), cos, sin = (x[part] for part in read), jnp.cos(angles), jnp.sin(angles)
        return start(x).at[written[0]].set(a * cos - b * sin).at[written[1]].set(a * sin + b * cos)

    args = QKV[0], normal(3, (6, 1, 4))
    assert counts(shunter.fuse(fn), *args) == ({"rotary": 1} if is_rope else {})
    assert_equal(fn, shunter.fuse(fn), *args)


def test_rope_that_reads_what_it_has_overwritten_is_left():
    def fn(x, angles):
        x = x.at[EVEN].set(x[EVEN] * jnp.cos(angles) - x[ODD] * jnp.sin(angles))
        return x.at[ODD].set(x[EVEN] * jnp.sin(angles) + x[ODD] * jnp.cos(angles))

    assert not counts(shunter.fuse(fn), QKV[0], normal(3, (6, 1, 4)))


STATES_TABLE_LABELS = normal(0, (2, 6, 8)), normal(1, (8, 20)), np.arange(12).reshape(2, 6)


def cross_entropy(logits, labels, class_weights=1.0):
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, 20) * class_weights).sum(-1).mean()


@pytest.mark.parametrize("low", [-1e9, np.finfo(np.float32).min])
def test_a_padded_vocabulary_is_ruled_out_by_a_bias(low):
    def fn(x, table, labels):
        return cross_entropy(x @ table + jnp.where(jnp.arange(20) < 15, 0, low), labels)

    assert_fused_and_equal("linear_cross_entropy", fn, *STATES_TABLE_LABELS)


TOKENS = np.arange(6)
FIXED_LABELS = {
    "counting": lambda z: optax.softmax_cross_entropy_with_integer_labels(z, jnp.arange(6)),
    "in steps": lambda z: -jax.nn.log_softmax(z)[TOKENS, 3 * TOKENS + 2].mean(),
    "the diagonal": lambda z: (jax.nn.logsumexp(z, -1) - z[TOKENS, TOKENS]).sum(),
    "all alike": lambda z: -jnp.log(jax.nn.softmax(z)[TOKENS, 0 * TOKENS + 4]),
    "classes that start later": lambda z: -jax.nn.log_softmax(z[:, 3:])[TOKENS, TOKENS].sum(),
    "down the columns": lambda z: -jax.nn.log_softmax(z[:, :6], 0)[TOKENS, TOKENS].mean(),
}
FIXED_LOOK_ALIKES = {
    "two columns": lambda z: -jax.nn.log_softmax(z)[:, 4:6].sum(),
    "another token's logit": lambda z: (jax.nn.logsumexp(z, -1) - z[0 * TOKENS, TOKENS]).sum(),
    "a class outside the softmax": lambda z: (jax.nn.logsumexp(z[:, :10], -1) - z[TOKENS, TOKENS + 7]).sum(),
    "tokens in another order": lambda z: (jax.nn.logsumexp(z, -1) - z[TOKENS[::-1], TOKENS]).sum(),
    "both ways": lambda z: sum(jax.nn.log_softmax(z[:, :6], axis)[TOKENS, TOKENS].sum() for axis in (0, 1)),
}
ROWS_AND_TABLE = normal(0, (6, 8)), normal(1, (8, 20))


@pytest.mark.parametrize("name", FIXED_LABELS)
def test_labels_may_be_constants_that_count_evenly(name):
    assert_fused_and_equal("linear_cross_entropy", lambda x, w: FIXED_LABELS[name](x @ w), *ROWS_AND_TABLE)


@pytest.mark.parametrize("name", FIXED_LOOK_ALIKES)
def test_other_slices_of_the_logits_stay_right(name):
    def fn(x, table):
        return FIXED_LOOK_ALIKES[name](x @ table)

    assert_equal(fn, shunter.fuse(fn), *ROWS_AND_TABLE)


def test_constant_labels_serve_for_logits_that_are_flattened():
    def fn(x, table):
        return FIXED_LABELS["counting"]((x @ table).reshape(6, 20))

    assert_fused_and_equal("linear_cross_entropy", fn, normal(0, (2, 3, 8)), ROWS_AND_TABLE[1])


@pytest.mark.parametrize("z_loss", [0, 0.01])
@pytest.mark.parametrize("form", ["outside the vocabulary", "masked targets", "masked losses"])
def test_a_token_that_does_not_count_may_lie_on_a_class_that_is_ruled_out(form, z_loss):
    def fn(x, table, weights, labels):
        logits, counts = x @ table + jnp.where(jnp.arange(20) > 0, 0, -np.inf), labels > 0
        if form == "masked losses":
            losses = jnp.where(counts, optax.softmax_cross_entropy_with_integer_labels(logits, labels), 0)
        elif form == "masked targets":
            losses = optax.safe_softmax_cross_entropy(logits, jax.nn.one_hot(labels, 20) * counts[:, None])
        else:
            losses = optax.safe_softmax_cross_entropy(logits, jax.nn.one_hot(labels - 100 * ~counts, 20))
        return ((losses + z_loss * jax.nn.logsumexp(logits, -1) ** 2 if z_loss else losses) * weights).sum()

    args = *ROWS_AND_TABLE, normal(2, (6,)), jnp.array([0, 14, 0, 3, 19, 7])
    assert_fused_and_equal("linear_cross_entropy", fn, *args)


def test_constant_labels_serve_in_a_scan_in_a_shard_map():
    @jax.shard_map(
        mesh=jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)),
        in_specs=(P("x"), P()),
        out_specs=P("x"),
    )
    def fn(x, table):
        return lax.map(lambda rows: FIXED_LABELS["counting"](rows @ table), x)

    assert_fused_and_equal("linear_cross_entropy", fn, normal(0, (4, 6, 8)), ROWS_AND_TABLE[1])


@pytest.mark.parametrize(("smoothing", "low"), [(0, 0), (0.1, 0), (0, -np.inf)])
def test_optaxs_safe_cross_entropy(smoothing, low):
    def fn(x, table, labels):
        targets = optax.smooth_labels(jax.nn.one_hot(labels, 20), smoothing)
        return optax.safe_softmax_cross_entropy(x @ table + jnp.where(jnp.arange(20) < 15, 0, low), targets)

    assert_fused_and_equal("linear_cross_entropy", fn, *ROWS_AND_TABLE, jnp.array([0, 14, -1, 3, 25, 7]))


@pytest.mark.parametrize(
    "kept", [lambda t: t == 0, lambda t: t != 0, lambda t: t > 0.5, lambda t: t[::-1] > 0.5]
)
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_where_that_leaves_out_targets_stays_right(kept, smoothing):
    def fn(x, table, labels):
        targets = optax.smooth_labels(jax.nn.one_hot(labels, 20), smoothing)
        return jnp.where(kept(targets), targets * jax.nn.log_softmax(x @ table), 0).sum()

    assert_equal(fn, shunter.fuse(fn), *ROWS_AND_TABLE, jnp.array([0, 14, -1, 3, 14, 7]))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["safe", "constant labels"])
def test_rarer_losses_on_a_gpu(form):
    def fn(x, table, labels):
        logits = (x @ table).astype(jnp.float32) + jnp.where(jnp.arange(8192) < 8000, 0, -np.inf)
        if form == "safe":
            return optax.safe_softmax_cross_entropy(logits, jax.nn.one_hot(labels, 8192)).mean()
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(512)).mean()

    x, table = normal(0, (512, 256), jnp.bfloat16), normal(1, (256, 8192), jnp.bfloat16, scale=1 / 16)
    labels = np.where(np.arange(512) % 7 == 0, 9000, np.arange(512) * 15)
    assert_fused_and_equal("linear_cross_entropy", fn, x, table, labels, tolerance=3e-2)


def test_a_mean_square_may_be_a_squared_length():
    def fn(x):
        return x * lax.rsqrt(jnp.linalg.norm(x, axis=-1, keepdims=True) ** 2 / 8 + 0.1)

    assert_fused_and_equal("rms_norm", fn, QKV[0])


def by_probabilities(guard):
    return lambda x, table, labels: (
        jax.nn.one_hot(labels, 20) * jnp.log(guard(jax.nn.softmax(x @ table)))
    ).sum()


NEAR_MISSES = {
    "adds a constant or clips": by_probabilities(lambda p: p + 1e-9),
    "use log_softmax": by_probabilities(lambda p: jnp.clip(p, 1e-7, 1)),
    "Weigh each token's loss": lambda x, table, labels: optax.safe_softmax_cross_entropy(
        x @ table, jax.nn.one_hot(labels, 20) * x[..., :1]
    ),
    "Pass the labels in": lambda x, table, _: optax.safe_softmax_cross_entropy(x @ table, table[0]),
    "comes after": lambda x, *_: x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 0.1),
    "weights of their own": lambda x, table, labels: cross_entropy(x @ table, labels, table[0]),
    "vmap over models": lambda x, table, labels: cross_entropy(x @ jnp.stack([table, -table]), labels),
    "after the square root": lambda x, *_: (x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True) + 0.1),
    "the op adds it before": lambda x, *_: x / (jnp.sqrt((x * x).mean(-1, keepdims=True)) + 0.1),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_look_alike_says_why_it_is_left(reason):
    fused = shunter.fuse(NEAR_MISSES[reason])
    assert not counts(fused, *STATES_TABLE_LABELS)
    assert reason in reasons(fused, *STATES_TABLE_LABELS)


def test_dropout_as_equinox_writes_it_has_a_key_for_each_head_and_a_rate_behind_stop_gradient():
    def head(x, key):
        share = 1 - lax.stop_gradient(0.25)
        weights = jax.nn.softmax(x @ x.T)
        return jnp.where(jax.random.bernoulli(key, share, weights.shape), weights / share, 0) @ x

    # With equal values, a result is the share of its weights that were kept, over 0.75.
    args = jnp.ones((2, 64, 8)), jax.random.split(jax.random.key(0))
    fused = shunter.fuse(jax.vmap(head))
    assert counts(fused, *args) == {"attention": 1}
    found = fused(*args)
    assert abs(found.mean() - 1) < 0.03 and found.std() > 0.04 and (found[0] != found[1]).any()


def test_a_norm_reads_through_slices_that_were_set():
    rng = np.random.default_rng(0)

    def some_rows():
        start = rng.integers(6)
        return slice(start, rng.integers(start + 1, 13), rng.integers(1, 4))

    def fn(x, y):
        for axis, written, read in cases:
            changed = x.at[(slice(None),) * axis + (written,)].set(y[(slice(None),) * axis + (written,)])
            part = changed[(slice(None),) * axis + (read,)]
            yield part * lax.rsqrt((part * part).mean(-1, keepdims=True) + 1e-3)

    def every(x, y):
        return list(fn(x, y))

    cases = [(rng.integers(3), some_rows(), some_rows()) for _ in range(24)]
    cases += [(axis, rows, rows) for axis, rows, _ in cases[:8]]
    args = normal(0, (12, 12, 12)), normal(1, (12, 12, 12))
    assert counts(shunter.fuse(every), *args)["rms_norm"] > 24
    assert_equal(every, shunter.fuse(every), *args)
