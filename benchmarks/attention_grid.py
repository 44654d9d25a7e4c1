"""Attention's default against cuDNN, both passes, on a grid of shapes and on random ones off it."""

import functools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import contests
from benchmarks.harness import Row
from shunter import ops


class Shape(NamedTuple):
    batch: int
    queries: int
    heads: int
    key_heads: int
    size: int
    causal: bool = False
    window: int | None = None
    keys: int | None = None

    @property
    def name(self) -> str:
        mask = f", window {self.window}" if self.window else ", causal" * self.causal
        keys = f" on {self.keys}" if self.keys else ""
        return f"{self.batch} × {self.queries}{keys} × {self.heads}/{self.key_heads} × {self.size}{mask}"

    @property
    def options(self) -> dict[str, Any]:
        return {"is_causal": self.causal, "local_window_size": self.window and (self.window - 1, 0)}


_CAUSAL = [
    (4, 4096, 32, 8, 64), (16, 1024, 12, 12, 64), (64, 256, 16, 16, 64), (8, 2048, 14, 2, 64),
    (1, 16384, 16, 2, 64), (1, 32768, 8, 1, 64), (8, 2048, 32, 32, 80), (2, 8192, 32, 8, 80),
    (4, 4096, 32, 32, 96), (16, 512, 32, 8, 96), (1, 16384, 16, 1, 96), (2, 8192, 32, 8, 128),
    (8, 2048, 16, 8, 128), (32, 512, 32, 8, 128), (128, 128, 16, 16, 128), (1, 32768, 16, 2, 128),
    (1, 4096, 32, 2, 128), (2, 4096, 28, 4, 128), (2, 4096, 32, 8, 160), (8, 1024, 16, 16, 160),
    (2, 4096, 16, 16, 192), (1, 16384, 16, 4, 192), (2, 8192, 8, 4, 256), (4, 2048, 16, 8, 256),
    (2, 4096, 4, 1, 256), (16, 512, 8, 1, 256),
]  # fmt: skip
_UNMASKED = [
    (8, 4096, 8, 8, 40), (16, 1024, 8, 8, 40), (32, 512, 12, 12, 64), (128, 197, 12, 12, 64),
    (256, 77, 12, 12, 64), (8, 1500, 16, 16, 64), (2, 4096, 10, 10, 64), (32, 1024, 16, 16, 72),
    (64, 256, 16, 16, 72), (4, 4096, 16, 16, 72), (16, 1024, 8, 8, 80), (64, 257, 16, 16, 80),
    (8, 2048, 16, 16, 96), (2, 4096, 24, 24, 128), (1, 32768, 4, 4, 128), (16, 1024, 16, 4, 128),
    (32, 256, 8, 8, 160), (4, 2048, 16, 16, 192), (4, 2048, 8, 8, 256),
]  # fmt: skip
_WINDOWS = [
    (2, 8192, 64, 8, 64, 128), (4, 4096, 32, 8, 64, 512), (4, 4096, 16, 16, 80, 256),
    (2, 8192, 32, 32, 96, 2048), (2, 8192, 32, 8, 128, 1024), (1, 32768, 32, 8, 128, 4096),
    (4, 4096, 32, 2, 128, 256), (2, 8192, 8, 4, 256, 1024), (2, 4096, 4, 1, 256, 512),
    (1, 16384, 16, 8, 256, 4096),
]  # fmt: skip
_OTHER_KEYS = [
    (8, 4096, 8, 8, 40, 77), (4, 4096, 10, 10, 64, 77), (16, 448, 16, 16, 64, 1500),
    (8, 4096, 16, 16, 72, 300), (16, 1024, 8, 8, 80, 77), (1, 32768, 12, 12, 128, 512),
    (32, 256, 8, 8, 160, 77),
]  # fmt: skip
GRID = [
    *(Shape(*shape, causal=True) for shape in _CAUSAL),
    *(Shape(*shape) for shape in _UNMASKED),
    *(Shape(*shape[:5], causal=True, window=shape[5]) for shape in _WINDOWS),
    *(Shape(*shape[:5], keys=shape[5]) for shape in _OTHER_KEYS),
]


def random_shape(seed: int) -> Shape:
    """Lengths are log-uniform, and the batch makes 4 to 64 million query elements where the length allows."""
    rng = random.Random(seed)
    queries, size = (
        round(2 ** rng.uniform(6.3, 15)),
        8 * rng.randint(5, 32) if seed % 2 else rng.choice([64, 128]),
    )
    group = rng.choice([1, 1, 2, 3, 4, 8, 16])
    key_heads = rng.randint(1, max(24 // group, 2))
    batch = max(round(2 ** rng.uniform(22, 26) / (queries * size * group * key_heads)), 1)
    shape = Shape(batch, queries, group * key_heads, key_heads, size)
    windowed = shape._replace(causal=True, window=rng.randint(queries // 16, queries // 2))
    return rng.choice(
        [shape, shape._replace(causal=True), windowed, shape._replace(keys=rng.randint(64, 600))]
    )


def _cudnn(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
    """JAX takes no gradient of it at an odd length, so such a length is padded, as a user would have to."""
    if key.shape[1] % 2 and not options["is_causal"]:
        options["key_value_seq_lengths"] = jnp.full(len(key), key.shape[1])
    even = (jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0))) for x in (query, key, value))
    return jax.nn.dot_product_attention(*even, implementation="cudnn", **options)[:, : query.shape[1]]


def _arguments(shape: Shape, key: jax.Array) -> list[jax.Array]:
    keys = (shape.batch, shape.keys or shape.queries, shape.key_heads, shape.size)
    return contests.normal(key, (shape.batch, shape.queries, shape.heads, shape.size), keys, keys)


def contest(shape: Shape) -> contests.Contest:
    seen = (
        np.arange(1, shape.queries + 1)
        if shape.causal
        else np.full(shape.queries, shape.keys or shape.queries)
    )
    # Two matmuls forward and five backward.
    flops = (
        14.0 * shape.batch * shape.heads * shape.size * float(np.minimum(seen, shape.window or seen).sum())
    )
    ours, peer = (functools.partial(fn, **shape.options) for fn in (ops.attention, _cudnn))
    return contests.Contest(shape.name, ours, peer, functools.partial(_arguments, shape), 3, flops)


def run() -> Iterator[Row]:
    found = contests.rows([contest(shape) for shape in (*GRID, *map(random_shape, range(20)))], "cuDNN")
    yield from contests.with_mean("Attention on the grid", found[: len(GRID)], 1.1)
    yield from contests.with_mean("Attention off the grid", found[len(GRID) :])
