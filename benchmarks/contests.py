"""Races over many shapes. Compiling would take far longer than timing, so several processes share it."""

import concurrent.futures
import dataclasses
import functools
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness import Row, check, race

_MOST_PROCESSES = 16
_FLOOR = 0.97


@dataclasses.dataclass(frozen=True)
class Contest:
    """Two functions of the same arguments, each timed with the gradients of the first `trained`."""

    name: str
    ours: Callable[..., Any]
    peer: Callable[..., Any]
    arguments: Callable[[jax.Array], Sequence[jax.Array]]  # From a PRNG key.
    trained: int
    flops: float | None = None


def normal(key: jax.Array, *shapes: tuple[int, ...], dtype: Any = jnp.bfloat16) -> list[jax.Array]:
    return [jax.random.normal(jax.random.fold_in(key, i), shape, dtype) for i, shape in enumerate(shapes)]


def both_passes(fn: Callable[..., Any], trained: int) -> Any:
    @jax.jit
    def run(args: Sequence[jax.Array], cotangent: Any) -> Any:
        out, pull_back = jax.vjp(lambda *leading: fn(*leading, *args[trained:]), *args[:trained])
        # In a model, other layers lie between the passes and keep XLA from fusing one into the other.
        out, cotangent = jax.lax.optimization_barrier((out, cotangent))
        return out, pull_back(cotangent)

    return run


def inputs(contest: Contest) -> tuple[Sequence[jax.Array], Any]:
    args = contest.arguments(jax.random.key(0, impl="rbg"))
    results, tree = jax.tree.flatten(jax.eval_shape(contest.peer, *args))
    drawn = normal(jax.random.key(1, impl="rbg"), *(result.shape for result in results))
    return args, tree.unflatten(x.astype(result.dtype) for x, result in zip(drawn, results, strict=True))


def _compiled(contest: Contest) -> Callable[[], Row]:
    import shunter

    draw = jax.jit(functools.partial(inputs, contest))
    arrays = draw()
    ours, peer = (
        both_passes(fn, contest.trained).lower(*arrays).compile() for fn in (contest.ours, contest.peer)
    )
    check(ours(*arrays), peer(*arrays), 2e-2)
    served = {kernel["implementation"] for kernel in shunter.explain(ours).to_dict()["kernels"]}

    def timed() -> Row:
        arrays = draw()
        times = race(
            {"ours": lambda: ours(*arrays), "peer": lambda: peer(*arrays)}, rounds=7, milliseconds=40
        )
        return Row(
            contest.name,
            times["ours"],
            times["peer"],
            "",
            target=_FLOOR,
            flops=contest.flops,
            note=", ".join(served),
        )

    return timed


def _work(contests: Sequence[Contest], all_compiled: Any, gpu: Any) -> list[Row]:
    try:
        races = [_compiled(contest) for contest in contests]
    finally:
        all_compiled.wait()
    with gpu:
        return [timed() for timed in races]


def rows(contests: Sequence[Contest], peer_name: str) -> list[Row]:
    """Nothing is timed until all is compiled, and then one process at a time has the GPU."""
    count, context = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES), multiprocessing.get_context("spawn")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with context.Manager() as manager, concurrent.futures.ProcessPoolExecutor(count, context) as pool:
        work = functools.partial(_work, all_compiled=manager.Barrier(count), gpu=manager.Lock())
        shares = list(pool.map(work, [contests[i::count] for i in range(count)]))
    return [
        dataclasses.replace(shares[i % count][i // count], peer_name=peer_name) for i in range(len(contests))
    ]


def with_mean(name: str, found: Sequence[Row], target: float | None = None) -> Iterator[Row]:
    yield from found
    ours, peer = (
        statistics.geometric_mean(times) for times in zip(*((r.ours, r.peer) for r in found), strict=True)
    )
    yield Row(f"{name}, geometric mean", ours, peer, found[0].peer_name, target=target)
