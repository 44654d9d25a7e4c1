"""The defaults of the norms, RoPE, the gated MLP and the loss against XLA, both passes, over many shapes."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks import contests
from benchmarks.contests import Contest, normal
from benchmarks.harness import Row
from shunter import ops

_LAYERS = 8
_NORMS = [
    (4096, 576), (4096, 1024), (16384, 768), (16384, 1152), (8192, 4096), (2048, 5120),
    (131072, 128), (262144, 64), (16384, 1001),
]  # fmt: skip
_ROTARY = [
    (2, 2048, 16, 128), (4, 4096, 32, 64), (2, 4096, 4, 256), (8, 2048, 32, 80), (4, 4096, 32, 96),
    (8, 512, 3, 64),
]  # fmt: skip
_MLPS = [
    (4096, 1024, 3072), (8192, 1152, 6912), (16384, 576, 1536), (8192, 2048, 6144),
    (2048, 4096, 14336), (8192, 3584, 18944), (5000, 1536, 8960), (1280, 2048, 8192), (8192, 512, 1536),
]  # fmt: skip
_LOSSES = [
    (4096, 576, 49152), (4096, 1024, 151936), (8192, 768, 50257), (2048, 4096, 32000),
    (2048, 1152, 262144), (512, 2048, 128256), (16384, 512, 1024),
]  # fmt: skip


def _norm_arguments(rows: int, features: int, vectors: int, key: jax.Array) -> list[jax.Array]:
    return [
        *normal(key, (rows, features)),
        *(1 + x / 8 for x in normal(key, *[(features,)] * vectors, dtype=jnp.float32)),
    ]


def _rotary_arguments(shape: tuple[int, ...], key: jax.Array) -> list[jax.Array]:
    (angles,) = normal(key, (shape[1], shape[3] // 2), dtype=jnp.float32)
    return [*normal(key, shape), jnp.cos(angles), jnp.sin(angles)]


def _mlp_arguments(tokens: int, features: int, hidden: int, key: jax.Array) -> list[jax.Array]:
    x, *weights = normal(key, (tokens, features), (features, hidden), (features, hidden), (hidden, features))
    return [x, *(weight * len(weight) ** -0.5 for weight in weights)]


def _loss_arguments(tokens: int, features: int, vocabulary: int, key: jax.Array) -> list[jax.Array]:
    hidden, table = normal(key, (tokens, features), (vocabulary, features))
    return [hidden, table.astype(jnp.float32) * 0.02, jax.random.randint(key, (tokens,), 0, vocabulary)]


def _plain_mlp(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def _plain_loss(hidden: jax.Array, table: jax.Array, labels: jax.Array) -> jax.Array:
    logits = (hidden @ table.astype(hidden.dtype).T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _layers(op: Callable[..., Any], x: jax.Array, *rest: jax.Array) -> jax.Array:
    """One small op takes less time than a call from Python, so several are timed together."""
    for _ in range(_LAYERS):
        x = jax.lax.optimization_barrier(op(x, *rest))
    return x


def _contest(
    op: Callable[..., Any], shape: tuple[int, ...], arguments: Any, trained: int, peer: Any = None
) -> Contest:
    name = f"{op.__name__}, {' × '.join(map(str, shape))}"
    if peer is not None:
        return Contest(name, op, peer, arguments, trained)
    ours, peer = (functools.partial(_layers, fn) for fn in (op, functools.partial(op, implementation="xla")))
    return Contest(f"{name}, {_LAYERS} times", ours, peer, arguments, trained)


def run() -> Iterator[Row]:
    # XLA cannot time its own kernels while other processes use the GPU, so matmuls are left to cuBLAS.
    os.environ["XLA_FLAGS"] = "--xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0"
    bound = functools.partial
    every = [
        *(_contest(ops.rms_norm, s, bound(_norm_arguments, *s, 1), 2) for s in _NORMS),
        *(_contest(ops.layer_norm, s, bound(_norm_arguments, *s, 2), 3) for s in _NORMS),
        *(_contest(ops.rotary, s, bound(_rotary_arguments, s), 1) for s in _ROTARY),
        *(_contest(ops.gated_mlp, s, bound(_mlp_arguments, *s), 4, _plain_mlp) for s in _MLPS),
        *(_contest(ops.linear_cross_entropy, s, bound(_loss_arguments, *s), 2, _plain_loss) for s in _LOSSES),
    ]
    yield from contests.with_mean("Other ops", contests.rows(every, "XLA"))
