"""How long a save of llama-1b's training state, after the first, holds up the steps."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import shunter
from benchmarks import harness
from benchmarks.harness import Row
from shunter.launch.train.recipe import Recipe
from shunter.launch.train.settings import Settings
from shunter.launch.train.step import Step

_LIMIT_MILLISECONDS = 1000.0


def _stand_in_step(state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
    """Overwrites the state and keeps the GPU busy, as a step does, and compiles in a second."""
    x = jax.lax.fori_loop(0, 128, lambda _, x: x @ x, x)
    return jax.tree.map(lambda leaf: leaf + 1, state), x


class _Training:
    def __init__(self, state: Any, width: int) -> None:
        self.state, self._x = state, jnp.eye(width, dtype=jnp.bfloat16)
        self._step = jax.jit(_stand_in_step, donate_argnums=0)

    def run(self, until: Callable[[int], bool]) -> tuple[int, float]:
        """Returns the steps and their seconds. Like the trainer, it keeps one step queued."""
        start, running, steps = time.perf_counter(), None, 0
        while not until(steps):
            self.state, queued = self._step(self.state, self._x)
            jax.block_until_ready(running)
            running, steps = queued, steps + 1
        jax.block_until_ready(running)
        return steps, time.perf_counter() - start


def _roomy_memory_disk(size: int) -> str | None:
    """A slow disk would add minutes, in which it is only waited for."""
    return "/dev/shm" if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > size else None


def measure(state: Any, name: str, width: int = 8192) -> Row:
    """The hold-up counts the call, and whatever the writing in the background adds to the steps after it."""
    training, size = _Training(state, width), sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    training.run(lambda steps: steps == 1)
    with (
        tempfile.TemporaryDirectory(dir=_roomy_memory_disk(3 * size)) as folder,
        shunter.Checkpoints(folder, keep=1) as checkpoints,
    ):
        checkpoints.save(1, training.state)
        checkpoints.wait()
        steps, seconds = training.run(lambda steps: steps == 4)
        undisturbed = seconds / steps
        saved = {"params": {"norm": jax.tree.map(jnp.copy, training.state["params"]["norm"])}}

        start = time.perf_counter()
        checkpoints.save(2, training.state)
        call = time.perf_counter() - start
        steps, seconds = training.run(lambda _: checkpoints.wait(timeout=0))
        harness.check(checkpoints.restore(saved, partial=True)[1], saved, tolerance=0)
    held = call + max(seconds - steps * undisturbed, 0)
    return Row(
        f"Training held up by a save of {name}", held * 1e3, _LIMIT_MILLISECONDS, "the limit",
        target=1.0, at_most=True,
        note=f"{size / 2**30:.1f} GiB; the call takes {call:.2f} s, and the writing {seconds:.1f} s more",
    )  # fmt: skip


def run() -> Iterator[Row]:
    step = Step(Recipe.resolve(Settings.for_model("llama-1b", stock=True)))
    yield measure(step.first_state(), "llama-1b")
