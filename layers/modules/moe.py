"""What the NNX and Linen mixtures of experts share: the parameters, the router and its losses."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.nnx.nn import dtypes

from shunter import ops

KERNELS = ("router", "gate", "up", "down")


class RouterLosses(NamedTuple):
    """Each is taken over a row's tokens, and averaged over the rows. So no split of a batch changes it."""

    balance: jax.Array  # 1 if the experts are used evenly, and more if not.
    z: jax.Array  # The mean square of the logits' logsumexp.
    busiest: jax.Array  # The largest share of a row's choices that one expert has. It has no gradient.


def check(experts: int, top: int, scoring: str) -> None:
    if not 1 <= top <= experts:
        raise ValueError(f"top is {top}. A token can choose from 1 to all {experts} of the experts.")
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"scoring is {scoring!r}. Pass 'softmax' or 'sigmoid'.")


def kernel_shapes(features: int, hidden: int, experts: int) -> dict[str, tuple[int, ...]]:
    wide = experts, features, hidden
    return dict(zip(KERNELS, ((features, experts), wide, wide, (experts, hidden, features)), strict=True))


def initial(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Each expert starts as a dense layer would."""
    return jax.nn.initializers.lecun_normal(batch_axis=tuple(range(len(shape) - 2)))(key, shape, dtype)


def mixture(
    layer: Any, x: jax.Array, mask: Any, kernels: list[jax.Array], shared: Any, return_losses: bool
) -> Any:
    x = jnp.asarray(x)
    indices, weights, losses = _route(x, kernels[0], mask, layer.top, layer.scoring, layer.renormalize)
    gate, up, down = kernels[1:]
    dtype = dtypes.canonicalize_dtype(x, gate, dtype=layer.dtype)
    out = ops.experts(x, gate, up, down, indices, weights, activation=layer.activation, dtype=dtype)
    out = out if shared is None else out + shared(x)
    return (out, losses) if return_losses else out


def _route(
    x: jax.Array, kernel: jax.Array, mask: jax.Array | None, top: int, scoring: str, renormalize: bool
) -> tuple[jax.Array, jax.Array, RouterLosses]:
    """Returns the indices and weights, `[..., length, top]`. A token where `mask` is false has no expert."""
    if x.ndim < 2 or (mask is not None and jnp.shape(mask) != x.shape[:-1]):
        raise ValueError(
            f"MoE takes x as [..., length, features] and mask as [..., length], not {x.shape} and "
            f"{mask if mask is None else jnp.shape(mask)}."
        )
    real = jnp.ones(x.shape[:-1], bool) if mask is None else jnp.asarray(mask, bool)
    # Rounding decides which of two close experts wins, so the logits get all of float32's precision.
    wide = jnp.promote_types(x.dtype, jnp.float32)
    logits = jnp.dot(jnp.where(real[..., None], x, 0).astype(wide), kernel.astype(wide), precision="highest")
    scores = jax.nn.softmax(logits) if scoring == "softmax" else jax.nn.sigmoid(logits)
    indices = jax.lax.top_k(jax.lax.stop_gradient(logits), top)[1]
    chosen = jax.nn.one_hot(indices, logits.shape[-1], dtype=wide)
    weights = (chosen * scores[..., None, :]).sum(-1)  # Unlike a gather's, its gradient needs no atomics.

    def row_mean(values: jax.Array) -> jax.Array:
        return jnp.where(real[..., None], values, 0).sum(-2) / jnp.maximum(real.sum(-1, keepdims=True), 1)

    load, importance = row_mean(chosen.mean(-2)), row_mean(_normalized(scores))
    losses = RouterLosses(
        balance=(logits.shape[-1] * (load * importance).sum(-1)).mean(),
        z=row_mean(jax.nn.logsumexp(logits, -1, keepdims=True) ** 2).mean(),
        busiest=load.max(-1).mean(),
    )
    return jnp.where(real[..., None], indices, -1), _normalized(weights) if renormalize else weights, losses


def _normalized(scores: jax.Array) -> jax.Array:
    return scores / (scores.sum(-1, keepdims=True) + 1e-12)  # Sigmoids can all be 0.
