"""What every attention backend shares: which query sees which key, and which weights dropout keeps."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# The score of a hidden key. Finite, as in jax.nn: a query that sees nothing gets equal weights, not NaN.
HIDDEN = -0.7 * float(np.finfo(np.float32).max)


@dataclasses.dataclass(frozen=True)
class Band:
    """Row `r` sees the columns from `r - left` to `r + right`. `None` leaves a side open."""

    left: int | None = None
    right: int | None = None

    @classmethod
    def of(cls, is_causal: bool, window: tuple[int, int] | None, queries: int, keys: int) -> "Band":
        """A side that hides nothing at these lengths is left open."""
        left, right = window or (queries, keys)
        right = min(right, 0) if is_causal else right
        return cls(left if left < queries - 1 else None, right if right < keys - 1 else None)

    def transposed(self) -> "Band":
        return Band(self.right, self.left)

    def mean_columns(self, rows: int, columns: int) -> float:
        """How many columns a row sees, on average."""
        row = np.arange(max(rows, 1))
        first = 0 if self.left is None else np.maximum(row - self.left, 0)
        end = columns if self.right is None else np.minimum(row + self.right + 1, columns)
        return float(np.mean(np.maximum(end - first, 0)))

    def holds(self, rows: Any, columns: Any) -> Any:
        inside = True
        if self.left is not None:
            inside &= columns >= rows - self.left
        if self.right is not None:
            inside &= columns <= rows + self.right
        return inside


@dataclasses.dataclass(frozen=True)
class Settings:
    """The op's static arguments."""

    scale: float
    band: Band = Band()
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    deterministic_gradient: bool = False
    return_residual: bool = False
    precision: str | None = None  # Of float32 matmuls, if more than TensorFloat-32's is asked for.


class Masks(NamedTuple):
    """The op's optional integer and boolean operands. Any dimension of size 1 broadcasts."""

    dense: jax.Array | None = None  # [batch, heads, queries, keys]
    query_lengths: jax.Array | None = None  # [batch]
    key_lengths: jax.Array | None = None
    query_segments: jax.Array | None = None  # [batch, queries]
    key_segments: jax.Array | None = None  # [batch, keys]
    query_noise: jax.Array | None = None  # [batch, heads, queries], random int32 for dropout
    key_noise: jax.Array | None = None  # [batch, heads, keys]


def visible(masks: Masks, band: Band, queries: jax.Array, keys: jax.Array) -> jax.Array | None:
    """A mask that broadcasts to `[batch, heads, queries, keys]` for these positions, or `None` for all."""
    rows, columns = queries[:, None], keys[None, :]
    parts = []
    if band != Band():
        parts.append(band.holds(rows, columns)[None, None])
    if masks.dense is not None:
        parts.append(masks.dense)
    if masks.query_lengths is not None:
        parts.append(rows < masks.query_lengths[:, None, None, None])
    if masks.key_lengths is not None:
        parts.append(columns < masks.key_lengths[:, None, None, None])
    if masks.query_segments is not None and masks.key_segments is not None:
        parts.append(masks.query_segments[:, None, :, None] == masks.key_segments[:, None, None, :])
    combined = parts[0] if parts else None
    for part in parts[1:]:
        combined = combined & part
    return combined


def may_hide_whole_rows(masks: Masks, band: Band, queries: int, keys: int) -> bool:
    """Whether a query could see no key at all. With segments alone, each query still sees itself."""
    if any(x is not None for x in (masks.dense, masks.query_lengths, masks.key_lengths)):
        return True
    negative_side = any(side is not None and side < 0 for side in (band.left, band.right))
    return negative_side or (band.left is not None and queries > keys + band.left)


def dropout_noise(
    rate: float, rng: jax.Array | None, broadcast: bool, scores: tuple[int, ...]
) -> tuple[jax.Array | None, jax.Array | None]:
    """The words for `dropout_keeps`. `scores` is `[batch, heads, queries, keys]`."""
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout_rate must be between 0 and 1, not {rate}.")
    if rate in (0, 1):
        return None, None
    if rng is None:
        raise ValueError(f"dropout_rate={rate} needs a key. Pass dropout_rng, or dropout_rate=0 to evaluate.")
    leading = (1, 1) if broadcast else scores[:2]
    of_queries, of_keys = (
        jax.random.bits(key, (*leading, length), jnp.uint32).view(jnp.int32)
        for key, length in zip(jax.random.split(rng), scores[2:], strict=True)
    )
    return of_queries, of_keys


def dropout_keeps(row_noise: jax.Array, column_noise: jax.Array, rate: float) -> jax.Array:
    """Whether dropout keeps each weight, from one random word for each query and one for each key.

    A multiplicative hash of the two words is cheap enough for a kernel's inner loop, and gives every
    backend, tiling and mesh the same mask.
    """
    threshold = min(round(rate * 2**32), 2**32 - 1) - 2**31
    return (row_noise ^ column_noise) * jnp.int32(np.uint32(0x9E3779B1).view(np.int32)) >= jnp.int32(
        threshold
    )
