"""`Checkpoints`: saves a tree in the background, and restores the newest whole checkpoint."""

import contextlib
import errno
import functools
import itertools
import json
import logging
import os
import re
import socket
import threading
from pathlib import Path
from typing import Any, Self

import jax
import orbax.checkpoint as ocp
import psutil

from shunter.launch.checkpoints import at_exit, leaves, manifest, per_rank
from shunter.launch.checkpoints.layout import Layout
from shunter.launch.checkpoints.rebuilding import rebuilt
from shunter.launch.distributed import ranks
from shunter.launch.errors import UsageError
from shunter.runtime import storage
from shunter.runtime.memory import cgroups
from shunter.runtime.private_api import patches

_BARRIER_MILLISECONDS = 4 * 3600 * 1000

_logger = logging.getLogger("shunter")
_saves = itertools.count()  # A barrier's name may be used only once in a job.


class Checkpoints:
    """Saves any tree of arrays in the background, and restores it onto any mesh and number of ranks.

    In a job, every rank makes the same calls, and all see the same folder.

    Args:
        directory: Holds a subfolder for each saved step. The first save makes it.
        keep: How many of the newest checkpoints stay, or None for all.

    Example:
        >>> import tempfile, jax.numpy as jnp
        >>> with Checkpoints(tempfile.mkdtemp()) as checkpoints:
        ...     checkpoints.save(7, {"weights": jnp.ones(2)})
        ...     step, state = checkpoints.restore({"weights": jnp.zeros(2)})
        >>> step, state["weights"].tolist()
        (7, [1.0, 1.0])
    """

    def __init__(self, directory: str | os.PathLike[str], *, keep: int | None = 3) -> None:
        if keep is not None and keep < 1:
            raise UsageError(f"keep is {keep}, which would delete each checkpoint. Give 1 or more, or None.")
        if "://" in os.fspath(directory):
            raise UsageError(f"{directory} is an address. Give a folder, on a disk or a mounted file system.")
        self._directory, self._keep = Path(directory).expanduser().absolute(), keep
        self._layout = Layout(self._directory)
        self._entered = False
        self._passed_over: set[int] = set()  # The steps that a restore has found damaged.
        self._saving: threading.Thread | None = None
        self._failure: BaseException | None = None

    def steps(self) -> list[int]:
        """The steps that are committed, oldest first."""
        return self._layout.steps()

    def save(self, step: int, tree: Any) -> None:
        """Returns once `tree` is copied to the host, so that the next step may donate it.

        It first waits for the save before. If host memory has no room for the copy, the checkpoint is
        written before this returns. A program that ends first waits for it.

        Args:
            step: Greater than any saved so far.
            tree: A pytree of arrays, random keys, numbers and strings: an NNX model, a `TrainState`...
                A value that each rank holds alone may differ between them, and each gets its own back.

        Raises:
            OSError: This save, or the one before, could not be written. Earlier checkpoints are whole.
        """
        step = int(step)
        self.wait()
        named = leaves.named(tree)
        leaves.require_values(named)
        described, common, own = per_rank.split(named)
        try:
            if not ranks.on_first(lambda: self._begin(step)):
                patches.ORBAX_LOCKS.install()
            writer = leaves.Writer(self._layout.draft(step) / "state", common, self._room)
        except OSError as error:
            raise self._named(step, error) from error
        self._saving = threading.Thread(
            target=self._finish,
            args=(writer, own, step, described, next(_saves)),
            name="shunter-save",
            daemon=True,
        )
        self._saving.start()
        at_exit.waits.add(self.wait)
        if writer.borrows or not (self._entered or at_exit.CAN_FINISH):
            self.wait()

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for the save in progress, and returns whether it has ended. Raises what it raised."""
        if self._saving is not None:
            self._saving.join(timeout)
            if self._saving.is_alive():
                return False
        at_exit.waits.discard(self.wait)
        failure, self._saving, self._failure = self._failure, None, None
        if failure is not None:
            raise failure
        return True

    def restore[T](
        self, like: T, *, step: int | None = None, before: int | None = None, partial: bool = False
    ) -> tuple[int, T]:
        """Returns the newest whole checkpoint's step and tree, or `(0, like)` if none was ever saved.

        It changes nothing on the disk. A damaged checkpoint is logged, and the one before it is used.

        Args:
            like: The tree to fill. Its arrays, or `jax.ShapeDtypeStruct`s, give each leaf its sharding and
                memory. It is not changed, and what its NNX modules share stays shared.
            step: This checkpoint and no other.
            before: Only a checkpoint of an earlier step than this.
            partial: Whether the checkpoint may hold leaves that `like` lacks.

        Raises:
            ValueError: A name, shape or dtype differs, weights that `like` ties were saved with different
                values, ranks saved their own values and their number has changed, `step` is missing, or
                every checkpoint that could be used is damaged.
        """
        self.wait()
        wanted, steps = leaves.named(like), ranks.on_first(self.steps)
        if step is not None and step not in steps:
            raise UsageError(f"{self._directory} has no checkpoint of step {step}. It has {steps or 'none'}.")
        candidates = [one for one in steps if step in (None, one) and (before is None or one < before)]
        for candidate in reversed(candidates):
            folder = self._layout.folder(candidate)
            mine = manifest.damage(folder, jax.process_index(), jax.process_count())
            if not (damage := ranks.first_problem(mine)):
                return candidate, rebuilt(like, self._read(folder, wanted, partial), folder)
            problem = f"The checkpoint {folder} is damaged: {damage}."
            if candidate == candidates[0]:
                instead = "use another folder to start again" if step is None else "choose another step"
                raise UsageError(f"{problem} Finish copying it or restore it from a backup, or {instead}.")
            _logger.warning("%s The one before it is tried.", problem)
            self._passed_over.add(candidate)
        if not steps and (aside := ranks.on_first(lambda: list(map(str, self._layout.aside())))):
            raise UsageError(
                f"The only checkpoint left is {aside[-1]}. If it is whole by now, take .damaged off its "
                "name. To start again, use another folder."
            )
        return 0, like

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self._entered = False
        # After a failure in a job, the other ranks may never do their part.
        if kind is None or jax.process_count() == 1:
            self.wait()
        else:
            at_exit.waits.discard(self.wait)

    @functools.cached_property
    def _room(self) -> int:
        """It is read once, since XLA keeps what a save has pinned."""
        return _share_of_host_memory()

    def _read(self, folder: Path, wanted: dict[str, Any], partial: bool) -> dict[str, Any]:
        problem = None
        try:
            saved = per_rank.own(manifest.read(folder)["leaves"], wanted, folder)
            leaves.check(saved, wanted, partial, folder)
        except UsageError as error:  # It may be of one rank's own values, and the others must not wait.
            problem = str(error)
        if problem := ranks.first_problem(problem):
            raise UsageError(problem)
        own = per_rank.read(folder, saved, wanted)
        return leaves.read(folder / "state", saved, wanted, own, _share_of_host_memory())

    def _begin(self, step: int) -> bool:
        """Makes way for the step's draft, and returns whether its file system has locks."""
        steps = self.steps()
        # A program that has gone back to an earlier checkpoint saves the steps of damaged ones again.
        doubted = [one for one in steps if one in self._passed_over or one >= step > steps[0]]
        damaged = [one for one in doubted if manifest.damage(self._layout.folder(one), 0, 1)]
        if step <= (newest := max(set(steps) - set(damaged), default=-1)):
            raise UsageError(
                f"Cannot save step {step}: it must be at least {newest + 1} in {self._directory}. "
                "Restore first and count on from there, or use another folder."
            )
        for one in damaged:
            self._layout.set_aside(one, "damaged")
        self._passed_over.clear()
        self._layout.clear_drafts()
        self._layout.begin(step)
        return storage.has_flock(self._directory)

    def _finish(
        self, writer: leaves.Writer, own: list[bytes], step: int, described: dict[str, Any], number: int
    ) -> None:
        draft, rank = self._layout.draft(step), jax.process_index()
        barrier = ocp.multihost.get_barrier_sync_fn()
        try:
            writer.finish()
            written = _written_by(rank, draft) + per_rank.write(draft, own)
            storage.write_json(draft / f"files.{rank}", manifest.describe(draft, written))
            barrier(key=f"shunter/save/{number}/written", timeout_ms=_BARRIER_MILLISECONDS)
            if rank == 0:
                self._commit(draft, step, described)
            barrier(key=f"shunter/save/{number}/committed", timeout_ms=_BARRIER_MILLISECONDS)
        except BaseException as error:
            self._failure = self._named(step, error)
            self._failure.__cause__ = error
            if jax.process_count() == 1:
                with contextlib.suppress(OSError):
                    self._layout.clear_drafts()

    def _commit(self, draft: Path, step: int, described: dict[str, Any]) -> None:
        files: dict[str, Any] = {}
        for listing in (draft / f"files.{rank}" for rank in range(jax.process_count())):
            files |= json.loads(listing.read_bytes())
            listing.unlink()
        manifest.write(draft, step=step, leaves=described, files=files)
        self._layout.commit(step)
        if self._keep:
            self._layout.keep_newest(self._keep)

    def _named(self, step: int, error: BaseException) -> OSError:
        # TensorStore reports the system's errors as text.
        known = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)
        code = getattr(error, "errno", None) or next((c for c in known if os.strerror(c) in str(error)), None)
        cause = os.strerror(code) if code else str(error).partition("\n")[0] or type(error).__name__
        return OSError(
            code or errno.EIO,
            f"Cannot save step {step} in {self._directory}: {cause}. Earlier checkpoints are whole",
        )


def _written_by(rank: int, partial: Path) -> list[Path]:
    """Orbax gives each rank a folder. What is outside those folders is rank 0's."""

    def writer(path: Path) -> int:
        own = re.fullmatch(r"ocdbt\.process_([0-9]+)", path.relative_to(partial).parts[1])
        return int(own[1]) if own else 0

    return [path for path in partial.glob("state/**/*") if writer(path) == rank and path.is_file()]


def _share_of_host_memory() -> int:
    """This rank's share of half the memory that is free, on the machine and within its container's limit."""
    neighbours = ranks.gather(socket.gethostname()).count(socket.gethostname())
    free = min([psutil.virtual_memory().available, *(limit - used for limit, used in cgroups.memory())])
    return max(free, 0) // 2 // neighbours
