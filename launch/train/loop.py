"""The training loop. It queues each step before it waits for the one before, so the device never idles."""

import dataclasses
import signal
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import shunter
from shunter.launch.console import Console
from shunter.launch.data.batches import Batches
from shunter.launch.errors import UsageError
from shunter.launch.train.preemption import Preemption
from shunter.launch.train.recorder import Recorder
from shunter.launch.train.saves import Saves
from shunter.launch.train.soundness import MOST_BAD_STEPS, Trial
from shunter.launch.train.step import Metrics, State, Step


@dataclasses.dataclass
class Loop:
    step: Step
    compiled: jax.stages.Compiled
    batches: Batches
    recorder: Recorder
    saves: Saves
    trial: Trial
    preemption: Preemption
    _bad_steps: int = 0
    _running: Metrics | None = None  # Of the step that is queued and not yet waited for.

    def run(self, state: State, done: int, started: float, console: Console) -> int:
        """Runs the steps after `done`, and returns the exit status. Every rank takes the same branches."""
        settings, first = self.step.settings, done + 1
        agree, stop, save_due = _agreement(self.step.mesh), 0, False
        # Compiled by a first use. No rank passes this until all have their state.
        int(agree(0))
        jax.block_until_ready(state)
        self.preemption.defer()
        self.recorder.start_clock()

        while done < settings.steps and not stop:
            done += 1
            last = done == settings.steps
            if evaluates := settings.evaluates_after(done) and self.batches.held_out_batches > 0:
                self.recorder.hold(done)
            batch = self.step.shard(self.batches.training(done, self.step.own_rows))
            agreed = agree(self.preemption.signal)
            state, metrics = self.compiled(state, batch, np.float32(settings.learning_rate(done)))
            self._finish_running(then=metrics)
            stop = int(agreed)

            save_due |= settings.save_every > 0 and (last or bool(stop) or done % settings.save_every == 0)
            if not (done == first or last or stop or evaluates or save_due):
                continue
            self._finish_running(then=None)
            if not settings.stock:
                shunter.host.flush()
            self.recorder.check()
            if done == first:
                console.say(
                    f"first step after {time.time() - started:.1f} s: loss {float(metrics['loss']):.4f}"
                )
            if evaluates:
                loss = self._held_out_loss(state, done)
                self.recorder.release(held_out_loss=loss)
                console.say(f"step {done}: loss {float(metrics['loss']):.4f}, held-out loss {loss:.4f}")
            # While steps are failing the weights may be the cause, so a save waits if it can.
            if save_due and (not self._bad_steps or last or stop):
                self._save(state, done)
                save_due = False
            self.recorder.start_clock()

        # No step of the run follows to try the last weights. The save is being written meanwhile.
        if (settings.save_every or done == settings.steps) and not self.trial.passes(state, done):
            self._give_up(f"The weights after step {done} give a loss or gradient that is not finite.")
        shunter.progress(done)
        self.saves.confirm()
        self.saves.wait()
        if done == settings.steps and not settings.save_every and jax.process_index() == 0:
            self.saves.record_good(done)  # So that the same command does not start it over.
        saved = ", which is saved" if settings.save_every else ""
        if done == settings.steps:
            console.say(f"finished at step {done}{saved}: loss {float(metrics['loss']):.4f}")
            return 0
        console.say(
            f"stopped by {signal.Signals(stop).name} after step {done}{saved or ', with --save-every 0'}"
        )
        return 128 + stop

    def _finish_running(self, then: Metrics | None) -> None:
        running, self._running = self._running, then
        if running is None:
            return
        metrics = jax.device_get(running)
        if self.step.settings.stock:
            self.recorder.record(metrics)
        self.recorder.check()
        shunter.progress(int(metrics["step"]))
        if metrics["applied"]:
            self.saves.confirm()
        self.saves.poll()
        self._bad_steps = 0 if metrics["applied"] else self._bad_steps + 1
        if self._bad_steps == MOST_BAD_STEPS:
            self._give_up(
                f"Steps {metrics['step'] - MOST_BAD_STEPS + 1} to {metrics['step']} all had a loss or "
                "gradient that is not finite, and were skipped."
            )

    def _give_up(self, cause: str) -> None:
        jax.block_until_ready(self._running)
        if not self.step.settings.stock:
            shunter.host.flush()
        good = self.saves.discard_untried()
        raise UsageError(
            f"{cause} Run again with a lower --lr than {self.step.settings.lr:g}, a longer --warmup or a "
            f"higher --precision: it will {f'resume from step {good}' if good else 'start from step 1'}."
        )

    def _held_out_loss(self, state: State, done: int) -> float:
        total, count = 0.0, 0
        for index in range(self.batches.held_out_batches):
            batch = self.step.shard(self.batches.held_out(index, self.step.own_rows))
            with self.step.scope():
                loss, tokens = jax.device_get(self.step.evaluate(state["params"], batch))
            total, count = total + float(loss), count + int(tokens)
            shunter.progress(done)
        return total / max(count, 1)

    def _save(self, state: State, done: int) -> None:
        if not _all_finite(state["params"]):
            self._give_up(f"The weights after step {done} are not finite, and are not saved.")
        self.recorder.sync()
        self.saves.save(done, state)
        shunter.progress(done)


@jax.jit
def _all_finite(tree: dict[str, jax.Array]) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in tree.values()]).all()


def _agreement(mesh: Mesh) -> Callable[[int], int | jax.Array]:
    """Returns a function that queues the maximum over ranks of a number, behind the steps already queued."""
    if not mesh.is_multi_process:
        return lambda number: number
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    largest = jax.jit(jnp.max, out_shardings=NamedSharding(mesh, PartitionSpec()))
    return lambda number: largest(
        jax.make_array_from_callback((mesh.size,), sharding, lambda _: np.array([number], np.int32))
    )
