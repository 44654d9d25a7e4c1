"""The `"mosaic_gpu"` backend: pads shapes to what the kernels take, and joins their passes."""

import dataclasses
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.layout import Layout, with_layout_constraint

from shunter.layers.ops.attention import blind_rows
from shunter.layers.ops.attention.masking import Masks, Settings, may_hide_whole_rows
from shunter.layers.ops.attention.mosaic_gpu import backward, query_gradient, scores
from shunter.layers.ops.attention.mosaic_gpu.forward import attend
from shunter.layers.ops.attention.mosaic_gpu.hopper import PANEL, interpreted
from shunter.layers.ops.attention.mosaic_gpu.tilings import Tiling, candidates

_MAX_HEAD_SIZE = 256
_COLUMNS_IN_REGISTERS = 128
_TMA_ROWS = 8
_INTERPRETER_THREADS = 8
_SHORT_SEQUENCE = 1024


def supports(query: Any, key: Any, value: Any, bias: Any, *masks: Any, settings: Settings) -> str | None:
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it takes bfloat16 and float16, not {query.dtype}"
    if bias is not None:
        return "it takes no bias"
    if query.shape[-1] > _MAX_HEAD_SIZE:
        return f"it takes head sizes up to {_MAX_HEAD_SIZE}, not {query.shape[-1]}"
    if 0 in query.shape or 0 in key.shape:
        return "it takes no empty arrays"
    if settings.soft_cap is None and settings.scale <= 0:
        return f"it takes a positive scale, not {settings.scale}"
    if interpreted() and (threads := _cpu_threads()) < _INTERPRETER_THREADS:
        return (
            f"its interpreter would hang on XLA's {threads} CPU threads; "
            f"set PJRT_NPROC={_INTERPRETER_THREADS} before JAX starts"
        )
    return None


def _cpu_threads() -> int:
    """The size of XLA's thread pool, in which each interpreted warpgroup blocks at its barriers."""
    named = os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or ""
    return max(int(named) if named.isdigit() else len(os.sched_getaffinity(0)), jax.local_device_count())


def tilings(query: Any, key: Any, value: Any, bias: None, *masks: Any, settings: Settings) -> list[Tiling]:
    short_tasks = query.shape[1] <= _SHORT_SEQUENCE or Masks(*masks).query_segments is not None
    size = pl.cdiv(query.shape[-1], PANEL) * PANEL
    capped, bounded = settings.soft_cap is not None, scores.are_bounded(settings, query.dtype)
    return candidates(size, short_tasks=short_tasks, capped=capped, bounded=bounded)


def _blocks() -> int:
    """One block for each multiprocessor. The interpreter gets one, having no atomics to share dQ by."""
    if interpreted():
        return 1
    return getattr(jax.sharding.get_abstract_mesh().abstract_device, "num_cores", None) or getattr(
        jax.local_devices()[0], "core_count", 132
    )


def _pad(x: jax.Array) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % _TMA_ROWS), (0, 0), (0, -x.shape[3] % PANEL)))


def _pad_heads(x: jax.Array) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % PANEL)))


def _unpad(x: jax.Array, like: jax.Array) -> jax.Array:
    return x[:, : like.shape[1], :, : like.shape[3]]


def _forward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: None,
    *masks: Any,
    settings: Settings,
    tiling: Tiling,
) -> tuple[jax.Array, tuple[Any, ...]]:
    lengths = query.shape[1], key.shape[1]
    some_are_blind = may_hide_whole_rows(Masks(*masks), settings.band, *lengths)
    out, lse = attend(
        _pad(query),
        _pad(key),
        _pad(value),
        _pad_heads(blind_rows.value_mean(value)) if some_are_blind else None,
        Masks(*masks),
        lengths=lengths,
        settings=settings,
        tiling=tiling.forward,
        blocks=_blocks(),
    )
    out = _unpad(out, query)
    return out, (query, key, value, out, lse, *masks)


def _backward(residuals: tuple[Any, ...], cotangent: jax.Array, *, settings: Settings, tiling: Tiling) -> Any:
    query, key, value, out, lse, *rest = residuals
    masks, lengths = Masks(*rest), (query.shape[1], key.shape[1])
    delta = jnp.sum(out.astype(jnp.float32) * cotangent, -1).mT / scores.dropout_gain(settings)
    operands = _pad(query), _pad(key), _pad(value), _pad(cotangent), lse, delta
    size = operands[0].shape[-1]

    value_offset = None
    if may_hide_whole_rows(masks, settings.band, *lengths):
        value_offset = _pad_heads(blind_rows.value_gradient(cotangent, lse == scores.SEES_NOTHING, value))

    by_key = tiling.backward
    if settings.deterministic_gradient:
        by_key = dataclasses.replace(by_key, fuse_query_gradient=False)
    shared: dict[str, Any] = {"lengths": lengths, "settings": settings, "blocks": _blocks()}
    spans = [
        range(size)[start : start + _COLUMNS_IN_REGISTERS] for start in range(0, size, _COLUMNS_IN_REGISTERS)
    ]
    (dq, *_), dk, dv = zip(
        *(
            backward.differentiate(*operands, value_offset, masks, columns=span, tiling=by_key, **shared)
            for span in spans
        ),
        strict=True,
    )
    if dq is None:
        dq = query_gradient.differentiate(*operands, masks, tiling=tiling.query_gradient, **shared)
    # Left to itself, XLA also writes a transposed copy for the weight gradient, at a quarter of the speed.
    dq = with_layout_constraint(dq, Layout((0, 1, 2, 3)))
    gradients = _unpad(dq, query), _unpad(jnp.concatenate(dk, -1), key), _unpad(jnp.concatenate(dv, -1), key)
    return *gradients, None, *(None for _ in masks)


def forward(*operands: Any, settings: Settings, tiling: Tiling) -> jax.Array:
    return _forward(*operands, settings=settings, tiling=tiling)[0]


vjp = (_forward, _backward)
