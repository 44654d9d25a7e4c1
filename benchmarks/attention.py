"""Our attention kernels, both passes, against cuDNN."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness import Row, check, race
from shunter import ops

# Batch, length, heads, key heads and head size.
_SHAPES = ((4, 4096, 32, 8, 64), (2, 8192, 32, 8, 128))
_DOCUMENTS = 8

_ours = functools.partial(ops.attention, is_causal=True, implementation="mosaic_gpu")
_cudnn = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")


def _both_passes(
    fn: Callable[..., jax.Array], arrays: list[jax.Array], *sinks: jax.Array, **masks: jax.Array
) -> Callable[[], Any]:
    @jax.jit
    def run(arrays: list[jax.Array], sinks: dict[str, jax.Array], masks: dict[str, jax.Array]) -> Any:
        out, pull_back = jax.vjp(lambda qkv, sinks: fn(*qkv, **sinks, **masks), arrays[:3], sinks)
        return out, *pull_back(arrays[3])

    return functools.partial(run, arrays, dict(zip(["sinks"], sinks, strict=False)), masks)


def _arrays(batch: int, length: int, heads: int, key_heads: int, size: int, dtype: Any) -> list[jax.Array]:
    return [
        jax.random.normal(jax.random.key(seed), (batch, length, count, size), dtype)
        for seed, count in enumerate((heads, key_heads, key_heads, heads))
    ]


def _rows(batch: int, length: int, heads: int, key_heads: int, size: int) -> Iterator[Row]:
    arrays = _arrays(batch, length, heads, key_heads, size, jnp.bfloat16)
    ids = jnp.broadcast_to(jnp.arange(length) * _DOCUMENTS // length, (batch, length))
    mask = ids[:, None, :, None] == ids[:, None, None, :]
    calls = {
        "cudnn": _both_passes(_cudnn, arrays),
        "causal": _both_passes(_ours, arrays),
        "deterministic": _both_passes(functools.partial(_ours, deterministic_gradient=True), arrays),
        # So high a cap changes scores of this size by less than their rounding, so cuDNN can check it.
        "capped": _both_passes(functools.partial(_ours, soft_cap=50.0), arrays),
        "cudnn, masked": _both_passes(_cudnn, arrays, mask=mask),
        "packed": _both_passes(_ours, arrays, segment_ids=ids),
        "masked": _both_passes(_ours, arrays, mask=mask),
    }
    # So low a sink takes no weight to speak of, so cuDNN can check it too.
    calls["sinks"] = _both_passes(_ours, arrays, jnp.full(heads, -10.0))
    for name, call in calls.items():
        check(
            call()[:2],
            calls["cudnn, masked" if name in ("packed", "masked", "cudnn, masked") else "cudnn"]()[:2],
            1e-2,
        )
    times = race(calls, rounds=15)
    # Two matmuls forward and five backward, over half of the scores.
    flops = 7 * batch * heads * length**2 * size

    def row(label: str, ours: str, peer: str, peer_name: str, target: float | None, share: float = 1) -> Row:
        name = f"Attention, head size {size}, {label}"
        return Row(name, times[ours], times[peer], peer_name, target=target, flops=flops * share)

    yield row("causal", "causal", "cudnn", "cuDNN", 1.15)
    yield row("causal, deterministic", "deterministic", "cudnn", "cuDNN", None)
    yield row(
        "8 documents by segment ids", "packed", "cudnn, masked", "cuDNN with a mask", 6.0, 1 / _DOCUMENTS
    )
    yield row("8 documents by a mask", "masked", "cudnn, masked", "cuDNN with a mask", None, 1 / _DOCUMENTS)
    yield row("soft cap", "capped", "causal", "itself with no cap", 0.8)
    yield row("sinks", "sinks", "causal", "itself with none", 0.95)


def _against(
    name: str,
    peer: Callable[..., Any],
    peer_name: str,
    arrays: list[jax.Array],
    target: float,
    **options: Any,
) -> Row:
    ours, theirs = (_both_passes(functools.partial(fn, **options), arrays) for fn in (_ours, peer))
    check(ours(), theirs(), 1e-2)
    times = race({"ours": ours, "peer": theirs}, rounds=15)
    return Row(f"Attention, {name}", times["ours"], times["peer"], peer_name, target=target)


def run() -> Iterator[Row]:
    for shape in _SHAPES:
        yield from _rows(*shape)
    yield _against("head size 256, causal", _cudnn, "cuDNN", _arrays(2, 8192, 8, 4, 256, jnp.bfloat16), 1.0)
    arrays, window = _arrays(*_SHAPES[1], jnp.bfloat16), (1023, 0)
    yield _against("head size 128, window 1024", _cudnn, "cuDNN", arrays, 1.0, local_window_size=window)
    plain = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="xla")
    yield _against("float32, length 2048", plain, "XLA", _arrays(4, 2048, 16, 16, 64, jnp.float32), 2.0)
