"""Calls of attention that every backend is tested on, and what stock JAX gives for them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from shunter import ops
from tests.numerics import assert_as_accurate, assert_close, normal, relative_error, with_gradients


def stock(query, key, value, bias=None, *, mask=None, segment_ids=None, soft_cap=None, **options):
    if "dropout_rate" in options:  # No other library draws the same bits.
        given = {"mask": mask, "segment_ids": segment_ids, "soft_cap": soft_cap, **options}
        return ops.attention(query, key, value, bias, implementation="xla", **given)
    options.pop("deterministic_gradient", None)
    if segment_ids is not None:
        same = (segment_ids[:, :, None] == segment_ids[:, None, :])[:, None]
        mask = same if mask is None else mask & same
    if soft_cap is not None:  # jax.nn has no cap, so the capped scores reach it as a bias on zero scores.
        keys = jnp.repeat(key, query.shape[2] // key.shape[2], 2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, keys, preferred_element_type=jnp.float32)
        scores = scores * options.pop("scale", query.shape[-1] ** -0.5) + (0 if bias is None else bias)
        query, bias = jnp.zeros_like(query), soft_cap * jnp.tanh(scores / soft_cap)
    return jax.nn.dot_product_attention(query, key, value, bias, mask, implementation="xla", **options)


def documents(length, count, batch=1, seed=0):
    return np.sort(np.random.default_rng(seed).integers(0, count, (batch, length)), 1).astype(np.int32)


@dataclasses.dataclass(frozen=True)
class Case:
    queries: int
    size: int = 64
    options: dict = dataclasses.field(default_factory=dict)
    keys: int | None = None
    batch: int = 1
    heads: tuple[int, int] = (2, 1)
    dtype: type = jnp.bfloat16

    def arrays(self, dtype=None):
        keys = (self.batch, self.keys or self.queries, self.heads[1], self.size)
        shapes = (self.batch, self.queries, self.heads[0], self.size), keys, keys
        return [normal(i, shape, self.dtype).astype(dtype or self.dtype) for i, shape in enumerate(shapes)]

    def function(self, implementation):
        return functools.partial(ops.attention, implementation=implementation, **self.options)

    def assert_right(self, implementation, dtype=None):
        ours = with_gradients(self.function(implementation), *self.arrays(dtype))
        plain = functools.partial(stock, **self.options)
        with jax.default_matmul_precision("highest"):
            exact = with_gradients(plain, *self.arrays(jnp.float32))
        if dtype == jnp.float32:
            assert_close(ours, exact, 1e-5)
        else:
            if self.dtype == jnp.float16 and jax.default_backend() == "cpu":
                plain = self.function("xla")  # There jax.nn has no float16 gradient.
            assert_as_accurate(ours, with_gradients(plain, *self.arrays()), exact)


def _padding_mask(length):
    """Flax's mask for a padded batch: a padded query sees nothing."""
    real = np.arange(length) < np.array([[length], [length // 3]])
    return (real[:, :, None] & real[:, None, :])[:, None]


CAUSAL = {"is_causal": True}

CASES = {
    "causal": Case(192, options=CAUSAL),
    "causal, size 128": Case(129, 128, CAUSAL),
    "no mask, f16": Case(136, heads=(2, 2), dtype=jnp.float16),
    "one query": Case(1, keys=150),
    "fewer queries than keys": Case(70, options=CAUSAL, keys=200),
    "more queries than keys, window": Case(200, options={"local_window_size": (20, 3)}, keys=70),
    "window": Case(300, options={**CAUSAL, "local_window_size": (70, 0)}, heads=(1, 1)),
    "packed": Case(300, options={**CAUSAL, "segment_ids": documents(300, 4)}),
    "interleaved ids": Case(140, options={"segment_ids": (np.arange(140) % 3 * 7 - 5)[None]}),
    "padding mask": Case(150, 128, {"mask": _padding_mask(150)}, batch=2, heads=(1, 1)),
    "mask for each head": Case(
        140, options={"mask": np.random.default_rng(0).random((1, 2, 140, 140)) < 0.3}
    ),
    "lengths, size 80": Case(
        150,
        80,
        {"query_seq_lengths": np.int32([100, 150]), "key_value_seq_lengths": np.int32([131, 0])},
        batch=2,
        heads=(1, 1),
    ),
    "soft cap": Case(140, 128, {**CAUSAL, "soft_cap": 2.0}),
    "scores far above the cap": Case(140, options={"soft_cap": 30.0, "scale": 8.0}),
    "the highest cap with no maximum": Case(
        200, options={**CAUSAL, "soft_cap": 50.0, "segment_ids": documents(200, 9)}
    ),
    "dropout": Case(140, options={**CAUSAL, "dropout_rate": 0.2, "dropout_rng": np.uint32([0, 7])}),
    "deterministic": Case(200, options={**CAUSAL, "deterministic_gradient": True}),
    "size 256": Case(140, 256, CAUSAL, heads=(1, 1)),
    "size 256, soft cap": Case(140, 256, {**CAUSAL, "soft_cap": 5.0}, heads=(1, 1)),
}


def random_case(seed, longest):
    rng = np.random.default_rng(seed)
    length, batch, key_heads = int(rng.integers(2, longest)), int(rng.integers(1, 4)), int(rng.integers(1, 4))
    offered = {
        "is_causal": True,
        "segment_ids": documents(length, 5, batch, seed),
        "local_window_size": (int(rng.integers(1, length)), int(rng.integers(0, 40))),
        "soft_cap": 5.0,
        "key_value_seq_lengths": rng.integers(1, length + 1, batch).astype(np.int32),
        "mask": rng.random((batch, 1, length, length)) < 0.7,
    }
    return Case(
        length,
        int(rng.choice([24, 64, 72, 128, 160])),
        {name: value for name, value in offered.items() if rng.random() < 0.35},
        batch=batch,
        heads=(key_heads * int(rng.integers(1, 4)), key_heads),
        dtype=(jnp.bfloat16, jnp.float16)[seed % 3 == 2],
    )


def errors_with_one_large_weight(implementation, **options):
    """Of the output and each gradient, where the scores lie so far apart that a row is nearly one key's."""
    case = Case(256, options={**CAUSAL, "scale": 2.0, **options})
    with jax.default_matmul_precision("highest"):
        exact = with_gradients(functools.partial(stock, **case.options), *case.arrays(jnp.float32))
    found = with_gradients(case.function(implementation), *case.arrays())
    return np.array(jax.tree.leaves(jax.tree.map(relative_error, found, exact)))


def assert_documents_are_independent(implementation, length, dtype=jnp.bfloat16):
    """Changing the first of two documents moves neither the second's output nor its gradients."""
    cut = length // 3 + 1
    options = {**CAUSAL, "segment_ids": (np.arange(length) >= cut).astype(np.int32)[None]}
    case = Case(length, options=options, dtype=dtype)
    changed = [x.at[:, :cut].multiply(-3) for x in case.arrays()]
    (out, (dq, *rest)), (other, (other_dq, *other_rest)) = (
        with_gradients(case.function(implementation), *arrays) for arrays in (case.arrays(), changed)
    )
    assert not np.array_equal(out[:, :cut], other[:, :cut])
    for before, after in zip([out, *rest], [other, *other_rest], strict=True):
        np.testing.assert_array_equal(before[:, cut:], after[:, cut:])
    assert_close(other_dq[:, cut:], dq[:, cut:], 1e-3)  # A GPU adds up its parts in any order.
