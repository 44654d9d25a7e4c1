"""Whether weights are sound: some batch of the next few gives them a finite loss and gradient.

The update that breaks a model leaves finite weights behind, and only the step after it shows the harm.
"""

import dataclasses
from pathlib import Path

import jax
import numpy as np

import shunter
from shunter.launch import lifeline
from shunter.launch.data.batches import Batches
from shunter.launch.train.metrics import rows_of
from shunter.launch.train.recorder import Recorder
from shunter.launch.train.step import State, Step

MOST_BAD_STEPS = 5  # In a row.


@dataclasses.dataclass(frozen=True)
class Trial:
    """Runs steps that are no part of the run, with the program that is compiled already."""

    step: Step
    compiled: jax.stages.Compiled
    batches: Batches
    recorder: Recorder

    def passes(self, state: State, done: int) -> bool:
        """Whether the weights after step `done` are sound. It uses up `state`."""
        with self.recorder.muted():
            for number in range(done + 1, done + 1 + MOST_BAD_STEPS):
                batch = self.step.shard(self.batches.training(number, self.step.own_rows))
                state, metrics = jax.block_until_ready(self.compiled(state, batch, np.float32(0)))
                lifeline.preparing()
                if metrics["applied"]:
                    break
            if not self.step.settings.stock:
                shunter.host.flush()
        return bool(metrics["applied"])


def first_in_doubt(folder: Path, known_good: int) -> int | None:
    """The step from which the weights gave only losses that are not finite, as far as the metrics show."""
    doubted = None
    for row, _ in rows_of(folder / "metrics.jsonl"):
        if row.get("skipped"):
            doubted = doubted or row["step"] - 1
        else:
            doubted = row["step"] if row.get("held_out_loss", 0) is None else None
    return doubted and max(doubted, known_good + 1)
