"""The public function: checks its arguments, and brings them to the kernel's one form."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from shunter.layers.ops.attention import context
from shunter.layers.ops.attention.masking import Band, Masks, Settings, dropout_noise

# Under these a GPU rounds the operands of a float32 matmul to TensorFloat-32.
_ROUNDING_PRECISIONS = (None, "default", "bfloat16", "tensorfloat32")


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    segment_ids: ArrayLike | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    broadcast_dropout: bool = False,
    deterministic_gradient: bool = False,
    context_axis: str | tuple[str, ...] | None = None,
    dtype: DTypeLike | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention`, with packed documents, a soft cap, sinks and dropout.

    The kernels are FlashAttention: the matrix of scores is never stored.
    A fully masked row gets the mean of the values, as in `jax.nn`; dropout leaves that row alone.
    A sequence that is split over devices stays split, with all-to-alls (Ulysses) or ring attention.

    Args:
        query: `[batch, queries, heads, size]`. The batch dimension may be left out of all three.
        key: `[batch, keys, key_heads, size]`, where `key_heads` divides `heads`. Fewer key heads make it GQA.
        value: Shaped like `key`.
        bias: Added to the scaled scores. It broadcasts to `[batch, heads, queries, keys]`.
        mask: Boolean, true where a query may see a key. It broadcasts like `bias`.
        scale: Multiplies the scores. The default is `size ** -0.5`.
        is_causal: Query `i` sees keys `0` to `i`.
        query_seq_lengths: `[batch]`. Queries past the length give zeros.
        key_value_seq_lengths: `[batch]`. Keys past the length are hidden.
        local_window_size: How far a query sees to the `(left, right)`, or one number for both.
        segment_ids: Integers, `[batch, length]`. A query sees only the keys that have its id.
        soft_cap: Turns each score `s`, bias included, into `soft_cap * tanh(s / soft_cap)`.
        sinks: `[heads]`. One more score in each query's softmax, which has no value and no cap.
        dropout_rate: The share of weights to drop. One key gives one mask, on every backend and mesh.
        dropout_rng: A PRNG key, needed if `dropout_rate` is not 0.
        broadcast_dropout: Shares one dropout mask among batch and heads, as Flax does by default.
        deterministic_gradient: Makes gradients bit-equal from run to run on a GPU, at some cost in speed.
        context_axis: Inside `shard_map`, the axis along which `query`, `key`, `value` and `segment_ids` are
            pieces of one sequence. The other arguments then describe the whole sequence. `()` says that each
            device holds whole sequences. In a `shard_map` over the axis `context`, one of the two is needed.
        dtype: The dtype to compute in. The default is the query's.
        implementation: A backend's name. One that cannot serve these arguments raises.
        return_residual: Also returns the logsumexp of each query's scores, its sink included.

    Returns:
        An array shaped like `query`. With `return_residual`, also the logsumexp, `[batch, queries, heads]`,
        which is at least float32 and has a gradient.

    Example:
        >>> q = jnp.ones((1, 4, 2, 8))
        >>> v = jnp.arange(4.0)[None, :, None, None] * jnp.ones((1, 4, 1, 8))
        >>> out = attention(q, v * 0, v, is_causal=True, segment_ids=jnp.array([[0, 0, 1, 1]]))
        >>> out[0, :, 0, 0].tolist()
        [0.0, 0.5, 2.0, 2.5]
    """
    shape, dtype = jnp.shape(query), jnp.result_type(query if dtype is None else dtype)
    q, k, v = (
        _four_dimensional(x, name).astype(dtype)
        for name, x in {"query": query, "key": key, "value": value}.items()
    )
    _check_shapes(q, k, v)
    pieces = context.Pieces.along(context_axis)
    scores = (q.shape[0], q.shape[2], q.shape[1] * pieces.count, k.shape[1] * pieces.count)
    if soft_cap is not None and not 0 < soft_cap < math.inf:
        raise ValueError(f"soft_cap must be positive and finite, not {soft_cap}. Pass None for no cap.")
    if scale is not None and jnp.ndim(scale):
        raise ValueError(
            f"scale must be one number, not an array of shape {jnp.shape(scale)}. "
            "For a scale for each head, multiply the query by it."
        )
    if isinstance(scale, jax.core.Tracer):  # A learnt temperature: kernels take only a constant.
        q, scale = (q.astype(jnp.promote_types(dtype, jnp.float32)) * scale).astype(dtype), 1.0

    dense = _over_scores(mask, scores, "mask")
    if dense is not None and dense.dtype != bool:
        raise ValueError(
            f"mask must be boolean, not {dense.dtype}. Pass `mask != 0`, or an additive mask as `bias`."
        )
    segments = _segments(pieces.joined(segment_ids), scores)
    masks = Masks(
        dense,
        _lengths(query_seq_lengths, scores[0], "query_seq_lengths"),
        _lengths(key_value_seq_lengths, scores[0], "key_value_seq_lengths"),
        segments,
        segments,
        *dropout_noise(dropout_rate, dropout_rng, broadcast_dropout, scores),
    )
    precision = jax.config.jax_default_matmul_precision
    settings = Settings(
        scale=q.shape[3] ** -0.5 if scale is None else float(scale),  # type: ignore[arg-type]
        band=Band.of(bool(is_causal), _window(local_window_size), *scores[2:]),
        soft_cap=None if soft_cap is None else float(soft_cap),
        dropout_rate=0.0 if dropout_rate == 1 else float(dropout_rate),
        deterministic_gradient=deterministic_gradient,
        return_residual=bool(return_residual),
        precision=None if dtype != jnp.float32 or precision in _ROUNDING_PRECISIONS else precision,
    )
    if context_axis is None:
        by_position = is_causal or local_window_size is not None or query_seq_lengths is not None
        context.require_whole(k, v, *[q] * by_position)
    operands = (q, k, v, _over_scores(bias, scores, "bias"), _sinks(sinks, scores[1]), *masks)
    out, lse = context.attend(operands, pieces, settings=settings, implementation=implementation)
    if masks.query_lengths is not None:
        out = out * (pieces.positions(q.shape[1]) < masks.query_lengths[:, None])[..., None, None]
    if dropout_rate == 1:
        out = out * 0
    added = (0,) * (4 - len(shape))
    return out[added] if lse is None else (out[added], lse[added])


