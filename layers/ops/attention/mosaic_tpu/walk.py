"""The grid that the three kernels share: which blocks a step is given, and what it sees of them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from shunter.layers.ops.attention.masking import Masks, Settings, dropout_keeps
from shunter.layers.ops.attention.mosaic_tpu.schedule import Table, Tiling, block_kinds
from shunter.layers.ops.tpu import chip as tpu_chip


class _Place(NamedTuple):
    batch: Any
    head: Any
    key_head: Any
    query_block: Any
    key_block: Any


@dataclasses.dataclass(frozen=True)
class Tile:
    """One block of scores, `[keys, queries]`, inside a kernel."""

    place: _Place
    masks: Masks  # Of references.
    settings: Settings
    tiling: Tiling
    is_masked: bool

    def scores(self, query: jax.Array, key: jax.Array) -> tuple[jax.Array, Any]:
        """Returns the scores, -inf where hidden, and their derivative by the matmul of queries and keys."""
        scale, cap = self.settings.scale, self.settings.soft_cap
        scores, slope = tpu_chip.dot(key, query, (0, 0)) * (scale / (cap or 1)), scale
        if cap is not None:
            tanh = jnp.tanh(scores)
            scores, slope = cap * tanh, scale * (1 - tanh * tanh)  # type: ignore[assignment]
        return jnp.where(self._visible(), scores, -jnp.inf) if self.is_masked else scores, slope

    def thinned(self, weights: jax.Array) -> jax.Array:
        if self.masks.query_noise is None or self.masks.key_noise is None:
            return weights
        rate = self.settings.dropout_rate
        kept = dropout_keeps(self.masks.query_noise[...], self.masks.key_noise[...].T, rate)
        return jnp.where(kept, weights * (1 / (1 - rate)), 0)

    def _visible(self) -> jax.Array:
        place, masks, shape = self.place, self.masks, (self.tiling.keys, self.tiling.queries)
        keys = place.key_block * shape[0] + jax.lax.broadcasted_iota(jnp.int32, shape, 0)
        queries = place.query_block * shape[1] + jax.lax.broadcasted_iota(jnp.int32, shape, 1)
        visible = self.settings.band.holds(queries, keys)
        for lengths, positions in ((masks.query_lengths, queries), (masks.key_lengths, keys)):
            if lengths is not None:
                visible &= positions < lengths[place.batch]
        if masks.query_segments is not None and masks.key_segments is not None:
            visible &= masks.query_segments[...] == masks.key_segments[...].T
        if masks.dense is not None:
            visible &= jnp.broadcast_to(masks.dense[...].astype(jnp.int32), shape) != 0
        return visible


@dataclasses.dataclass(frozen=True)
class Walk:
    """A grid of (batch, head, outer block, member of the group, step), whose steps go by a `Table`.

    Arrays are `[batch, heads, size, length]`, padded to whole blocks. The outer blocks are of queries; or
    with `by_key` of keys, and then the heads are key heads, and each member of the group has a turn.
    """

    masks: Masks
    settings: Settings
    tiling: Tiling
    by_key: bool = False

    def run(
        self,
        name: str,
        visit: Callable[..., None],
        finish: Callable[..., None],
        of_queries: Sequence[jax.Array],
        of_keys: Sequence[jax.Array],
        *,
        results: Sequence[jax.ShapeDtypeStruct],
        sums: Sequence[tuple[int, float]],
        matmuls: int,
    ) -> list[jax.Array]:
        """Calls `visit(tile, of_queries, of_keys, sums)` for each block, then `finish(sums, results)`.

        `sums` gives the height and the first value of each float32 accumulator of an outer block.
        """
        (batch, heads, size, queries), (_, key_heads, _, keys) = of_queries[0].shape, of_keys[0].shape
        group, masks = heads // key_heads, self.masks
        kinds = block_kinds(masks, self.settings.band, self.tiling, queries, keys)
        kinds = kinds.mT if self.by_key else kinds
        table, (sequences, outers, inners) = Table.of(kinds), kinds.shape
        lengths = masks.query_lengths, masks.key_lengths

        def row(ids: Sequence[Any]) -> Any:
            return (ids[0] if sequences > 1 else 0) * outers + ids[2]

        def locate(ids: Sequence[Any], entries: Any) -> _Place:
            sequence, head, outer, member, step = ids
            inner = entries[row(ids) * inners + step] >> 1
            if self.by_key:
                return _Place(sequence, head * group + member, head, inner, outer)
            return _Place(sequence, head, jax.lax.div(head, group), outer, inner)

        def kernel(table: Table, lengths: Any, operands: Any, results: Any, sum_refs: Any) -> None:
            ids, (*blocks, masks) = [pl.program_id(axis) for axis in range(5)], operands
            place, (member, step) = locate(ids, table.entries), ids[3:]
            masks = masks._replace(query_lengths=lengths[0], key_lengths=lengths[1])

            @pl.when((member == 0) & (step == 0))
            def _start() -> None:
                for ref, (_, first) in zip(sum_refs, sums, strict=True):
                    ref[...] = jnp.full(ref.shape, first, jnp.float32)

            def visit_if(wanted: Any, is_masked: bool) -> None:
                tile = Tile(place, masks, self.settings, self.tiling, is_masked)
                pl.when((step < table.counts[row(ids)]) & wanted)(lambda: visit(tile, *blocks, sum_refs))

            is_full = table.entries[row(ids) * inners + step] & 1
            visit_if(is_full == 1, is_masked=False)
            visit_if(is_full == 0, is_masked=True)
            is_last = (member == pl.num_programs(3) - 1) & (step == pl.num_programs(4) - 1)
            pl.when(is_last)(lambda: finish(sum_refs, results))

        def spec(array: Any, *fields: str | None) -> Any:
            """Each axis goes by a field of `_Place`, or is whole. One of size 1 broadcasts."""
            if array is None:
                return None
            blocks = {"query_block": self.tiling.queries, "key_block": self.tiling.keys}
            axes = list(zip(fields, array.shape, strict=True))

            def index(*args: Any) -> tuple[Any, ...]:
                place = locate(args[:5], args[5].entries)
                return tuple(getattr(place, field) if field and extent > 1 else 0 for field, extent in axes)

            shape = [min(blocks[f], n) if f in blocks else None if f else n for f, n in axes]
            return pl.BlockSpec(shape, index)

        by_query, by_key = ("batch", "head", None, "query_block"), ("batch", "key_head", None, "key_block")
        laid_out = _for_kernel(masks)
        mask_specs = Masks(
            dense=spec(laid_out.dense, "batch", "head", "key_block", "query_block"),
            query_segments=spec(laid_out.query_segments, *by_query),
            key_segments=spec(laid_out.key_segments, *by_key),
            query_noise=spec(laid_out.query_noise, *by_query),
            key_noise=spec(laid_out.key_noise, "batch", "head", None, "key_block"),
        )
        operands = list(of_queries), list(of_keys), laid_out
        in_specs = [spec(x, *by_query) for x in of_queries], [spec(x, *by_key) for x in of_keys], mask_specs
        outer_block = self.tiling.keys if self.by_key else self.tiling.queries
        members = group if self.by_key else 1
        scores = batch * heads * _scores_in_band(self.settings, queries, keys)
        return pl.pallas_call(
            kernel,
            [list(results)],
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=2,
                # No more steps than the longest row of the table needs.
                grid=(batch, heads // members, outers, members, jnp.maximum(table.counts.max(), 1)),
                in_specs=[in_specs],
                out_specs=[[spec(x, *(by_key if self.by_key else by_query)) for x in results]],
                scratch_shapes=[[pltpu.VMEM((height, outer_block), jnp.float32) for height, _ in sums]],
            ),
            compiler_params=tpu_chip.current().compiler_params(*["parallel"] * 3, *["arbitrary"] * 2),
            cost_estimate=tpu_chip.cost(2 * matmuls * scores * size, scores, operands, results),
            name=name,
        )(table, lengths, operands)[0]


def _for_kernel(masks: Masks) -> Masks:
    """The masks that go by blocks, with the rank of the other operands."""
    dense = masks.dense
    if dense is not None:
        dense = dense.mT.astype(jnp.int32 if 1 in dense.shape[2:] else jnp.int8)
    segments = (
        None if ids is None else ids[:, None, None] for ids in (masks.query_segments, masks.key_segments)
    )
    noise = (None if words is None else words[:, :, None] for words in (masks.query_noise, masks.key_noise))
    return Masks(dense, None, None, *segments, *noise)


def _scores_in_band(settings: Settings, queries: int, keys: int) -> int:
    left, right = settings.band.left, settings.band.right
    if left is not None and right is not None:
        return queries * min(max(left + right + 1, 0), keys)
    return queries * keys // (1 if left is None and right is None else 2)
