"""The op's dropout in place of the plain code's, and the mask that the rest of the function then sees."""

import dataclasses
import functools
import math
from typing import Any

import jax

from shunter.layers.fuse.attention.axes import Mapping
from shunter.layers.fuse.matching.masks import Layout
from shunter.layers.fuse.matching.sites import Miss
from shunter.layers.ops.attention.masking import dropout_keeps, dropout_noise
from shunter.runtime.jaxpr.indices import Index, leaves, size_of
from shunter.runtime.jaxpr.layouts import restored, written
from shunter.runtime.jaxpr.terms import Term, depends


@dataclasses.dataclass
class Dropout:
    kept: Term
    key: Term
    rate: float


class OpDropout:
    """The op draws from the plain code's key. Sites that read one part of a mask alike draw the same."""

    def __init__(self, dropout: Dropout, layout: Layout, mapping: Mapping) -> None:
        drawn, each = depends(dropout.kept), set(leaves([*layout.queries, *layout.keys]))
        if drawn not in (each, each | set(leaves([*layout.batch, *layout.heads]))):
            raise Miss(
                "its dropout is neither drawn for every weight nor shared by all of the batch and heads"
            )
        self.node, self.rate, self._is_broadcast = dropout.kept.node, dropout.rate, drawn == each
        self._kept, self._mapping = dropout.kept, mapping
        leading = ([], []) if self._is_broadcast else (layout.batch, layout.heads)
        self._groups = mapping.groups((*leading, layout.queries, layout.keys))

    def keys(self, rng: jax.Array) -> jax.Array:
        """One for each call of the op."""
        starts = [index.offset for index in self._kept.at]
        if any(starts):  # Layers that each take a slice of one mask must not drop the same weights.
            rng = functools.reduce(jax.random.fold_in, starts, rng.reshape(())).reshape(rng.shape)
        return rng if self._is_broadcast else self._mapping.own_keys(rng)

    def arguments(self, key: jax.Array) -> dict[str, Any]:
        return {"dropout_rate": self.rate, "dropout_rng": key, "broadcast_dropout": self._is_broadcast}

    def noise(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """One call's words for `dropout_keeps`. They broadcast to `[batch, heads, queries, keys]`."""
        rows, columns = dropout_noise(self.rate, key, False, tuple(map(size_of, self._groups[-4:])))
        assert rows is not None and columns is not None
        return rows[..., None], columns[..., None, :]

    def written(self, plain: jax.Array, rng: jax.Array) -> jax.Array:
        """The plain code's mask, with the op's choice in the part that this site reads."""

        def of_a_call(key: jax.Array) -> jax.Array:
            return dropout_keeps(*self.noise(key), self.rate)

        keys, kept = self.keys(rng), self._kept
        mask = of_a_call(keys.reshape(())) if self._is_broadcast else self._mapping.over(of_a_call)(keys)
        in_order = all(index.equals(Index.over(list(index.strides))) for index in kept.at)
        if in_order and size_of(depends(kept)) == math.prod(kept.node.shape):
            return restored(mask, self._groups, kept)
        return written(plain, mask, self._groups, kept)

    def clashes(self, other: Any) -> bool:
        """Whether the two could put different choices in one place of the mask that both read."""
        if self._steps() == other._steps():
            return False
        pairs = zip(self._kept.at, other._kept.at, strict=True)
        return all(mine.offset <= its.last and its.offset <= mine.last for mine, its in pairs)

    def _steps(self) -> Any:
        """Where the site starts in each of the mask's dimensions, and how each of the op's moves it."""
        return [
            (index.offset, [[(a.size, index.strides.get(a)) for a in leaves(axes)] for axes in self._groups])
            for index in self._kept.at
        ]