def _four_dimensional(x: ArrayLike, name: str) -> jax.Array:
    x = jnp.asarray(x)
    if x.ndim > 4:
        raise ValueError(
            f"{name} has shape {x.shape}, but at most 4 dimensions fit. Merge the leading ones, or use vmap."
        )
    return jnp.expand_dims(x, range(4 - x.ndim))


def _check_shapes(query: jax.Array, key: jax.Array, value: jax.Array) -> None:
    if not jnp.issubdtype(query.dtype, jnp.floating):
        raise ValueError(f"Attention computes in floating point, not {query.dtype}. Pass a floating `dtype`.")
    if key.shape != value.shape:
        raise ValueError(f"key and value must have one shape, not {key.shape} and {value.shape}.")
    if (query.shape[0], query.shape[3]) != (key.shape[0], key.shape[3]):
        raise ValueError(
            f"query {query.shape} and key {key.shape} must agree in batch and size. "
            "Both are [batch, length, heads, size]."
        )
    if key.shape[2] == 0 or query.shape[2] % key.shape[2]:
        raise ValueError(
            f"The {query.shape[2]} query heads must be a multiple of the {key.shape[2]} key heads."
        )


def _over_scores(x: ArrayLike | None, scores: tuple[int, ...], name: str) -> jax.Array | None:
    if x is None:
        return None
    x = _four_dimensional(x, name)
    if any(size not in (1, wanted) for size, wanted in zip(x.shape, scores, strict=True)):
        raise ValueError(
            f"{name} has shape {x.shape}, which does not broadcast to "
            f"[batch, heads, queries, keys] = {scores}."
        )
    return x


def _sinks(sinks: ArrayLike | None, heads: int) -> jax.Array | None:
    if sinks is None:
        return None
    if jnp.shape(sinks) != (heads,):
        raise ValueError(
            f"sinks must have one score for each head, shape ({heads},), not {jnp.shape(sinks)}."
        )
    return jnp.asarray(sinks, jnp.promote_types(jnp.result_type(sinks), jnp.float32))


def _integers(x: ArrayLike, name: str) -> jax.Array:
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise ValueError(f"{name} must hold integers, not {x.dtype}.")
    return x.astype(jnp.int32)


def _lengths(lengths: ArrayLike | None, batch: int, name: str) -> jax.Array | None:
    if lengths is None:
        return None
    lengths = _integers(lengths, name)
    if lengths.shape != (batch,):
        raise ValueError(
            f"{name} must have one length for each sequence, shape ({batch},), not {lengths.shape}."
        )
    return lengths


def _segments(ids: ArrayLike | None, scores: tuple[int, ...]) -> jax.Array | None:
    if ids is None:
        return None
    batch, _, queries, keys = scores
    if queries != keys:
        raise ValueError(
            f"segment_ids needs as many queries as keys, not {queries} and {keys}. Pass a mask instead."
        )
    ids = jnp.atleast_2d(_integers(ids, "segment_ids"))
    if ids.shape not in ((batch, keys), (1, keys)):
        raise ValueError(f"segment_ids must be [batch, length] = {(batch, keys)}, not {ids.shape}.")
    return ids if ids.shape[0] == batch else jnp.broadcast_to(ids, (batch, keys))


def _window(size: int | tuple[int, int] | None) -> tuple[int, int] | None:
    if size is None:
        return None
    left, right = size if isinstance(size, tuple | list) else (size, size)
    return operator.index(left), operator.index(right)
