"""Where the groups lie among one device's rows, and the tiles that cover them. All of it is on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Tiles(NamedTuple):
    """Each tile's rows lie in one group, or in none, which is group -1. Spare tiles have no rows."""

    group: jax.Array
    start: jax.Array
    end: jax.Array


def local_bounds(rows: jax.Array, starts: jax.Array, ends: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`rows` are the numbers that this device's rows have among all."""
    return jnp.clip(starts - rows[0], 0, len(rows)), jnp.clip(ends - rows[0], 0, len(rows))


def tiles(starts: jax.Array, ends: jax.Array, rows: int, height: int) -> Tiles:
    """Covers every row with tiles of at most `height`. Their number does not depend on the groups' sizes."""
    # Rows before the first group and after the last are two more stretches.
    edges = jnp.concatenate([jnp.zeros_like(starts[:1]), starts[:1], ends, jnp.full_like(ends[:1], rows)])
    counts = -(-jnp.diff(edges) // height)
    past, tile = jnp.cumsum(counts), jnp.arange(rows // height + len(counts), dtype=edges.dtype)
    stretch = jnp.minimum((tile[:, None] >= past).sum(1, dtype=edges.dtype), len(counts) - 1)
    start = jnp.minimum(edges[stretch] + (tile - (past - counts)[stretch]) * height, rows)
    group = jnp.where(stretch <= len(starts), stretch - 1, -1)
    return Tiles(group, start, jnp.minimum(start + height, edges[stretch + 1]))
