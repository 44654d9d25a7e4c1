"""`grouped_matmul`, both passes, at the shapes of expert layers."""

import functools
import importlib.util
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import contests
from benchmarks.harness import Row, check, race
from shunter import ops

# Rows, input features, output features and groups.
_SHAPES = {"Qwen3-30B-A3B": (131072, 2048, 1536, 128), "Mixtral": (16384, 4096, 14336, 8)}


def _sizes(rows: int, groups: int, skewed: bool) -> np.ndarray:
    """If `skewed`, a tenth of the groups have half of the rows."""
    busy = np.arange(groups) < max(groups // 10, 1)
    shares = np.where(busy, 0.5 / busy.sum(), 0.5 / (~busy).sum()) if skewed else np.full(groups, 1 / groups)
    return np.random.default_rng(0).multinomial(rows, shares).astype(np.int32)


def _torch_passes(
    x: jax.Array, kernels: jax.Array, sizes: jax.Array, cotangent: jax.Array
) -> Callable[[], Any]:
    import torch

    rows, weights, counts, dy = map(torch.from_dlpack, jax.block_until_ready((x, kernels, sizes, cotangent)))
    inputs, ends = (rows.requires_grad_(), weights.requires_grad_()), counts.cumsum(0).int()

    class Finished:
        block_until_ready = staticmethod(torch.cuda.synchronize)

    def run() -> Finished:
        torch.autograd.grad(torch._grouped_mm(*inputs, offs=ends), inputs, dy)
        return Finished()

    return run


def run() -> Iterator[Row]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Leaves room for torch.
    ours, fallback = (
        contests.both_passes(functools.partial(ops.grouped_matmul, implementation=name), 2)
        for name in ("cutlass", "xla")
    )
    for name, (rows, features, out, groups) in _SHAPES.items():
        shapes = (rows, features), (groups, features, out), (rows, out)
        x, kernels, cotangent = contests.normal(jax.random.key(0, impl="rbg"), *shapes)
        even, skewed = ((x, kernels, jnp.asarray(_sizes(rows, groups, skew))) for skew in (False, True))
        check(ours(skewed, cotangent), fallback(skewed, cotangent), 1e-2)
        calls: dict[str, Any] = {
            "ours": functools.partial(ours, even, cotangent),
            "skewed": functools.partial(ours, skewed, cotangent),
            "our fallback": functools.partial(fallback, even, cotangent),
        }
        if importlib.util.find_spec("torch"):
            calls["torch._grouped_mm"] = _torch_passes(*even, cotangent)
        times, label = race(calls, milliseconds=100), f"Grouped matmul, {name}"
        for peer in list(calls)[2:]:
            yield Row(label, times["ours"], times[peer], peer, flops=6.0 * rows * features * out)
        yield Row(f"{label}, skewed", times["skewed"], times["ours"], "itself with even groups")
