"""A save and a restore of llama-3b's state with its optimizer offloaded. Needs 36 GiB of disk."""

import functools
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

import shunter
from benchmarks.harness import Row
from shunter.launch.distributed import pinning
from shunter.launch.train.model_source import ModelSource
from shunter.launch.train.recipe import Recipe
from shunter.launch.train.settings import Settings
from shunter.launch.train.state import State
from shunter.launch.train.step import Step
from shunter.runtime.memory import pinned_pool


def run(model: str = "llama-3b", seq: int = 4096) -> Iterator[Row]:
    pinned_pool.forget_widening()
    pinning.make_room(ModelSource.find(model).config.parameter_count, perhaps=False)
    step = Step(
        Recipe.resolve(Settings.for_model(model, batch=2, seq=seq, precision="bf16", offload=("optimizer",)))
    )
    compiled, batch, rate = step.compile(), step.random_batch(), np.float32(1e-5)

    def two_steps(state: State) -> tuple[State, float]:
        """The second loss depends on the weights, their remainders and the moments."""
        for _ in range(2):
            state, metrics = compiled(state, {}, batch, rate)
        return state, float(metrics["loss"])

    def save(number: int, state: State) -> tuple[State, float]:
        """As the trainer does. Also returns the seconds until the next step could start."""
        start = time.perf_counter()
        checkpoints.save(number, stored := step.stored(state))
        return jax.block_until_ready(step.working(stored)), time.perf_counter() - start

    state, _ = two_steps(step.working(step.first_state()))
    with tempfile.TemporaryDirectory() as folder, shunter.Checkpoints(folder) as checkpoints:
        start = time.perf_counter()
        state, held = save(2, state)
        state, expected = two_steps(state)
        checkpoints.wait()
        written = time.perf_counter() - start

        row = functools.partial(Row, peer=written, peer_name="the whole first save", unit="s", at_most=True)
        yield row(f"Hold-up by the first save of {model}", held)

        del state
        start = time.perf_counter()
        state = jax.block_until_ready(step.working(checkpoints.restore(step.abstract_state)[1]))
        restored = time.perf_counter() - start
        state, found = two_steps(state)
        if not abs(found - expected) <= 1e-4 * expected:
            raise AssertionError(f"After the restore the loss is {found}, and was {expected} without it.")
        yield row(f"Restoring {model}", restored)

        shutil.rmtree(Path(folder, f"{2:08}"))  # To need the disk for one.
        yield row(f"Hold-up by a later save of {model}", save(4, state)[1])
