"""The gated MLP and an FP8 projection, both passes, against plain JAX in bfloat16."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness import Row, check, race
from shunter import ops

TOKENS, FEATURES, HIDDEN = 16384, 2048, 8192


def _normal(seed: int, shape: tuple[int, int], scale: float = 1.0) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16) * scale


def _both_passes(fn: Callable[..., jax.Array], *args: jax.Array) -> Callable[[], Any]:
    @jax.jit
    def run(args: tuple[jax.Array, ...], cotangent: jax.Array) -> Any:
        out, pull_back = jax.vjp(fn, *args)
        # In a model, other layers lie between the passes and keep XLA from fusing one into the other.
        out, cotangent = jax.lax.optimization_barrier((out, cotangent))
        return out, pull_back(cotangent)

    return functools.partial(run, args, _normal(9, (TOKENS, FEATURES)))


def _plain_mlp(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def run() -> Iterator[Row]:
    x = _normal(0, (TOKENS, FEATURES))
    shapes = (FEATURES, HIDDEN), (FEATURES, HIDDEN), (HIDDEN, FEATURES)
    weights = [_normal(1 + i, shape, shape[0] ** -0.5) for i, shape in enumerate(shapes)]
    fused = functools.partial(ops.gated_mlp, implementation="cutlass")
    contenders = {
        "peer": _both_passes(_plain_mlp, x, *weights),
        "bf16": _both_passes(fused, x, *weights),
        "fp8": _both_passes(functools.partial(fused, quantize="fp8"), x, *weights),
    }
    check(contenders["bf16"](), contenders["peer"](), 1e-2)
    check(contenders["fp8"](), contenders["peer"](), 0.12)
    times, size = race(contenders, rounds=15, milliseconds=80), f"{TOKENS} × {FEATURES} × {HIDDEN}"
    flops = 18 * TOKENS * FEATURES * HIDDEN
    yield Row(f"Gated MLP, {size}", times["bf16"], times["peer"], "XLA", target=1.05, flops=flops)
    yield Row(f"Gated MLP in FP8, {size}", times["fp8"], times["peer"], "XLA, bf16")

    kernel = weights[2][:FEATURES]
    ours = _both_passes(functools.partial(ops.linear, quantize="fp8", implementation="cutlass"), x, kernel)
    peer = _both_passes(jnp.dot, x, kernel)
    check(ours(), peer(), 0.07)
    times = race({"ours": ours, "peer": peer})
    yield Row(f"Linear in FP8, {TOKENS} × {FEATURES} × {FEATURES}", times["ours"], times["peer"], "XLA, bf16")
