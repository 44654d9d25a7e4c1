"""The Mosaic TPU kernels at the reference step's sizes, both passes, against XLA."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import shunter
from benchmarks.harness import Row, check, race
from shunter import ops

PLATFORMS = ("tpu",)

_DOCUMENTS = 8


def _normal(seed: int, *shape: int, dtype: Any = jnp.bfloat16, scale: float = 1.0) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype) * scale


def _row(name: str, op: Callable[..., Any], *args: jax.Array, **work: Any) -> Row:
    @functools.partial(jax.jit, static_argnums=0)
    def both_passes(implementation: str, *args: jax.Array) -> Any:
        out, pull_back = jax.vjp(functools.partial(op, implementation=implementation), *args)
        # In a model, other layers lie between the passes and keep XLA from fusing one into the other.
        return out, pull_back(jax.lax.optimization_barrier(jax.tree.map(jnp.cos, out)))

    ours, peer = (functools.partial(both_passes, backend, *args) for backend in ("mosaic_tpu", "xla"))
    check(ours(), peer(), 2e-2)
    times = race({"ours": ours, "peer": peer})
    return Row(f"{name}, on a TPU", times["ours"], times["peer"], "XLA", **work)


def run(preset: str = "llama-1b", batch: int = 4, length: int = 4096) -> Iterator[Row]:
    config, tokens = shunter.LlamaConfig.preset(preset), batch * length
    features, hidden, vocabulary = config.features, config.hidden_features, config.vocab_size
    x = _normal(0, batch, length, features)

    heads = enumerate((config.heads, config.kv_heads, config.kv_heads))
    qkv = [_normal(seed, batch, length, count, config.head_dim) for seed, count in heads]
    causal, flops = functools.partial(ops.attention, is_causal=True), 7 * length * qkv[0].size
    yield _row("Attention, causal", causal, *qkv, flops=flops)
    packed = functools.partial(causal, segment_ids=jnp.arange(length) * _DOCUMENTS // length)
    yield _row(f"Attention, {_DOCUMENTS} documents", packed, *qkv, flops=flops / _DOCUMENTS)

    def rms_norm(x: jax.Array, scale: jax.Array, residual: jax.Array, implementation: str) -> Any:
        return ops.rms_norm(x, scale, residual=residual, implementation=implementation)

    scale = _normal(1, features, dtype=jnp.float32)
    yield _row("RMSNorm with residual", rms_norm, x, scale, _normal(2, *x.shape), bytes_moved=8 * x.nbytes)

    shapes = enumerate([(features, hidden), (features, hidden), (hidden, features)])
    weights = (_normal(seed, *shape, scale=0.02) for seed, shape in shapes)
    yield _row("Gated MLP", ops.gated_mlp, x, *weights, flops=18 * tokens * features * hidden)

    labels = jax.random.randint(jax.random.key(1), (batch, length), 0, vocabulary)
    table = _normal(2, vocabulary, features, dtype=jnp.float32, scale=0.02)
    loss = functools.partial(ops.linear_cross_entropy, labels=labels)
    yield _row("Head and loss with gradients", loss, x, table, flops=6 * tokens * features * vocabulary)
