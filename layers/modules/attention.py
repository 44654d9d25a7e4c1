"""Serves Flax's attention functions with `ops.attention`."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen, nnx
from flax.linen import dtypes as linen_dtypes
from flax.nnx.nn import dtypes as nnx_dtypes

from shunter import ops
from shunter.layers.modules import fallback_reasons
from shunter.runtime import options
from shunter.runtime.intercept import interceptors
from shunter.runtime.records import stock_path

type AttentionFn = Callable[..., jax.Array]


def nnx_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: nnx.Module | None = None,
    promote_dtype: Callable[..., Any] = nnx_dtypes.promote_dtype,
    is_causal: bool = False,
) -> jax.Array:
    """`flax.nnx.dot_product_attention` on `ops.attention`. It fits `attention_fn=`.

    Dropout has Flax's distribution, and not its bits. With `is_causal`, one query among several keys is
    a step of decoding: it sees the keys that `mask` and `bias` leave, where Flax's sees only the first.
    """
    if is_causal and _shape(query)[-3:-2] == (1,) and _shape(key)[-3:-2] > (1,):
        if mask is None and bias is None:
            raise ValueError(
                f"is_causal=True puts the one query at the first of {key.shape[-3]} keys, so it would see no "
                "other. To decode, pass is_causal=False, with a mask if the cache has empty places."
            )
        is_causal = False
    q, k, v = promote_dtype((query, key, value), dtype=dtype)
    call = _Call(q, k, v, bias, mask, 0.0 if deterministic else dropout_rate, dropout_rng)
    if reason := call.fallback_reason(precision, module):
        with stock_path("attention", reason):
            return nnx.dot_product_attention(
                query, key, value, bias, mask, broadcast_dropout, dropout_rng, dropout_rate, deterministic,
                dtype, precision, module, promote_dtype, is_causal,
            )  # fmt: skip
    return call.attend(is_causal, broadcast_dropout)


def linen_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: linen.Module | None = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., jax.Array] | None = None,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
) -> jax.Array:
    """`flax.linen.dot_product_attention` on `ops.attention`. It fits `attention_fn=`.

    Dropout has Flax's distribution, and not its bits.
    """
    # Linen passes only the arguments that a signature names, so each has to be spelt out above.
    q, k, v = linen_dtypes.promote_dtype(query, key, value, dtype=dtype)
    call = _Call(q, k, v, bias, mask, 0.0 if deterministic else dropout_rate, dropout_rng)
    einsums = einsum_dot_general, qk_attn_weights_einsum, attn_weights_value_einsum
    reason = call.fallback_reason(precision, module)
    if reason := reason or ("it has an einsum of its own" if any(einsums) else None):
        with stock_path("attention", reason):
            return linen.dot_product_attention(
                query, key, value, bias, mask, broadcast_dropout, dropout_rng, dropout_rate, deterministic,
                dtype, precision, module, force_fp32_for_softmax, *einsums,
            )  # fmt: skip
    attended = call.attend(False, broadcast_dropout)
    # Every backend takes the softmax in float32. Flax's option also leaves the result in it.
    return attended.astype(jnp.float32) if force_fp32_for_softmax else attended


def _rotary_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    rope: Any,
    input_positions: Any = None,
    cache_index: jax.Array | None = None,
    **kwargs: Any,
) -> jax.Array:
    """`cache_index` is the position of the one query, which Flax would turn as if it were the first."""
    if input_positions is not None:  # Flax 0.12 raises at these, so there is no result to match yet.
        with stock_path("attention", "Flax's rotary attention was given input_positions"):
            return nnx.dot_product_attention_with_rope(
                query, key, value, rope=rope, input_positions=input_positions, **kwargs
            )
    rotate_heads = jax.vmap(rope, in_axes=(-2, None), out_axes=-2)
    positions = None if cache_index is None else cache_index.astype(jnp.float32)[None]
    return nnx_attention(rotate_heads(query, positions), rotate_heads(key, None), value, **kwargs)


_FUSED: tuple[tuple[AttentionFn, AttentionFn], ...] = (
    (nnx.dot_product_attention, nnx_attention),
    (nnx.dot_product_attention_with_rope, _rotary_attention),
    (linen.dot_product_attention, linen_attention),
)


def fused(attention_fn: AttentionFn) -> AttentionFn | None:
    """Our equivalent of one of Flax's attention functions, or of a `partial` of one. Otherwise `None`."""
    if isinstance(attention_fn, functools.partial):
        inner = fused(attention_fn.func)
        return inner and functools.partial(inner, *attention_fn.args, **attention_fn.keywords)
    return next((ours for stock, ours in _FUSED if attention_fn is stock or attention_fn is ours), None)


