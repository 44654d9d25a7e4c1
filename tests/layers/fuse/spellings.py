"""Writes each computation in plain JAX, in a way that a seed chooses.

A `flaw` turns it into a look-alike that means something else. Every choice is drawn once, so the function
is the same each time that it is traced.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from tests.support.numerics import normal

f32 = jnp.float32


class Choices:
    def __init__(self, seed, flaw=None):
        self.seed, self.flaw, self.made = seed, flaw, {}
        self.dtype = self("dtype", f32, f32, jnp.bfloat16) if flaw is None else f32

    def __call__(self, name, *options):
        self.made[name] = random.Random(f"{self.seed} {name}").randrange(len(options))
        return options[self.made[name]]

    def run(self, name, *functions):
        return self(name, *functions)()

    def array(self, number, *shape, scale=1.0):
        return normal(self.seed + number, shape, self.dtype, scale)

    def wrapped(self, fn):
        """`fn` inside a transformation that leaves its result as it is."""

        def scanned(*args):
            return jax.tree.map(lambda x: x[1], lax.scan(lambda *_: (None, fn(*args)), None, length=2)[1])

        def branched(*args):
            return lax.cond(
                args[0].sum() < 1e9,
                fn,
                lambda *args: jax.tree.map(jnp.zeros_like, jax.eval_shape(fn, *args)),
                *args,
            )

        def mapped(first, *rest):
            return jax.tree.map(lambda x: x[0], jax.vmap(lambda x: fn(x, *rest))(first[None]))

        return self("wrapper", fn, fn, fn, jax.jit(fn), jax.checkpoint(fn), scanned, branched, mapped)


def _softmax(pick, s, axis):
    if pick.flaw == "softmax over the queries":
        axis = axis - 1 if axis == s.ndim - 1 else s.ndim - 1
    if pick.flaw == "one more in the sum":
        e = jnp.exp(s - lax.stop_gradient(jnp.maximum(s.max(axis, keepdims=True), 0)))
        return e / (e.sum(axis, keepdims=True) + 1)
    if pick.flaw == "no gradient through the sum":
        e = jnp.exp(s - s.max(axis, keepdims=True))
        return e / lax.stop_gradient(e.sum(axis, keepdims=True))
    if pick.flaw == "other scores in the sum":
        return jnp.exp(s - s.max(axis, keepdims=True)) / jnp.exp((s - s.max(axis, keepdims=True)) / 2).sum(
            axis, keepdims=True
        )

    def by_hand():
        e = jnp.exp(s - s.max(axis, keepdims=True))
        return e * (1 / e.sum(axis, keepdims=True))

    return pick.run(
        "softmax",
        lambda: jax.nn.softmax(s, axis),
        lambda: jax.nn.softmax(s, axis),
        by_hand,
        lambda: jnp.exp(jax.nn.log_softmax(s, axis)),
    )


def _visible(pick, t, s, ids, lengths):
    """`[batch or 1, queries, keys]`, or None."""
    i, j = jnp.arange(t)[:, None], jnp.arange(s)
    causal = pick.run(
        "causal",
        lambda: jnp.tril(jnp.ones((t, s), bool)),
        lambda: j <= i,
        lambda: ~(i < j),
        lambda: jnp.asarray(np.tri(t, s) > 0),
        lambda: jnp.tril(jnp.ones((32, 32)))[:t, :s] != 0,
        lambda: i - j >= 0,
    )
    causal = {
        "strictly causal": j < i,
        "anti-causal": j >= i,
        "every other key": (j <= i) & ((i - j) % 2 == 0),
    }.get(pick.flaw, causal)
    real = j < lengths[:, None]
    parts = {
        "causal": causal[None],
        "window": pick("window", i - j < 4, j > i - 3, jnp.abs(i - j) <= 2)[None],
        "padding": pick(
            "padding", real[:, None], (ids[:, :s] != 1)[:, None], real[:, None] & (i < lengths[:, None, None])
        ),
        "segments": ids[:, :t, None] == (ids[:, None, :s] + (pick.flaw == "shifted segments")),
    }
    names = pick(
        "masks",
        (),
        ("causal",),
        ("causal",),
        ("causal", "window"),
        ("padding",),
        ("causal", "padding"),
        ("causal", "segments"),
        ("segments",),
    )
    names = ("causal", "segments", "padding") if pick.flaw in ATTENTION_MASK_FLAWS else names
    if not names:
        return None
    if pick.flaw == "either mask":
        return parts["causal"] | parts["segments"]
    seen = parts[names[0]]
    for name in names[1:]:
        seen = pick(
            "join",
            jnp.logical_and,
            lambda a, b: a.astype(f32) * b.astype(f32) > 0,
            lambda a, b: jnp.where(a, b, False),
        )(seen, parts[name])
    return seen


ATTENTION_MASK_FLAWS = (
    "strictly causal", "anti-causal", "every other key", "shifted segments", "either mask", "mild constant",
    "mild addition", "cap after mask", "mask after softmax", "two additions", "masked to zero",
)  # fmt: skip
ATTENTION_FLAWS = (
    *ATTENTION_MASK_FLAWS, "softmax over the queries", "one more in the sum", "no gradient through the sum",
    "other scores in the sum", "tiled keys", "squared weights", "scale for each score", "no gradient to keys",
    "negative scale", "bias after cap",
)  # fmt: skip


def attention(pick):
    b, (n, kv), t, d = pick("batch", 1, 3), pick("heads", (4, 2), (2, 2), (3, 1), (1, 1)), 6, 8
    s = t if pick.flaw else pick("keys", t, t, 9)
    value_size = pick("value size", d, d, 4)
    ids, lengths = (
        np.int32([[0, 0, 0, 1, 1, 2, 2, 2, 2], [5, 5, 1, 1, 1, 1, 1, 5, 5], [1] * 9])[:b],
        np.int32([4, 0, 9])[:b],
    )

    def fn(q, k, v, bias, ids, lengths):
        scale, scale_at = (
            -0.4 if pick.flaw == "negative scale" else pick("scale", d**-0.5, 0.7),
            pick("scale at", "q", "k", "scores", "root"),
        )
        q, k = q * scale if scale_at == "q" else q, k * scale if scale_at == "k" else k
        k = lax.stop_gradient(k) if pick.flaw == "no gradient to keys" else k
        layout = pick("layout", "bnts", "btns", "grouped", "matmul", "folded")
        if layout != "grouped":
            repeat = (
                (lambda x: jnp.tile(x, (1, 1, n // kv, 1)))
                if pick.flaw == "tiled keys"
                else lambda x: jnp.repeat(x, n // kv, 2)
            )
            k, v = repeat(k), repeat(v)

        def fold(x):
            return x.transpose(0, 2, 1, 3).reshape(b * n, x.shape[1], -1)

        scores, lay, axis = {
            "bnts": lambda: (jnp.einsum("btnd,bsnd->bnts", q, k), lambda x: x, 3),
            "btns": lambda: (jnp.einsum("bsnd,btnd->btns", k, q), lambda x: x.swapaxes(1, 2), 3),
            "grouped": lambda: (
                jnp.einsum("btkgd,bskd->btskg", q.reshape(b, t, kv, -1, d), k),
                lambda x: x.transpose(0, 2, 3, 1).reshape(
                    len(x), t, s, *((kv, -1) if x.shape[1] == n else (1, 1))
                ),
                2,
            ),
            "matmul": lambda: (q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1), lambda x: x, 3),
            "folded": lambda: (
                fold(q) @ fold(k).mT,
                lambda x: jnp.broadcast_to(x, (b, n, t, s)).reshape(b * n, t, s),
                2,
            ),
        }[layout]()
        scores = scores.astype(pick("wide", f32, scores.dtype))
        scores = (
            scores * scale
            if scale_at == "scores"
            else scores / jnp.sqrt(d).astype(scores.dtype)
            if scale_at == "root"
            else scores
        )
        if pick.flaw == "scale for each score":
            scores *= lay(bias)
        biased, capped = pick("bias", False, False, True), pick("cap", False, False, True)
        scores += lay(bias) * 2 if biased else 0
        if capped or pick.flaw == "bias after cap":
            scores = 3 * jnp.tanh(scores / 3) + (lay(bias) if pick.flaw == "bias after cap" else 0)
        if (seen := _visible(pick, t, s, ids, lengths)) is not None:
            seen = lay(jnp.broadcast_to(seen, (len(seen), t, s))[:, None])
            low = pick("constant", jnp.finfo(scores.dtype).min, -1e9, -2.3819763e38)
            low = jnp.asarray(
                {"mild constant": -3.0, "mild addition": -3.0, "masked to zero": 0.0}.get(pick.flaw, low),
                scores.dtype,
            )
            how = (
                "add"
                if pick.flaw in ("mild addition", "two additions")
                else pick("apply", "where", "where", "where not", *["add"] * (not capped))
            )
            if how == "add":
                scores += pick("penalty", jnp.where(seen, 0, low), (1 - seen.astype(scores.dtype)) * low)
            else:
                scores = jnp.where(seen, scores, low) if how == "where" else jnp.where(~seen, low, scores)
            if pick.flaw == "two additions":
                scores = jnp.maximum(scores, -1e9) + lay(
                    jnp.where(ids[:, None, None, :s] > 0, 0, -1e9) * jnp.ones((t, 1))
                )
        scores = jnp.tanh(scores) if pick.flaw == "cap after mask" else scores
        weights = _softmax(pick, scores, axis).astype(v.dtype)
        weights = {"mask after softmax": lambda: weights * seen, "squared weights": lambda: weights**2}.get(
            pick.flaw, lambda: weights
        )()
        return {
            "bnts": lambda: jnp.einsum("bnts,bsnd->btnd", weights, v),
            "btns": lambda: jnp.einsum("btns,bsnd->btnd", weights, v).reshape(b, t, -1),
            "grouped": lambda: jnp.einsum("btskg,bskd->btkgd", weights, v),
            "matmul": lambda: (weights @ v.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3),
            "folded": lambda: weights @ fold(v),
        }[layout]()

    arrays = [
        pick.array(i, b, *shape) for i, shape in enumerate([(t, n, d), (s, kv, d), (s, kv, value_size)])
    ]
    return fn, (*arrays, pick.array(3, 1, n, t, s), ids, lengths)


NORM_FLAWS = (
    "sum", "unbiased", "epsilon outside", "another axis", "groups", "another numerator", "not centred above",
    "no gradient through the root", "cube", "gain for each row", "mean of another", "bias for each row",
)  # fmt: skip


def _norm(pick, centred):
    shape = pick("shape", (3, 5, 8), (8, 8), (2, 3, 4, 8)) if pick.flaw != "groups" else (2, 3, 4, 8)
    axis = {"another axis": 0, "groups": (1, 3)}.get(pick.flaw, -1)

    def mean(x):
        count = np.prod([x.shape[a] for a in np.atleast_1d(axis)]).item()
        if pick.flaw in ("sum", "unbiased"):
            return x.sum(axis, keepdims=True) / (1 if pick.flaw == "sum" else count - 1)
        return pick.run(
            "mean",
            lambda: x.mean(axis, keepdims=True),
            lambda: jnp.expand_dims(x.sum(axis), axis) / count,
            lambda: x.sum(axis, keepdims=True) * (1 / count),
        )

    def fn(x, other, gain, bias):
        stream = x + other if pick("residual", False, True) else x
        x = stream.astype(f32)
        square = pick("square", jnp.square, lambda y: y * y, lambda y: y**2, lambda y: y**2.0)
        square = (lambda y: jnp.abs(y) ** 3) if pick.flaw == "cube" else square
        above = x - mean(other if pick.flaw == "mean of another" else x) if centred else x
        variance = mean(square(above))
        if centred and pick.flaw is None:
            variance = pick(
                "variance",
                variance,
                x.var(axis, keepdims=True),
                jnp.maximum(0, mean(square(x)) - square(mean(x))),
            )
        above = {"another numerator": other, "not centred above": x if centred else x - mean(x)}.get(
            pick.flaw, above
        )
        variance = lax.stop_gradient(variance) if pick.flaw == "no gradient through the root" else variance
        epsilon = pick("epsilon", 1e-6, 0.3)
        gain = other if pick.flaw == "gain for each row" else pick("gain", gain, 1 + gain, 1.0, 2 * gain)
        if pick.flaw == "epsilon outside":
            out = above / (jnp.sqrt(variance) + 0.3) * gain
        else:
            radicand = variance + epsilon
            out = pick.run(
                "root",
                lambda: above * lax.rsqrt(radicand) * gain,
                lambda: gain * (above / jnp.sqrt(radicand)).astype(stream.dtype),
                lambda: above * (radicand**-0.5 * gain),
                lambda: (above * gain) * (1 / jnp.sqrt(radicand)),
            )
        out += other if pick.flaw == "bias for each row" else pick("bias", 0, bias)
        return out.astype(stream.dtype), 2 * stream

    return fn, (pick.array(0, *shape) + 0.5, pick.array(1, *shape), pick.array(2, 8), pick.array(3, 8))


def rms_norm(pick):
    return _norm(pick, centred=False)


def layer_norm(pick):
    return _norm(pick, centred=True)


ROTARY_FLAWS = ("no minus", "tiled tables", "two angles", "backwards", "swapped halves", "another partner")


def rotary(pick):
    head_major, turned = pick("head major", False, True), pick("turned", 8, 8, 4)

    def fn(x, positions):
        angles = pick("positions", jnp.arange(5)[None], positions)[..., None] * 0.7 ** jnp.arange(turned // 2)
        angles = angles[:, None] if head_major else angles[:, :, None]
        cos, sin = (f(angles).astype(pick("tables", f32, x.dtype)) for f in (jnp.cos, jnp.sin))
        sin = -sin if pick.flaw == "backwards" else sin
        other_cos, minus = (
            jnp.cos(2 * angles) if pick.flaw == "two angles" else cos,
            1 if pick.flaw == "no minus" else -1,
        )
        x, rest = x[..., :turned], x[..., turned:]
        first, second = pick("halves", jnp.split(x, 2, -1), (x[..., : turned // 2], x[..., turned // 2 :]))
        even, odd = x[..., ::2], x[..., 1::2]
        if pick.flaw == "another partner":
            second, odd = second[..., ::-1], odd[..., ::-1]

        def pairs(a, b):
            turned = [a * cos + minus * b * sin if pick.flaw else a * cos - b * sin, sin * a + other_cos * b]
            return turned[::-1] if pick.flaw == "swapped halves" else turned

        def twice(table, other):
            tiled = jnp.concatenate([table, other], -1)
            return (
                tiled if pick.flaw == "tiled tables" else jnp.stack([table, other], -1).reshape(tiled.shape)
            )

        def by_roll():
            partner = jnp.where(jnp.arange(turned) % 2 == 0, jnp.roll(x, -1, -1), jnp.roll(x, 1, -1))
            return x * jnp.repeat(cos, 2, -1) + partner * twice(sin, sin) * jnp.tile(
                jnp.array([minus, 1], x.dtype), turned // 2
            )

        out = pick.run(
            "spelling",
            lambda: jnp.concatenate(pairs(first, second), -1),
            lambda: (
                x * jnp.concatenate([cos, other_cos], -1)
                + jnp.concatenate([minus * second, first], -1) * jnp.tile(sin, 2)
            ),
            lambda: jnp.stack(pairs(even, odd), -1).reshape(x.shape),
            lambda: (
                x * twice(cos, other_cos)
                + jnp.stack([minus * odd, even], -1).reshape(x.shape) * twice(sin, sin)
            ),
            by_roll,
        )
        return jnp.concatenate([out.astype(x.dtype), rest], -1)

    return fn, (
        pick.array(0, *((2, 3, 5, 8) if head_major else (2, 5, 3, 8))),
        np.int32([[0, 1, 2, 0, 1], [7, 8, 9, 10, 11]]),
    )


MLP_FLAWS = (
    "clamped",
    "quick gelu",
    "two inputs",
    "sum",
    "adapter",
    "both activated",
    "maximum",
    "one more",
    "sigmoid",
    "masked",
)


def gated_mlp(pick):
    def fn(x, weights, down, biases, other):
        x = x.astype(down.dtype)
        gated, raised = pick.run(
            "weights",
            lambda: (x @ weights[0], (other if pick.flaw == "two inputs" else x) @ weights[1]),
            lambda: jnp.unstack(jnp.einsum("...d,ndf->n...f", x, weights)),
            lambda: jnp.split(x @ jnp.concatenate([weights[1], weights[0]], 1), 2, -1)[::-1],
            lambda: (lambda both: (both[..., 0, :], both[..., 1, :]))(
                jnp.einsum("...d,nfd->...nf", x, weights.mT)
            ),
        )
        if pick("biases", False, True):
            gated, raised = gated + biases[0], biases[1] + raised
        gated += x @ weights[1, :, :2] @ weights[0, :2] if pick.flaw == "adapter" else 0
        activation = {
            "clamped": lambda g: jax.nn.silu(jnp.minimum(g, 1.0)),
            "quick gelu": lambda g: g * jax.nn.sigmoid(1.702 * g),
            "maximum": lambda g: jnp.maximum(g, 0),
            "sigmoid": jax.nn.sigmoid,
        }.get(pick.flaw) or pick(
            "activation", jax.nn.silu, jax.nn.gelu, lambda g: jax.nn.gelu(g, approximate=False), jax.nn.relu,
            lambda g: g / (1 + jnp.exp(-g)), lambda g: 2 * jax.nn.silu(g.astype(f32)).astype(g.dtype),
        )  # fmt: skip
        raised = {"both activated": activation(raised), "one more": raised + 1}.get(pick.flaw, raised)
        hidden = (
            activation(gated) + raised
            if pick.flaw == "sum"
            else pick("order", activation(gated) * raised, raised * activation(gated))
        )
        hidden = jnp.where(np.arange(12) % 3 > 0, hidden, 0) if pick.flaw == "masked" else hidden
        return pick("down", hidden @ down, jnp.einsum("of,...f->...o", down.T, hidden) + 1)

    shape = pick("shape", (2, 5, 8), (7, 8))
    x = pick.array(0, *shape).at[0].set(0)
    return fn, (
        x,
        pick.array(1, 2, 8, 12, scale=0.4),
        pick.array(2, 12, 6),
        pick.array(3, 2, 12),
        pick.array(4, *shape),
    )


LOSS_FLAWS = (
    "over the tokens", "focal", "class weights", "soft targets", "half the logsumexp", "other logits picked",
    "entropy", "fill value", "bias for each token", "shifted one-hot",
)  # fmt: skip


def linear_cross_entropy(pick):
    vocabulary, picking = 11, pick("picking", "optax", "gather", "index", "one-hot", "one-hot", "logsumexp")
    masking = pick("masking", "none", "multiply", "where")
    labels = np.random.default_rng(pick.seed).integers(0, vocabulary, (3, 6)).astype(np.int32)
    counted = np.random.default_rng(pick.seed + 1).random((3, 6)) < 0.7
    labels[0, 1:3] = -1, -4
    if picking not in ("optax", "gather") or masking == "where":  # Else the plain loss is NaN.
        labels[1, 1:3], counted[1, 1:3] = (-100, 40), picking not in ("optax", "gather")

    def fn(hidden, table, bias, labels, counted):
        logits = pick.run(
            "head",
            lambda: hidden @ table.T,
            lambda: jnp.einsum("vd,btd->btv", table, hidden),
            lambda: (hidden.reshape(18, 8) @ table.T).reshape(3, 6, -1),
        )
        logits = (logits + pick("bias", 0, bias)).astype(f32) * pick("scale", 1, 0.5)
        logits += hidden[..., :1] * bias if pick.flaw == "bias for each token" else 0
        logits = pick("cap", logits, logits, 4 * jnp.tanh(logits / 4))
        if pick("shift", False, True):
            logits, labels, counted = logits[:, :-1], labels[:, 1:], counted[:, 1:]
        if pick("flatten", False, True):
            logits, labels, counted = logits.reshape(-1, vocabulary), labels.ravel(), counted.ravel()
        logs, smoothing = (
            jax.nn.log_softmax(logits, 0 if pick.flaw == "over the tokens" else -1),
            pick("smoothing", 0, 0, 0.2),
        )
        hot = (
            jax.nn.one_hot(labels, vocabulary)
            if pick.flaw != "shifted one-hot"
            else labels[..., None] == jnp.arange(1, vocabulary + 1)
        )
        targets = optax.smooth_labels(hot.astype(f32), smoothing) if smoothing else hot
        flat = logs.reshape(-1, vocabulary)
        losses = {
            "optax": lambda: optax.softmax_cross_entropy_with_integer_labels(logits, labels),
            "gather": lambda: (
                -(1 - smoothing) * jnp.take_along_axis(logs, labels[..., None], -1)[..., 0]
                - smoothing * logs.mean(-1)
            ),
            "index": lambda: -flat[jnp.arange(len(flat)), labels.ravel()].reshape(labels.shape),
            "one-hot": lambda: pick(
                "sum", -(targets * logs).sum(-1), -jnp.einsum("...v,...v->...", logs, targets.astype(f32))
            ),
            "logsumexp": lambda: jax.nn.logsumexp(logits, -1) - (logits * hot).sum(-1),
            "over the tokens": lambda: -(hot * logs).sum(-1),
            "shifted one-hot": lambda: -(hot * logs).sum(-1),
            "focal": lambda: -(hot * logs * (1 - jnp.exp(logs))).sum(-1),
            "class weights": lambda: -(hot * logs * jnp.arange(vocabulary)).sum(-1),
            "soft targets": lambda: -(jax.nn.softmax(bias) * logs).sum(-1),
            "half the logsumexp": lambda: jax.nn.logsumexp(logits, -1) / 2 - (logits * hot).sum(-1),
            "other logits picked": lambda: jax.nn.logsumexp(logits, -1) - (jnp.tanh(logits) * hot).sum(-1),
            "entropy": lambda: -((hot + 0.1 * jnp.exp(logs)) * logs).sum(-1),
            "fill value": lambda: (
                -jnp.take_along_axis(logs, labels[..., None] + 3, -1, mode="fill", fill_value=0)[..., 0]
            ),
        }[pick.flaw if pick.flaw not in (None, "bias for each token") else picking]()
        losses += pick("z", 0, 0, 0.1 * jax.nn.logsumexp(logits, -1) ** 2)
        losses = {"none": losses, "multiply": losses * counted, "where": jnp.where(counted, losses, 0)}[
            masking
        ]
        return pick(
            "reduction",
            losses.mean(),
            losses.sum() / counted.sum(),
            losses.sum(-1),
            losses,
            (losses.sum(), losses),
        )

    return fn, (
        pick.array(0, 3, 6, 8),
        pick.array(1, vocabulary, 8, scale=0.5),
        pick.array(2, vocabulary),
        labels,
        counted,
    )


WRITERS = {
    attention: ATTENTION_FLAWS,
    rms_norm: NORM_FLAWS,
    layer_norm: NORM_FLAWS,
    rotary: ROTARY_FLAWS,
    gated_mlp: MLP_FLAWS,
    linear_cross_entropy: LOSS_FLAWS,
}
