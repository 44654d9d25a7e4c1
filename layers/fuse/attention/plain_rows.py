"""Computes rows again in plain JAX, where the op does not give what the plain code does."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from shunter.layers.ops.attention.masking import dropout_keeps
from shunter.runtime.kernel import Kernel, kernel

_QUERIES_AT_ONCE = 128


class Rows(Protocol):
    """A kind of row. `others` is a tree of arrays that broadcast to `[batch, heads, queries, _]`."""

    def which(self, others: Any, keys: int, /) -> jax.Array:
        """Whether each row is of this kind. It broadcasts to `[batch, heads, queries]`."""

    def weights(self, products: jax.Array, others: Any, /) -> jax.Array:
        """From one query's products with the keys, `[batch, heads, 1, keys]`, and its part of `others`."""


def recomputed(
    weights_of: Callable[[jax.Array, Any], jax.Array],
    out: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    rows: jax.Array,
    others: Any = None,
) -> jax.Array:
    """`out`, with the `rows` computed a few queries at a time. `weights_of` is like `Rows.weights`."""
    (batch, queries, heads, size), (keys, key_heads) = q.shape, k.shape[1:3]

    @jax.checkpoint
    def row(query: jax.Array, number: jax.Array) -> jax.Array:
        grouped = query.reshape(batch, key_heads, -1, size)
        products = jnp.einsum("bhgd,bshd->bhgs", grouped, k, preferred_element_type=float)
        own = jax.tree.map(lambda x: x if x.shape[2] == 1 else x[:, :, number, None], others)
        weights = weights_of(products.reshape(batch, heads, 1, keys), own).reshape(products.shape)
        return jnp.einsum("bhgs,bshe->bhge", weights.astype(v.dtype), v).reshape(batch, heads, -1)

    # The other rows could overflow, and their NaNs would reach the gradient.
    each = jnp.where(rows, q, 0).swapaxes(0, 1), jnp.arange(queries)
    made = jax.lax.map(lambda pair: row(*pair), each, batch_size=_QUERIES_AT_ONCE)
    return jnp.where(rows, made.swapaxes(0, 1).astype(out.dtype), out)


def _mend(
    out: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *leaves: jax.Array,
    rows: Rows,
    rate: float,
    tree: Any,
) -> jax.Array:
    others, noise = tree.unflatten(leaves)
    chosen = rows.which(others, k.shape[1]).mT[..., None]

    def weights(products: jax.Array, own: tuple[Any, tuple[jax.Array, jax.Array]]) -> jax.Array:
        plain = rows.weights(products, own[0])
        return jnp.where(dropout_keeps(*own[1], rate=rate), plain / (1 - rate), 0) if noise else plain

    # The branch that is not taken must save nothing for the gradient.
    again = jax.checkpoint(functools.partial(recomputed, weights))
    return jax.lax.cond(chosen.any(), again, lambda out, *_: out, out, q, k, v, chosen, (others, noise))


@functools.cache
def _mend_op(count: int) -> Kernel:
    """As an op it runs on each shard, so that devices need no collective to agree on the branch."""
    arrays = (
        "batch queries heads out, batch queries heads size, batch keys heads? size, batch keys heads? out"
    )
    rule = f"{arrays}{', batch? heads? queries? _' * count} -> batch queries heads out"
    op = kernel(_mend, rule, split="batch queries heads", name="plain_rows")
    op.register("xla", _mend)
    return op


def mended(
    rows: Rows, arrays: Sequence[jax.Array], others: Any, noise: Sequence[jax.Array], rate: float
) -> jax.Array:
    """`arrays` are the op's result, and the queries, keys and values. `noise` is its dropout's, if any."""
    leaves, tree = jax.tree.flatten((others, noise))
    return _mend_op(len(leaves))(*arrays, *leaves, rows=rows, rate=rate, tree=tree)
