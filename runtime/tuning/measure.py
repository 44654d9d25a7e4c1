"""Times every backend and tiling that can serve one shard of a call, on one device."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from shunter.runtime.kernel import routes
from shunter.runtime.kernel.backend import XLA
from shunter.runtime.kernel.choice import Choice, attempt, shared_shards
from shunter.runtime.kernel.comparison import relative_errors, sample, with_gradients
from shunter.runtime.kernel.request import Request

_ROUNDS = 7
_SECONDS_A_ROUND = 0.01
_MOST_RUNS_A_ROUND = 100
# Starting a program takes about 70 microseconds, which would hide a small op. So one runs in a loop.
_SMALL_BYTES, _TURNS = 2**27, 16
# Far above rounding in bfloat16 or FP8, and far below the error of a kernel that is wrong.
_TOLERANCE = 0.1


@dataclasses.dataclass(frozen=True)
class Timing:
    backend: str
    tiling: str | None
    milliseconds: float | None
    failure: str | None = None  # Why it was not timed.


def timings(choice: Choice, backward: bool) -> list[Timing]:
    """What would serve untuned comes first. With nothing to choose among, the list is empty."""
    request = dataclasses.replace(
        choice.request,
        shapes=tuple(shared_shards(choice.request, choice.input_sharding)),
        implementation=None,
    )
    candidates = list(_candidates(request))
    if len(candidates) < 2:
        return []
    with jax.set_mesh(None), jax.default_device(_device(request)), ThreadPoolExecutor() as pool:
        operands = _operands(request)
        turns = _TURNS if sum(operand.nbytes for operand in operands) < _SMALL_BYTES else 1
        compiling = [_compiled(pool, candidate, backward, operands, turns) for candidate in candidates]
        failures = dict(_failures(candidates, compiling, operands))
        runs = {i: program.result() for i, program in enumerate(compiling) if i not in failures}
        seconds = _race({i: functools.partial(run, *operands) for i, run in runs.items()})
    return [
        Timing(
            candidate.backend.name,
            None if candidate.tiling is None else repr(candidate.tiling),
            1e3 * seconds[i] / turns if i in seconds else None,
            failures.get(i),
        )
        for i, candidate in enumerate(candidates)
    ]


def _device(request: Request) -> Any:
    return jax.local_devices(backend=request.hardware.platform)[0]


def _candidates(request: Request) -> Iterator[Choice]:
    served = set()
    for backend in request.ranked(request.shapes):
        # The reference steps in only where the op's own "xla" backend refuses.
        choice = None if backend.name in served else attempt(request, backend, request.unsplit)
        if isinstance(choice, Choice) and not choice.interpreter:
            served.add(backend.name)
            yield from (dataclasses.replace(choice, tiling=tiling) for tiling in choice.tilings())


def _operands(request: Request) -> list[jax.Array]:
    given = request.example(*request.shapes, **request.keywords) if request.example else {}
    return [
        jnp.full(shape.shape, given[i], shape.dtype) if i in given else sample(shape, seed=i)
        for i, shape in enumerate(request.shapes)
        if shape is not None
    ]


def _compiled(
    pool: ThreadPoolExecutor, choice: Choice, backward: bool, operands: list[jax.Array], turns: int
) -> Future[Any]:
    """A function of the operands. Tracing holds the GIL, so only the compiler runs in the pool."""
    try:
        function = routes.on_one_device(choice)
        run, cotangents = with_gradients(function, operands) if backward else (lambda _, *x: function(*x), [])
        lowered = jax.jit(run if turns == 1 else _looped(run, turns)).lower(cotangents, *operands)
    except Exception as error:
        failed: Future[Any] = Future()
        failed.set_exception(error)
        return failed
    return pool.submit(lambda: functools.partial(lowered.compile(), cotangents))


def _looped(run: Callable[..., Any], turns: int) -> Callable[..., Any]:
    def turn(_: int, carried: Any) -> Any:
        args, _ = jax.lax.optimization_barrier(carried)  # Otherwise XLA may lift the work out of the loop.
        return args, run(*args)

    def looped(*args: Any) -> Any:
        results = jax.tree.map(jnp.zeros_like, jax.eval_shape(run, *args))
        return jax.lax.fori_loop(0, turns, turn, (args, results))[1]

    return looped


def _failures(
    candidates: list[Choice], compiling: list[Future[Any]], operands: list[jax.Array]
) -> Iterator[tuple[int, str]]:
    """The candidates that do not compile, do not run, or differ from plain JAX."""
    standard = None
    for i in sorted(range(len(candidates)), key=lambda i: candidates[i].backend.name != XLA):
        try:
            results = jax.block_until_ready(compiling[i].result()(*operands))
        except Exception as error:
            yield i, f"{type(error).__name__}: {str(error).strip().partition('\n')[0][:200]}"
            continue
        standard = standard or (candidates[i].backend.name, results)
        if not (error_size := max(relative_errors(results, standard[1]), default=0.0)) <= _TOLERANCE:
            yield i, f"its results differ from {standard[0]}'s by {error_size:.2g}"


def _race(runs: dict[int, Callable[[], Any]]) -> dict[int, float]:
    """The median seconds of each. They take turns, so that a GPU that warms up slows them all alike."""

    def seconds(run: Callable[[], Any], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count - 1):
            run()
        jax.block_until_ready(run())
        return (time.perf_counter() - start) / count

    counts = {
        i: min(math.ceil(_SECONDS_A_ROUND / seconds(run, 2)), _MOST_RUNS_A_ROUND) for i, run in runs.items()
    }
    rounds = [{i: seconds(run, max(counts[i], 3)) for i, run in runs.items()} for _ in range(_ROUNDS)]
    return {i: statistics.median(taken[i] for taken in rounds) for i in runs}