def is_rotary(attention_fn: AttentionFn) -> bool:
    return getattr(fused(attention_fn), "func", None) is _rotary_attention


def intercepted() -> str | None:
    """Why Flax's code has to run, unless the user has named a backend for attention all the same."""
    named = dict(options.current().implementations).get("attention", "xla")
    return interceptors.reason() if named == "xla" else None


def unknown_function(module: Any) -> str | None:
    """Why the module's `attention_fn` has to be left as it is, if it has."""
    if fused(module.attention_fn):
        return None
    function = getattr(module.attention_fn, "func", module.attention_fn)
    return f"its attention_fn, {getattr(function, '__name__', type(function).__name__)}, is not one of Flax's"


def fallback_reason(module: Any) -> str | None:
    """Why no call of this module can use a kernel, if its settings alone say so."""
    return unknown_function(module) or fallback_reasons.of_precision(module.precision)


def _shape(x: jax.Array | None) -> tuple[int, ...]:
    return () if x is None else jnp.shape(x)


class _Call(NamedTuple):
    """What the two of Flax's functions have in common."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None
    mask: jax.Array | None
    dropout_rate: float
    dropout_rng: jax.Array | None

    def fallback_reason(self, precision: Any, module: Any) -> str | None:
        """Mistaken arguments are refused too, so that the error that the user gets is Flax's own."""
        query, key, value, bias, mask, dropout_rate, dropout_rng = self
        if module is not None:
            return "sowing the weights needs the whole score matrix"
        if not isinstance(dropout_rate, int | float) or not 0 <= dropout_rate < 1:
            return "the dropout rate is not a constant in [0, 1)"
        if dropout_rate and dropout_rng is None:
            return "dropout has no key"
        if not (
            query.ndim == key.ndim >= 3
            and key.shape == value.shape
            and query.size
            and key.size
            and (query.shape[:-3], query.shape[-1]) == (key.shape[:-3], key.shape[-1])
            and query.shape[-2] % key.shape[-2] == 0
        ):
            return f"no kernel takes queries {query.shape}, keys {key.shape} and values {value.shape}"
        scores = (*query.shape[:-3], query.shape[-2], query.shape[-3], key.shape[-3])
        for name, shape in (("bias", _shape(bias)), ("mask", _shape(mask))):
            if len(shape) > len(scores) or any(
                n not in (1, m) for n, m in zip(shape[::-1], scores[::-1], strict=False)
            ):
                return f"the {name}, {shape}, does not broadcast to the scores, {scores}"
        return (
            intercepted()
            or fallback_reasons.of_precision(precision)
            or fallback_reasons.of_dtype(query.dtype)
            or fallback_reasons.of_merging(query, range(1, query.ndim - 3))
        )

    def attend(self, is_causal: bool, broadcast_dropout: bool) -> jax.Array:
        query, key, value, bias, mask, dropout_rate, dropout_rng = self
        batch = query.shape[:-3]

        def with_one_batch_axis(x: jax.Array) -> jax.Array:
            x = jnp.expand_dims(x, range(query.ndim - jnp.ndim(x)))
            if math.prod(x.shape[:-3]) > 1:
                x = jnp.broadcast_to(x, batch + x.shape[-3:])
            return x.reshape(-1, *x.shape[-3:])

        attended = ops.attention(
            with_one_batch_axis(query),
            with_one_batch_axis(key),
            with_one_batch_axis(value),
            bias=None if bias is None else with_one_batch_axis(bias),
            mask=None if mask is None else with_one_batch_axis(jnp.asarray(mask, bool)),
            is_causal=is_causal,
            dropout_rate=dropout_rate,
            dropout_rng=dropout_rng if dropout_rate else None,
            broadcast_dropout=broadcast_dropout,
        )
        return attended.reshape(query.shape)
