"""The router of a mixture of experts, and its losses, in plain JAX."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class RouterLosses(NamedTuple):
    """Each is taken over one row's tokens, so no split of a batch changes it. A row of padding gives 0."""

    balance: jax.Array  # 1 if the experts are used evenly, and more if not.
    z: jax.Array  # The mean square of the logits' logsumexp.
    busiest: jax.Array  # The largest share of a row's choices that one expert has. It has no gradient.


def route(
    x: jax.Array,
    kernel: jax.Array,
    mask: jax.Array | None,
    *,
    top: int,
    renormalize: bool,
    scoring: str = "softmax",
    bias: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array, RouterLosses]:
    """Returns the indices and weights, `[..., length, top]`, and the losses of each row.

    A token where `mask` is false has no expert.
    """
    real = jnp.ones(x.shape[:-1], bool) if mask is None else jnp.asarray(mask, bool)
    # Rounding decides which of two close experts wins, so the logits get all of float32's precision.
    wide = jnp.promote_types(x.dtype, jnp.float32)
    logits = jnp.dot(jnp.where(real[..., None], x, 0).astype(wide), kernel.astype(wide), precision="highest")
    logits = logits if bias is None else logits + bias
    # As logarithms, since sigmoids can all be too small to divide by.
    log_scores = jax.nn.log_softmax(logits) if scoring == "softmax" else jax.nn.log_sigmoid(logits)
    # On a CPU mesh, XLA would all-gather the logits for `top_k`. A GPU sorts for that too.
    indices = jnp.argsort(-jax.lax.stop_gradient(logits), stable=True)[..., :top]
    chosen = jax.nn.one_hot(indices, logits.shape[-1], dtype=wide)
    # Unlike a gather's, its gradient needs no atomics.
    picked = jnp.where(chosen > 0, log_scores[..., None, :], 0).sum(-1)

    def row_mean(values: jax.Array) -> jax.Array:
        return jnp.where(real[..., None], values, 0).sum(-2) / jnp.maximum(real.sum(-1, keepdims=True), 1)

    load, importance = row_mean(chosen.mean(-2)), row_mean(jax.nn.softmax(log_scores))
    losses = RouterLosses(
        balance=logits.shape[-1] * (load * importance).sum(-1),
        z=row_mean(jax.nn.logsumexp(logits, -1, keepdims=True) ** 2)[..., 0],
        busiest=load.max(-1),
    )
    weights = jax.nn.softmax(picked) if renormalize else jnp.exp(picked)
    return jnp.where(real[..., None], indices, -1), weights, losses
