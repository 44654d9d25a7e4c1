"""RoPE: the angles of each layer, and the turn itself."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shunter.layers.models.config import DecoderConfig
from shunter.layers.models.families import rope_scaling


class Rotation(NamedTuple):
    """The RoPE angles of each token, `[batch or 1, length, pairs]` in float32."""

    cos: jax.Array
    sin: jax.Array


def rotations(
    config: DecoderConfig, positions: jax.Array, segment_ids: jax.Array | None
) -> list[Rotation | None]:
    """One for each layer, or None where it has no RoPE."""
    size, scaling = config.rope_dim or config.head_dim, config.rope_scaling

    def rotation(frequencies: np.ndarray, gain: float = 1.0) -> Rotation:
        rates: jax.typing.ArrayLike = frequencies.astype(np.float32)
        if frequencies.ndim == 2:
            is_long = _in_long_document(positions, segment_ids, scaling.original_max_position_embeddings)
            rates = jnp.asarray(rates)[is_long.astype(jnp.int32)]
        angles = positions[..., None].astype(jnp.float32) * rates
        return Rotation(*(wave(angles) if gain == 1 else gain * wave(angles) for wave in (jnp.cos, jnp.sin)))

    if scaling is None:
        full = rotation(rope_scaling.plain(config.rope_theta, size))
    else:
        full = rotation(scaling.frequencies(config.rope_theta, size), scaling.gain(config.max_length))
    local = rotation(rope_scaling.plain(theta, size)) if (theta := config.window_rope_theta) else full
    return [
        (local if config.window(layer) else full) if config.has_rope(layer) else None
        for layer in range(config.layers)
    ]


def _in_long_document(positions: jax.Array, segment_ids: jax.Array | None, limit: int) -> jax.Array:
    """`transformers` decides for a whole batch. Here a document's result does not depend on the others."""
    beyond = positions.astype(jnp.int32) >= limit
    if segment_ids is None:
        return beyond.any(axis=1, keepdims=True)
    beyond, ids = jnp.broadcast_arrays(beyond, segment_ids.astype(jnp.int32))
    long_ids = jnp.where(beyond, ids, jnp.iinfo(jnp.int32).min)
    return jax.vmap(lambda ids, long_ids: jnp.isin(ids, long_ids, method="binary_search"))(ids, long_ids)


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    cos, sin = cos[:, :, None], sin[:, :, None]
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def turned(x: jax.Array, rotation: Rotation | None, by: Callable[..., jax.Array] = rotate) -> jax.Array:
    """Heads `x` with RoPE on their first features, as many as `rotation` has angles for."""
    if rotation is None:
        return x
    if (size := 2 * rotation.cos.shape[-1]) == x.shape[-1]:
        return by(x, *rotation)
    return jnp.concatenate([by(x[..., :size], *rotation), x[..., size:]], axis=-1)
