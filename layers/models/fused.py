"""The rules that put the plain model on fused kernels."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import shunter
from shunter import ops
from shunter.layers.models.layout import current_axes, is_split, rows_on_mesh, shards
from shunter.layers.models.model import (
    IGNORED_LABEL,
    MLP,
    AddAndNorm,
    Attention,
    HeadLoss,
    Rotation,
    Vocabulary,
)
from shunter.layers.modules.nnx import parts_fallback_reason
from shunter.runtime.records import stock_path


def _overrides(module: Any, kind: type, *methods: str) -> bool:
    """Whether a user's class has its own version of a method that the fused path would go around."""
    return any(getattr(type(module), name, None) is not getattr(kind, name) for name in methods)


def embed(vocabulary: Vocabulary, tokens: jax.Array) -> jax.Array:
    if _overrides(vocabulary, Vocabulary, "table"):
        return Vocabulary.__call__(vocabulary, tokens)
    if is_split():
        return rows_on_mesh(vocabulary.table(), tokens)
    # Taking rows before the cast lets their gradient be added straight into the head's, in float32.
    return jnp.take(vocabulary.embedding[...], tokens, axis=0).astype(vocabulary.dtype)


def _layout(**projection: str) -> contextlib.AbstractContextManager[Any]:
    """Tells the ops how their operands are split, so that they need nothing but `shard_map`."""
    axes = current_axes() | {dimension: (axis,) for dimension, axis in projection.items() if shards(axis) > 1}
    axes = {dimension: names for dimension, names in axes.items() if names}
    return shunter.options(axes=axes) if axes else contextlib.nullcontext()


def add_and_norm(norm: AddAndNorm, stream: jax.Array, update: jax.Array | None) -> Any:
    with _layout():
        if update is None:
            return ops.rms_norm(stream, norm.scale[...], epsilon=norm.epsilon), stream
        return ops.rms_norm(update, norm.scale[...], epsilon=norm.epsilon, residual=stream)


def _turned_heads(
    attention: Attention, x: jax.Array, rotation: Rotation, quantize: str | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    adapted = parts_fallback_reason(attention, "q_proj", "k_proj", "v_proj") or _overrides(
        attention, Attention, "heads"
    )
    # Side by side, the three kernels would no longer be split by head.
    if shards("tensor") > 1 or adapted:
        query, key, value = attention.heads(x)
        return ops.rotary(query, *rotation), ops.rotary(key, *rotation), value
    # One matmul each way, where three would need their gradients of x added up.
    kernels = [linear.kernel[...] for linear in projections]
    fused = ops.linear(x, jnp.concatenate(kernels, 1), quantize=quantize)
    heads = fused.reshape(*x.shape[:2], -1, attention.head_dim)
    return ops.rotary(heads, *rotation, key_heads=kernels[1].shape[1] // attention.head_dim)


def attend(
    attention: Attention,
    x: jax.Array,
    rotation: Rotation,
    segment_ids: jax.Array | None,
    *,
    quantize: str | None = None,
) -> jax.Array:
    with _layout(out="tensor"):
        query, key, value = _turned_heads(attention, x, rotation, quantize)
    with _layout():
        attended = ops.attention(query, key, value, is_causal=True, segment_ids=segment_ids)
    with _layout(**{"in": "tensor"}):
        return attention.output(attended)


def gated_mlp(mlp: MLP, x: jax.Array, *, quantize: str | None = None) -> jax.Array:
    kernels = (linear.kernel[...] for linear in (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
    with _layout():
        return ops.gated_mlp(x, *kernels, quantize=quantize)


gated_mlp.refusal = lambda mlp: parts_fallback_reason(mlp, "gate_proj", "up_proj", "down_proj")  # type: ignore[attr-defined]


def head_loss(
    loss: HeadLoss,
    hidden: jax.Array,
    head: Vocabulary,
    labels: jax.Array,
    reduction: str,
    *,
    quantize: str | None = None,
) -> Any:
    if _overrides(head, Vocabulary, "table", "logits"):
        with stock_path("linear_cross_entropy", "the head has a `table` or `logits` of its own"):
            return HeadLoss.__call__(loss, hidden, head, labels, reduction)
    with _layout():
        return ops.linear_cross_entropy(
            hidden,
            head.embedding[...],
            labels,
            ignore_index=IGNORED_LABEL,
            reduction=reduction,
            quantize=quantize,
        )


RULES: dict[type, Callable[..., Any]] = {
    Vocabulary: embed,
    AddAndNorm: add_and_norm,
    Attention: attend,
    MLP: gated_mlp,
    HeadLoss: head_loss,
}
