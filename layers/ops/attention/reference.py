"""Attention in plain JAX, with the whole score matrix: the definition that every backend must meet."""

import jax
import jax.numpy as jnp

from shunter.layers.ops.attention.masking import HIDDEN, Masks, Settings, dropout_keeps, visible
from shunter.layers.ops.matmul.matrices import wide_einsum


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None,
    sinks: jax.Array | None,
    *masks: jax.Array | None,
    settings: Settings,
) -> tuple[jax.Array, jax.Array | None]:
    """Returns the output, and the logsumexp if it is asked for."""
    return attend_rows(query, key, value, bias, sinks, Masks(*masks), jnp.arange(query.shape[1]), settings)


def attend_rows(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None,
    sinks: jax.Array | None,
    masks: Masks,
    positions: jax.Array,
    settings: Settings,
) -> tuple[jax.Array, jax.Array | None]:
    """Attention for the queries at `positions`. The other operands hold just those queries' rows."""
    batch, queries, heads, _ = query.shape
    _, keys, key_heads, _ = key.shape
    group, wide = heads // key_heads, jnp.promote_types(query.dtype, jnp.float32)

    grouped = query.reshape(batch, queries, key_heads, group, query.shape[-1])
    logits = wide_einsum("bqhgd,bkhd->bhgqk", grouped, key, dtype=wide)
    logits = logits.reshape(batch, heads, queries, keys) * settings.scale
    if bias is not None:
        logits += bias.astype(wide)
    if settings.soft_cap is not None:
        logits = settings.soft_cap * jnp.tanh(logits / settings.soft_cap)
    seen = visible(masks, settings.band, positions, jnp.arange(keys))
    if seen is not None:
        logits = jnp.where(seen, logits, HIDDEN)
    if sinks is not None:
        column = jnp.broadcast_to(sinks.astype(wide)[:, None, None], (batch, heads, queries, 1))
        logits = jnp.concatenate([logits, column], -1)
    weights = jax.nn.softmax(logits)[..., :keys]
    if masks.query_noise is not None and masks.key_noise is not None:
        kept = dropout_keeps(
            masks.query_noise[..., None], masks.key_noise[..., None, :], settings.dropout_rate
        )
        thinned = jnp.where(kept, weights / (1 - settings.dropout_rate), 0)
        weights = thinned if seen is None else jnp.where(seen.any(-1, keepdims=True), thinned, weights)
    weights = weights.astype(value.dtype).reshape(batch, key_heads, group, queries, keys)
    out = jnp.einsum("bhgqk,bkhd->bqhgd", weights, value).reshape(query.shape)
    return out, jax.nn.logsumexp(logits, -1).mT if settings.return_residual else None
