"""What a second stream gains: at best, and on a piece of a real model."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

import shunter
from benchmarks.harness import Row, check, race
from examples import two_streams


def _one_block(x: jax.Array) -> jax.Array:
    """About a millisecond of work that one multiprocessor must do alone."""

    def body(source: Any, result: Any) -> None:
        result[...] = jax.lax.fori_loop(0, 100_000, lambda _, v: 3.7 * v * (1 - v), source[...])

    return plgpu.kernel(body, out_type=x)(x)


def run() -> Iterator[Row]:
    a, b = jax.random.uniform(jax.random.key(0), (2, 128))
    first, second = (shunter.place(where)(_one_block) for where in ("stream:1", "stream:2"))
    one = functools.partial(jax.jit(lambda a, b: (_one_block(a), _one_block(b))), a, b)
    two = functools.partial(jax.jit(lambda a, b: (first(a), second(b))), a, b)
    check(two(), one(), 0.0)
    times = race({"two": two, "one": one})
    yield Row("two one-block kernels on two streams", times["two"], times["one"], "one stream", target=1.8)

    models = two_streams.models()
    args = two_streams.arguments(models[0])
    plain, placed = (two_streams.compiled(model, args) for model in models)
    check(placed(*args), plain(*args), 3e-2)
    times = race({"two": lambda: placed(*args), "one": lambda: plain(*args)})
    counts = two_streams.kernels_by_stream(models[1], args).values()
    yield Row(
        "CLIP's two towers on two streams, batch 8", times["two"], times["one"], "one stream", target=1.15,
        note=f"kernels on each stream, in a profile without CUDA graphs: {sorted(counts, reverse=True)}",
    )  # fmt: skip
