"""What the kernels of one call are given."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from shunter.layers.ops.attention.masking import Masks, Settings


@dataclasses.dataclass(frozen=True)
class Problem:
    lengths: tuple[int, int]  # Of queries and keys, before any padding.
    size: int  # The columns of a tile: a multiple of 16, and no fewer than the head size.
    float32: bool  # Whether the results are wanted in float32.
    blocks: int
    settings: Settings
    masks: Masks

    def result(self, like: jax.Array, padded_rows: int, sums: int = 1) -> jax.ShapeDtypeStruct:
        """The array for `hopper.store` to write. Several partial `sums` follow each other along the batch."""
        if not self.float32 and sums == 1:
            return jax.ShapeDtypeStruct(like.shape, like.dtype)
        return jax.ShapeDtypeStruct((sums * len(like), padded_rows, like.shape[2], self.size), jnp.float32)


class Operands(NamedTuple):
    """The arrays that a kernel reads, or its references to them."""

    query: Any  # [batch, queries, heads, size]
    key: Any  # [batch, keys, key heads, size]
    value: Any
    score_unit: Any = None  # [batch, key heads]: multiplies the scores. See float32.py.
    # In the forward pass:
    value_mean: Any = None  # [batch, key heads, size]: the output of a fully masked row, if there can be one
    sinks: Any = None  # [heads], as exponents of 2
    # In the backward pass:
    cotangent: Any = None
    lse: Any = None  # [batch, heads, queries], as exponents of 2
    delta: Any = None  # [batch, heads, queries]: what is taken off each weight's gradient
    value_offset: Any = None  # [batch, key heads, size]: added to every row of dV
    gradient_unit: Any = (
        None  # [batch, key heads]: multiplies the weights' gradients, before delta is taken off
    )

    def with_rows(self, rows: int) -> "Operands":
        """Pads `lse` and `delta`."""
        padding = ((0, 0), (0, 0), (0, rows - self.lse.shape[2]))
        return self._replace(lse=jnp.pad(self.lse, padding), delta=jnp.pad(self.delta, padding))

    def settings_of(self, settings: Settings, batch: jax.Array, key_head: jax.Array) -> Settings:
        """In a kernel: the settings, with the scale that these heads' scores need."""
        if self.score_unit is None:
            return settings
        return dataclasses.replace(settings, scale=settings.scale * self.score_unit[batch, key_head])

    def gradient_unit_of(self, batch: jax.Array, key_head: jax.Array) -> jax.Array | None:
        return None if self.gradient_unit is None else self.gradient_unit[batch, key_head]
