"""Rows in which a bias is as low as a mask's constant on every key in sight, so that masked keys count."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from shunter.layers.fuse.matching import masks, softmax
from shunter.layers.fuse.matching.sites import multiplied

_LOWEST_LIMIT = -1e6  # Float32 still tells scores apart beside it, so the op's gradients stay finite.


class _Penalty(NamedTuple):
    band: tuple[int, int]
    constant: float
    factor: float
    dtype: Any
    is_added: bool
    after: int


@dataclasses.dataclass(frozen=True)
class PlainScores:
    """What the plain code does to `scale * (q @ k)`, in its order and its dtypes, which decide the ties.

    As `plain_rows.Rows`, its `others` are the biases and each mask's parts.
    """

    scale: float
    dtypes: tuple[Any, ...]  # Of the biases.
    penalties: tuple[_Penalty, ...]
    masked_again: bool
    limit: float  # A row is low if no key in sight has a bias above this.

    @classmethod
    def of(cls, scores: softmax.Scores, each: Sequence[masks.Mask], scale: float) -> "PlainScores":
        penalties = tuple(
            _Penalty((mask.left, mask.right), p.constant, p.factor, p.term.node.dtype, p.is_added, p.after)
            for p, mask in zip(scores.penalties, each, strict=True)
        )
        limit = max(_LOWEST_LIMIT, *(penalty.value / 2 for penalty in scores.penalties))
        return cls(
            scale, tuple(term.node.dtype for _, term in scores.biases), penalties, scores.masked_again, limit
        )

    def raised(self, bias: jax.Array) -> jax.Array:
        """The bias for the op. Other rows give these keys no weight, and low rows must not become NaN."""
        return _at_least(1.5 * self.limit, bias.astype(jnp.float32) if bias.dtype == jnp.float16 else bias)

    def _seen(self, parts: Sequence[masks.Parts], keys: int) -> list[jax.Array]:
        return [masks.seen(p.band, keys, own) for p, own in zip(self.penalties, parts, strict=True)]

    def which(self, others: Any, keys: int) -> jax.Array:
        biases, parts = others
        seen = functools.reduce(jnp.logical_and, self._seen(parts, keys))
        return seen.any(-1) & ~(seen & (sum(biases) > self.limit)).any(-1)

    def weights(self, products: jax.Array, others: Any) -> jax.Array:
        biases, parts = others
        scores, each, done = self.scale * products, self._seen(parts, products.shape[-1]), 0

        def with_biases(scores: jax.Array, which: slice) -> jax.Array:
            for bias, dtype in zip(biases[which], self.dtypes[which], strict=True):
                scores = scores.astype(dtype) + bias.astype(dtype)
            return scores

        for penalty, seen in zip(self.penalties, each, strict=True):
            scores, done = (
                with_biases(scores, slice(done, penalty.after)).astype(penalty.dtype),
                penalty.after,
            )
            value = multiplied([jnp.array(penalty.constant, penalty.dtype)], [1], penalty.factor)
            scores = jnp.where(
                seen, scores, value.astype(penalty.dtype) + (scores if penalty.is_added else 0)
            )
        weights = jax.nn.softmax(with_biases(scores, slice(done, None)).astype(products.dtype))
        return weights * functools.reduce(jnp.logical_and, each) if self.masked_again else weights


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _at_least(least: float, bias: jax.Array) -> jax.Array:
    return jnp.maximum(bias, least)


# What is raised has no gradient anyway. With nothing between them, XLA sums a bias's two gradients first, and
# all-reduces once.
_at_least.defjvp(lambda least, primals, tangents: (_at_least(least, *primals), tangents[0]))
