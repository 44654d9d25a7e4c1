"""Two more bits of each output, which the forward pass keeps for the backward pass.

A score's gradient is its weight times `dO . v - dO . out`. Where one key has nearly all of a row's weight,
`out` is nearly that key's `v`, and what is left of the difference is mostly the rounding of `out`. So for
each element we keep the third of a last place that the unrounded value lay in. That cuts this error to a
third, for an eighth of the output's memory.

Column `8 * strip + i` of a panel is kept in word `i` of the panel's eight, so no thread needs another's.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from shunter.layers.ops.attention.mosaic_gpu.hopper import PANEL, STRIP

DTYPE = jnp.int16


def words(size: int) -> int:
    """How many words a row of this many columns takes."""
    return -(-size // PANEL) * STRIP


def _dropped_bits(dtype: Any) -> int:
    return jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant


def pack(exact: jax.Array, dtype: Any) -> jax.Array:
    """In a kernel: the words for a float32 tile that is about to be rounded to `dtype`."""
    bits = _dropped_bits(dtype)
    # The dropped bits, to the nearest third of a place. From 2 up they were rounded upwards.
    thirds = ((lax.bitcast_convert_type(exact, jnp.int32) & (1 << bits) - 1) * 3 + (1 << bits - 1)) >> bits
    panels = []
    for first in range(0, exact.shape[1], PANEL):
        *strips, word = (
            thirds[:, i : i + STRIP] for i in range(first, exact.shape[1], STRIP)[: PANEL // STRIP]
        )
        for strip in reversed(strips):
            word = word * 4 + strip
        panels.append(word.astype(DTYPE))
    return lax.concatenate(panels, 1)


def refine(out: jax.Array, packed: jax.Array) -> jax.Array:
    """`out` in float32, with what `[batch, heads, queries, words]` kept of its rounding."""
    by_panel = packed.swapaxes(1, 2).reshape(*out.shape[:3], -1, 1, STRIP).astype(jnp.int32)
    thirds = (by_panel >> 2 * jnp.arange(PANEL // STRIP, dtype=jnp.int32)[:, None]) & 3
    thirds = thirds.reshape(*out.shape[:3], -1)[..., : out.shape[3]]
    lost = jnp.where(out == 0, 0, (thirds & 1) - (thirds >> 1)) * ((1 << _dropped_bits(out.dtype)) // 3)
    bits = lax.bitcast_convert_type(out.astype(jnp.float32), jnp.int32)
    return lax.bitcast_convert_type(bits + lost, jnp.float32)
