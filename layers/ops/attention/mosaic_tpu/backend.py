"""The `"mosaic_tpu"` backend: lays operands out for the kernels, and joins their passes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.ops.attention import fully_masked_rows
from shunter.layers.ops.attention.masking import Masks, Settings, may_hide_whole_rows
from shunter.layers.ops.attention.mosaic_tpu import kernels
from shunter.layers.ops.attention.mosaic_tpu.schedule import Tiling
from shunter.layers.ops.attention.mosaic_tpu.walk import Walk
from shunter.layers.ops.tpu import chip as tpu_chip
from shunter.layers.ops.tpu.chip import even_block, padded

_SUBLANES = 16


def tilings(
    query: Any, key: Any, value: Any, bias: Any, sinks: Any, *masks: Any, settings: Settings
) -> list[Tiling]:
    chip, (batch, queries, _, size), keys = tpu_chip.current(), query.shape, key.shape[1]

    def footprint(tiling: Tiling) -> int:
        """Eight float32 tiles of scores, and the blocks with their sums."""
        return 32 * tiling.queries * tiling.keys + 32 * size * (tiling.queries + tiling.keys)

    def table_fits(tiling: Tiling) -> bool:
        sequences = batch if keys % tiling.keys or any(mask is not None for mask in masks) else 1
        return 4 * sequences * -(-queries // tiling.queries) * -(-keys // tiling.keys) <= chip.smem_bytes // 2

    # Small blocks skip more of what a mask hides. Large ones spread the fixed cost of a step.
    limits = 512, 1024, 256, 128
    blocks = (Tiling(even_block(queries, most), even_block(keys, most)) for most in limits)
    return chip.fitting(filter(table_fits, blocks), footprint)


def supports(
    query: Any, key: Any, value: Any, bias: Any, sinks: Any, *masks: Any, settings: Settings
) -> str | None:
    if bias is not None:
        return "it takes no bias"
    if sinks is not None:
        return "it has no sinks"
    if settings.return_residual:
        return "its logsumexp has no gradient"
    if reason := tpu_chip.unsupported(query, key):
        return reason
    if not tilings(query, key, value, bias, sinks, *masks, settings=settings):
        return f"no block for queries of {query.shape} fits this chip's VMEM with a table that fits its SMEM"
    return None


def _to_lanes(x: jax.Array, block: int) -> jax.Array:
    return padded(x.transpose(0, 2, 3, 1), _SUBLANES, block)


def _from_lanes(x: jax.Array, like: jax.Array) -> jax.Array:
    return x[:, :, : like.shape[3], : like.shape[1]].transpose(0, 3, 1, 2)


def _walk(query: jax.Array, key: jax.Array, masks: Masks, settings: Settings, tiling: Tiling) -> Walk:
    """Keys of padding are hidden by a length. Queries of padding are dropped, and their cotangent is zero."""
    keys, key_lengths, dense = key.shape[1], masks.key_lengths, masks.dense
    if keys % tiling.keys:
        key_lengths = jnp.full(len(key), keys) if key_lengths is None else jnp.minimum(key_lengths, keys)
    if dense is not None:
        blocks = (1 if size == 1 else block for size, block in zip(dense.shape[2:], tiling, strict=True))
        dense = padded(dense, *blocks, mode="edge")
    along = zip(masks[3:], (*tiling, *tiling), strict=True)
    segments_and_noise = (None if x is None else padded(x, block, mode="edge") for x, block in along)
    return Walk(Masks(dense, masks.query_lengths, key_lengths, *segments_and_noise), settings, tiling)


def _forward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: None,
    sinks: None,
    *masks: Any,
    settings: Settings,
    tiling: Tiling,
) -> tuple[tuple[jax.Array, None], tuple[Any, ...]]:
    out, log_sums = kernels.attend(
        _walk(query, key, Masks(*masks), settings, tiling),
        _to_lanes(query, tiling.queries),
        *(_to_lanes(x, tiling.keys) for x in (key, value)),
    )
    out, log_sums = _from_lanes(out, query), log_sums[:, :, 0, : query.shape[1]]
    if may_hide_whole_rows(Masks(*masks), settings.band, query.shape[1], key.shape[1]):
        out = fully_masked_rows.fill(out, log_sums == kernels.SEES_NOTHING, value)
    return (out, None), (query, key, value, out, log_sums, *masks)


def _backward(saved: tuple[Any, ...], cotangents: Any, *, settings: Settings, tiling: Tiling) -> Any:
    (query, key, value, out, log_sums, *rest), (cotangent, _) = saved, cotangents
    masks, delta = Masks(*rest), jnp.sum(out.astype(jnp.float32) * cotangent, -1).mT
    of_queries = [_to_lanes(x, tiling.queries) for x in (query, cotangent)]
    # With no log-sum of its own, a query of padding gets no weights.
    spare = ((0, 0), (0, 0), (0, -query.shape[1] % tiling.queries))
    of_queries.append(jnp.pad(log_sums, spare, constant_values=kernels.SEES_NOTHING)[:, :, None])
    of_queries.append(jnp.pad(delta, spare)[:, :, None])
    of_keys = [_to_lanes(x, tiling.keys) for x in (key, value)]

    walk = _walk(query, key, masks, settings, tiling)
    d_query = _from_lanes(kernels.query_gradient(walk, of_queries, of_keys), query)
    by_key = kernels.key_and_value_gradients(dataclasses.replace(walk, by_key=True), of_queries, of_keys)
    d_key, d_value = (_from_lanes(gradient, key) for gradient in by_key)
    if may_hide_whole_rows(masks, settings.band, query.shape[1], key.shape[1]):
        d_value += fully_masked_rows.value_gradient(cotangent, log_sums == kernels.SEES_NOTHING, value)[
            :, None
        ]
    return d_query, d_key, d_value.astype(value.dtype), None, None, *Masks()


def forward(*operands: Any, settings: Settings, tiling: Tiling) -> tuple[jax.Array, None]:
    return _forward(*operands, settings=settings, tiling=tiling)[0]


vjp = (_forward, _backward)
