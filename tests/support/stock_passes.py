"""The norms, RoPE and loss as a user would write them, with Flax, Optax and complex numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen

from tests.support.numerics import normal


def rms_norm(x, scale=None, residual=None, epsilon=1e-6):
    # A model stores its stream. Without the barrier, XLA may skip that rounding in a program this small.
    summed = x if residual is None else jax.lax.optimization_barrier(x + residual)
    module = linen.RMSNorm(epsilon, dtype=summed.dtype, use_scale=scale is not None)
    out = module.apply({"params": {"scale": scale}}, summed)
    return out if residual is None else (out, summed)


def layer_norm(x, scale=None, bias=None, residual=None, epsilon=1e-6):
    if residual is not None:
        summed = jax.lax.optimization_barrier(x + residual)
        return layer_norm(summed, scale, bias, epsilon=epsilon), summed
    module = linen.LayerNorm(
        epsilon,
        dtype=x.dtype,
        use_scale=scale is not None,
        use_bias=bias is not None,
        use_fast_variance=False,
    )
    return module.apply({"params": {"scale": scale, "bias": bias}}, x)


def rotary(x, cos, sin, interleaved=False, key_heads=None):
    if key_heads:
        turned = rotary(x, cos, sin, interleaved)
        return (
            turned[..., : -2 * key_heads, :],
            turned[..., -2 * key_heads : -key_heads, :],
            x[..., -key_heads:, :],
        )
    pairs = x.astype(jnp.float32).reshape(*x.shape[:-1], *((-1, 2) if interleaved else (2, -1)))
    axis = -1 if interleaved else -2
    turned = jax.lax.complex(*jnp.unstack(pairs, axis=axis)) * jax.lax.complex(cos, sin)[..., None, :]
    return jnp.stack([turned.real, turned.imag], axis).reshape(x.shape).astype(x.dtype)


def cross_entropy(
    hidden,
    table,
    labels,
    *,
    bias=None,
    weights=1.0,
    reduction="mean",
    soft_cap=None,
    z_loss=0.0,
    label_smoothing=0.0,
):
    logits = hidden @ table.astype(hidden.dtype).T
    if bias is not None:
        logits += bias.astype(logits.dtype)
    logits = logits.astype(jnp.promote_types(hidden.dtype, jnp.float32))
    if soft_cap:
        logits = soft_cap * jnp.tanh(logits / soft_cap)
    targets = optax.smooth_labels(jax.nn.one_hot(labels, len(table), dtype=logits.dtype), label_smoothing)
    losses = optax.softmax_cross_entropy(logits, targets) + z_loss * jax.nn.logsumexp(logits, -1) ** 2
    weights = weights * (labels != -100)
    losses *= weights
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}[reduction]


def loss_inputs(tokens, features, vocabulary, dtype=jnp.float32):
    """Labels include the first and the last word, and every fifth is ignored."""
    labels = np.random.default_rng(2).integers(vocabulary, size=tokens, dtype=np.int32)
    labels.flat[2::5], labels.flat[:2] = -100, (0, vocabulary - 1)
    table = normal(1, (vocabulary, features), scale=2 / features**0.5)
    return normal(0, (*tokens, features), dtype), table, labels


def with_garbage(hidden, labels):
    """Weights with zeros, and `hidden` with NaN, infinities and huge rows wherever a token does not count."""
    weights = np.abs(normal(3, labels.shape))
    weights.flat[3::5] = 0
    dirty = np.array(hidden).reshape(labels.size, -1)
    huge = float(jnp.finfo(hidden.dtype).max)
    for turn, row in enumerate(np.flatnonzero((labels == -100) | (weights == 0))):
        dirty[row, row % 4 :: 3] = (np.nan, np.inf, -np.inf, huge, -huge)[turn % 5]
    return dirty.reshape(hidden.shape), weights


def widened(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), tree)
