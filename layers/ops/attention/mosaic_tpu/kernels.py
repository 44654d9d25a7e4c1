# FlashAttention for TPUs, in Pallas.
#
# Layout:   Positions lie along the lanes, so a head of 64 wastes none. A tile of scores is [keys, queries]: a
#           number for each query is then a row, and the softmax's sums cross no lanes.
# Tiling:   See walk.py. Two cores share the batch, the heads and the outer blocks. Pallas double-buffers the
#           inner blocks; one that the table leaves out is neither fetched nor computed, and a full one is
#           not masked.
# Backward: One kernel for the queries' gradient, and one for those of keys and values, which sums over the
#           group's heads in VMEM. Each makes the scores again, and nothing is summed through HBM.

from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.ops.attention.mosaic_tpu.walk import Tile, Walk
from shunter.layers.ops.tpu.chip import FIRST_PEAK, dot

SEES_NOTHING = float("inf")  # The log-sum of a query with no visible key, which makes its weights 0.


def _like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def attend(walk: Walk, query: jax.Array, key: jax.Array, value: jax.Array) -> list[jax.Array]:
    """Returns the result, and each query's log-sum as `[batch, heads, 1, queries]`."""

    def visit(tile: Tile, of_queries: Any, of_keys: Any, sums: Any) -> None:
        (query_ref,), (key_ref, value_ref), (peak_ref, mass_ref, out_ref) = of_queries, of_keys, sums
        scores, _ = tile.scores(query_ref[...], key_ref[...])
        before = peak_ref[...]
        peak_ref[...] = peak = jnp.maximum(before, scores.max(0, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(before - peak)
        mass_ref[...] = mass_ref[...] * decay + weights.sum(0, keepdims=True)
        out_ref[...] = out_ref[...] * decay + dot(value_ref[...], tile.thinned(weights).astype(value.dtype))

    def finish(sums: Any, results: Any) -> None:
        (peak, mass, out), (out_ref, log_sum_ref) = (ref[...] for ref in sums), results
        out_ref[...] = (out * (1 / jnp.where(mass == 0, 1, mass))).astype(out_ref.dtype)
        log_sum_ref[...] = jnp.where(mass == 0, SEES_NOTHING, peak + jnp.log(mass))

    batch, heads, size, queries = query.shape
    results = _like(query), jax.ShapeDtypeStruct((batch, heads, 1, queries), jnp.float32)
    sums = (1, FIRST_PEAK), (1, 0.0), (size, 0.0)
    return walk.run("attention", visit, finish, [query], [key, value], results=results, sums=sums, matmuls=2)


def _pull_back(tile: Tile, of_queries: Any, of_keys: Any) -> tuple[jax.Array, jax.Array]:
    """The weights, and the gradient of the matmul of queries and keys."""
    (query, d_out, log_sum, delta), (key, value) = jax.tree.map(lambda ref: ref[...], (of_queries, of_keys))
    scores, slope = tile.scores(query, key)
    weights = jnp.exp(scores - log_sum)
    d_qk = weights * (tile.thinned(dot(value, d_out, (0, 0))) - delta) * slope
    return weights, d_qk.astype(query.dtype)


def _round(sums: Any, results: Any) -> None:
    for sum_ref, ref in zip(sums, results, strict=True):
        ref[...] = sum_ref[...].astype(ref.dtype)


def query_gradient(walk: Walk, of_queries: list[jax.Array], of_keys: list[jax.Array]) -> jax.Array:
    """Takes the queries, the cotangent, the log-sums and `sum(out * cotangent)`; and the keys and values."""

    def visit(tile: Tile, of_queries: Any, of_keys: Any, sums: Any) -> None:
        sums[0][...] += dot(of_keys[0][...], _pull_back(tile, of_queries, of_keys)[1])

    results, sums = [_like(of_queries[0])], [(of_queries[0].shape[2], 0.0)]
    return walk.run(
        "attention_dq", visit, _round, of_queries, of_keys, results=results, sums=sums, matmuls=3
    )[0]


def key_and_value_gradients(
    walk: Walk, of_queries: list[jax.Array], of_keys: list[jax.Array]
) -> list[jax.Array]:
    def visit(tile: Tile, of_queries: Any, of_keys: Any, sums: Any) -> None:
        weights, d_qk = _pull_back(tile, of_queries, of_keys)
        sums[0][...] += dot(of_queries[0][...], d_qk, (1, 1))
        sums[1][...] += dot(of_queries[1][...], tile.thinned(weights).astype(d_qk.dtype), (1, 1))

    results, sums = list(map(_like, of_keys)), [(of_keys[0].shape[2], 0.0)] * 2
    return walk.run(
        "attention_dkv", visit, _round, of_queries, of_keys, results=results, sums=sums, matmuls=4
    )
