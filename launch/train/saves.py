"""A run's checkpoints: which one it resumes from, and which go once a newer one is known to be good."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax

import shunter
from shunter.launch.checkpoints.layout import Layout
from shunter.launch.distributed import ranks
from shunter.launch.errors import UsageError
from shunter.launch.train import disk, run_record
from shunter.launch.train.run_folder import RunFolder
from shunter.launch.train.settings import Settings
from shunter.launch.train.state import State
from shunter.runtime import storage


class Saves:
    """Every rank makes the same calls, and rank 0 alone changes the folder.

    Args:
        checkpoints: In `folder`, and keeping all, since this class decides which go.
    """

    def __init__(self, folder: RunFolder, settings: Settings, checkpoints: "shunter.Checkpoints") -> None:
        self._folder, self._settings, self._checkpoints = folder, settings, checkpoints
        self._layout = Layout(folder.path / "checkpoints")
        self._broken: list[int] = []  # Found so on resuming.
        self._untried: list[int] = []  # Saved, with no good step since.
        self._good: int | None = None  # Known to be good, and not yet recorded.
        self._remover = ThreadPoolExecutor(1, "shunter-remove")
        self._removing: Future[None] | None = None

    def resume(self, like: State, is_sound: Callable[[State, int], bool]) -> tuple[int, State]:
        """Restores the newest checkpoint that is whole and sound, or gives step 0. It changes nothing."""
        done, state = self._checkpoints.restore(like)
        while done > self._folder.record.get("known_good", 0):
            if is_sound(state, done):
                return self._checkpoints.restore(like, step=done)
            self._broken.append(done)
            logging.getLogger("shunter").warning("The weights of step %d have diverged.", done)
            done, state = self._checkpoints.restore(like, before=done)
        if not done and self._broken:
            raise UsageError(
                f"No checkpoint in {self._folder.path} gives a sound loss and gradient. Try a higher "
                "--precision, or give another --out to start again."
            )
        return done, state

    def prepare(self, like: State, done: int) -> None:
        """On rank 0: checks the disk, and sets aside the checkpoints that the run went back past."""
        self._folder.require_lock()
        steps = self._layout.steps()
        if self._settings.save_every:
            storage.make_folder(self._layout.directory, self._folder.hidden)
            self._layout.clear_drafts()
            size, existing = disk.checkpoint_bytes(like), sum(step <= done for step in steps)
            disk.require_room(self._layout.directory, self._settings, size, done, existing)
        for step in (step for step in steps if step > done):
            self._layout.set_aside(step, "diverged" if step in self._broken else "damaged")

    def save(self, step: int, state: State) -> None:
        self.wait()
        self._checkpoints.save(step, state)
        self._untried.append(step)

    def confirm(self) -> None:
        """The weights that were saved last have given a sound loss and gradient."""
        if self._untried:
            self._good, self._untried = self._untried[-1], []

    def poll(self) -> None:
        """Raises if a save has failed, and removes old checkpoints in the background once that is safe."""
        self._folder.require_lock()
        if self._checkpoints.wait(timeout=0) and self._good is not None:
            if jax.process_index() == 0:
                self._removing = self._remover.submit(self._replace_older, self._good)
            self._good = None

    def wait(self) -> None:
        self._checkpoints.wait()
        self.poll()
        removing, self._removing = self._removing, None
        if removing is not None:
            removing.result()

    def discard_untried(self) -> int:
        """Removes what was saved since the last good step, and returns the newest step left, or 0."""

        def discard() -> int:
            for step in reversed(self._untried):
                self._layout.remove(step)
            return max(self._layout.steps(), default=0)

        self.wait()
        return ranks.on_first(discard)

    def record_good(self, step: int) -> None:
        run_record.write(self._folder.path, run_record.read(self._folder.path) | {"known_good": step})

    def _replace_older(self, step: int) -> None:
        self.record_good(step)
        self._layout.keep_newest(self._settings.keep)
