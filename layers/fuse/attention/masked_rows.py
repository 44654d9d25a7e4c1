"""What the plain code gives a fully masked row, where that is not what the op gives."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.fuse.attention import plain_rows
from shunter.layers.fuse.matching import softmax
from shunter.layers.fuse.matching.masks import Layout, Mask
from shunter.layers.fuse.matching.sites import Miss
from shunter.runtime.jaxpr import algebra
from shunter.runtime.kernel import kernel

_LARGEST_SCORE = 1e6


@dataclasses.dataclass(frozen=True)
class Addition:
    """A mask that is added: a hidden score is `factor * (scale * (q @ k) + constant)`, summed in `dtype`."""

    scale: float
    constant: float
    factor: float
    dtype: Any

    @property
    def _swamped(self) -> float:
        """A score below this in size is rounded away."""
        return -self.constant * float(jnp.finfo(self.dtype).eps) / 4

    @property
    def always_swamps(self) -> bool:
        return self._swamped >= _LARGEST_SCORE

    def swamps(self, q: jax.Array, k: jax.Array, hidden: jax.Array) -> jax.Array:
        """Whether the lengths of the queries and the keys show that it does, in every fully masked row."""
        of_query, of_key = (jnp.linalg.norm(x.astype(float), axis=-1, keepdims=True) for x in (q, k))
        longest = jnp.repeat(of_key.max(1, keepdims=True), q.shape[2] // k.shape[2], 2)
        return (~hidden | (abs(self.scale) * of_query * longest < self._swamped)).all()

    def weights(self, products: jax.Array, _: Any = None) -> jax.Array:
        """Those of a fully masked row, rounded as the plain code rounds them."""
        masked = (self.scale * products).astype(self.dtype) + self.constant
        return jax.nn.softmax(self.factor * masked.astype(float))


@dataclasses.dataclass(frozen=True)
class FullyMasked:
    """As `plain_rows.Rows`, whose `others` says which they are."""

    addition: Addition | None

    def which(self, hidden: jax.Array, keys: int) -> jax.Array:
        return hidden[..., 0]

    def weights(self, products: jax.Array, _: Any) -> jax.Array:
        return (
            self.addition.weights(products)
            if self.addition
            else jnp.full_like(products, 1 / products.shape[-1])
        )


def _mend(*arrays: jax.Array, addition: Addition, scale: float) -> jax.Array:
    out, q, k, v, hidden = (x.reshape(-1, *x.shape[-3:]) for x in arrays)
    # The branch that is not taken must save nothing for the gradient.
    branches = (
        jax.checkpoint(functools.partial(with_leak, scale)),
        jax.checkpoint(functools.partial(plain_rows.recomputed, addition.weights)),
    )
    return jax.lax.cond(addition.swamps(q, k, hidden), *branches, out, q, k, v, hidden).reshape(
        arrays[0].shape
    )


# As an op it runs on each shard, so that devices need no collective to agree on the branch.
_mend_op = kernel(
    _mend,
    rule="... queries heads out, ... queries heads size, ... keys heads? size, ... keys heads? out, "
    "... queries heads _ -> ... queries heads out",
    split="queries heads",
    name="fully_masked_rows",
)
_mend_op.register("xla", _mend)


def mended(
    addition: Addition,
    scale: float,
    out: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    hidden: jax.Array,
) -> jax.Array:
    """The op's `out`, with the fully masked rows and their gradients as the plain code has them."""
    if addition.always_swamps:
        return with_leak(scale, out, q, k, v, hidden)
    hidden = jnp.broadcast_to(hidden, (*q.shape[:3], 1))
    return _mend_op(out, q, k, v, hidden, addition=addition, scale=scale)


def mask_and_biases(
    scores: softmax.Scores, layout: Layout, scale: float
) -> tuple[Mask, algebra.Summands, Addition | None]:
    """A fully masked row shows how the mask was applied. The last is set if that row needs mending."""
    penalties = scores.penalties
    mask = Mask(layout, (condition for penalty in penalties for condition in penalty.conditions))
    if not mask.may_hide_rows or all(penalty.value == -math.inf for penalty in penalties):
        return mask, scores.biases, None
    added = [(penalty.factor, penalty.term) for penalty in penalties if penalty.is_added]
    chosen = [penalty for penalty in penalties if not penalty.is_added]
    if not added and len({penalty.value for penalty in chosen}) == 1 and not scores.bias_follows_mask:
        return mask, scores.biases, None
    if len(penalties) == len(added) == 1 and not scores.biases and not scores.cap:
        factor, term = abs(added[0][0]), added[0][1]
        return mask, [], Addition(scale / factor, penalties[0].value / factor, factor, term.node.dtype)
    mask = Mask(layout, (condition for penalty in chosen for condition in penalty.conditions))
    if not chosen and not scores.cap:
        return mask, [*scores.biases, *added], None
    raise Miss(
        "what a fully masked row gives depends on the order and the constants of its masks. "
        "Join them with `&`, and apply them last, in one `where`"
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_leak(
    scale: float, out: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, hidden: jax.Array
) -> jax.Array:
    """A mask that is added swamps the scores of a fully masked row, which then has the mean of the values.

    So has the op's. But unlike a `where`, an addition lets a gradient through to those scores.
    """
    return out


@with_leak.defjvp
def _leak(scale: float, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (out, q, k, v, hidden), (d_out, d_q, d_k, *_) = primals, tangents
    spread = ((v - v.mean(1, jnp.float32, keepdims=True)) * (scale / v.shape[1])).astype(out.dtype)

    def through(queries: jax.Array, keys: jax.Array) -> jax.Array:
        covariance = jnp.einsum("bshd,bshe->bhde", keys.astype(out.dtype), spread)
        grouped = queries.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3]).astype(out.dtype)
        return jnp.einsum("bthgd,bhde->bthge", grouped, covariance).reshape(out.shape)

    return out, d_out + jnp.where(hidden, through(d_q, k) + through(q, d_k), 0)
