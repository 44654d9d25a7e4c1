"""`shunter.tune`."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax

from shunter.runtime import options
from shunter.runtime.explain.calls import kernel_calls
from shunter.runtime.explain.compiling import compile_program
from shunter.runtime.hardware import Hardware
from shunter.runtime.hlo.flow import Flow
from shunter.runtime.hlo.parser import Module
from shunter.runtime.kernel import tuning_cache
from shunter.runtime.kernel.choice import Choice, tuning_key
from shunter.runtime.tuning import measure
from shunter.runtime.tuning.measure import Timing

# What would serve untuned stays unless another is faster by more than timing's own noise.
_MARGIN = 1.02
_NO_NAMES = ("<lambda>", "kernel")


@dataclasses.dataclass(frozen=True)
class Tuned:
    """One op on one set of shards. Its timings cover the backward pass too if the step has one."""

    op: str
    call: str
    timings: tuple[Timing, ...]
    chosen: Timing | None  # None if every backend failed.

    def __repr__(self) -> str:
        lines = [self.call]
        for timing in sorted(self.timings, key=lambda timing: timing.milliseconds or float("inf")):
            taken = "failed" if timing.milliseconds is None else f"{timing.milliseconds:.3f} ms"
            label = " ".join(
                filter(None, [timing.backend, timing.tiling, timing.failure and f"({timing.failure})"])
            )
            lines.append(f"  {'*' if timing is self.chosen else ' '} {taken:>12}  {label}")
        return "\n".join(lines)


def tune(
    fn: Any, /, *args: Any, on_result: Callable[[Tuned], None] = lambda _: None, **kwargs: Any
) -> list[Tuned]:
    """Times each backend and tiling of each op in `fn(*args, **kwargs)`, and keeps the fastest.

    `fn` is compiled and never run, so nothing is donated, and the arguments may be abstract. Each op is timed
    on one device, on made-up values with the shapes of its shards. In a job, every rank must call it.

    Args:
        fn: A plain function, or one under `jax.jit` or `nnx.jit`.
        on_result: Called as each op is finished.

    Returns:
        An entry for each distinct call that has more than one way to run.
    """
    results = []
    entries: dict[Hardware, dict[str, tuning_cache.Entry]] = {}
    for key, (choice, backward) in _calls(fn, args, kwargs).items():
        if not (timings := measure.timings(choice, backward)):
            continue
        timed = [timing for timing in timings if timing.milliseconds is not None]
        chosen = _fastest(timed) if timed else None
        results.append(Tuned(choice.request.op, key, tuple(timings), chosen))
        on_result(results[-1])
        if choice.request.op in _NO_NAMES:
            warnings.warn(
                f"The timings of {key} are not kept, since any unnamed op would share them. Give name= to "
                "shunter.kernel.",
                stacklevel=2,
            )
        elif chosen:
            best = {t.backend: _fastest([u for u in timed if u.backend == t.backend]) for t in timed}
            best[chosen.backend] = chosen
            entries.setdefault(choice.request.hardware, {})[key] = tuning_cache.Entry(
                chosen.backend,
                {name: timing.tiling for name, timing in best.items() if timing.tiling is not None},
                {name: timing.milliseconds or 0.0 for name, timing in best.items()},
                backward,
            )
    tuning_cache.store(entries)
    jax.clear_caches()  # A step that has been traced holds the old choices.
    return results


def _calls(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, tuple[Choice, bool]]:
    """Each distinct call in the compiled program, and whether it has a backward pass."""
    with options.changed(tuning=True):
        program = compile_program(fn, args, kwargs, None)
    found: dict[str, tuple[Choice, bool]] = {}
    for call in kernel_calls(Flow(Module(program.executable.as_text()))):
        if (choice := call.record.choice) is not None:
            key = tuning_key(choice.request, choice.input_sharding)
            backward = any("transpose(" in step.name for step in call.steps)
            found[key] = choice, backward or (key in found and found[key][1])
    return found


def _fastest(timed: list[Timing]) -> Timing:
    return min(
        timed, key=lambda timing: (timing.milliseconds or 0.0) * (1 if timing is timed[0] else _MARGIN)
    )
