"""The `"xla"` backend for long sequences: the reference on one block of queries at a time.

The backward pass recomputes each block, so memory grows with the length and not with its square.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from shunter.layers.ops.attention.masking import Masks, Settings
from shunter.layers.ops.attention.reference import attend_rows

_BLOCK = 256
_LONGEST_IN_ONE_PIECE = 1024


def supports(query: Any, key: Any, *_: Any, settings: Settings) -> str | None:
    if query.shape[1] <= _BLOCK or query.shape[1] * key.shape[1] <= _LONGEST_IN_ONE_PIECE**2:
        return "the whole score matrix is small"
    return None


def forward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None,
    sinks: jax.Array | None,
    *mask_operands: jax.Array | None,
    settings: Settings,
) -> tuple[jax.Array, jax.Array | None]:
    masks, length = Masks(*mask_operands), query.shape[1]
    # Every block adds to these operands' gradients, and that sum must not be rounded to 16 bits each time.
    wide = jnp.promote_types(query.dtype, jnp.float32)
    key, value, bias, sinks = jax.tree.map(lambda x: x.astype(wide), (key, value, bias, sinks))

    @jax.checkpoint
    def attend_block(start: jax.Array) -> Any:
        def rows(x: Any, axis: int) -> Any:
            return x if x is None or x.shape[axis] == 1 else lax.dynamic_slice_in_dim(x, start, _BLOCK, axis)

        of_block = masks._replace(
            dense=rows(masks.dense, 2),
            query_segments=rows(masks.query_segments, 1),
            query_noise=rows(masks.query_noise, 2),
        )
        operands = rows(query, 1), key.astype(query.dtype), value.astype(query.dtype), rows(bias, 2), sinks
        return attend_rows(*operands, of_block, start + jnp.arange(_BLOCK), settings)

    def joined(blocks: jax.Array) -> jax.Array:
        body = blocks[:-1].swapaxes(0, 1).reshape(query.shape[0], -1, *blocks.shape[3:])
        return jnp.concatenate([body, blocks[-1, :, body.shape[1] - length :]], 1)

    # The last block ends at the last query, and so may overlap the one before it.
    starts = jnp.minimum(jnp.arange(0, length, _BLOCK), length - _BLOCK)
    return jax.tree.map(joined, lax.map(attend_block, starts))
