"""A folder of checkpoints: commits each by a rename, keeps the newest few, and sets damaged ones aside."""

import atexit
import errno
import functools
import itertools
import json
import logging
import os
import re
import shutil
import socket
import threading
from pathlib import Path
from typing import Any, Self

import jax
import orbax.checkpoint as ocp
import psutil

from shunter.launch import ranks, storage
from shunter.launch.checkpoints import leaves, manifest
from shunter.launch.checkpoints.rebuilding import rebuilt
from shunter.launch.errors import UsageError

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
        self._saving: threading.Thread | None = None
        self._failure: BaseException | None = None

    def steps(self) -> list[int]:
        """The steps that are committed, oldest first."""
        names = os.listdir(self._directory) if self._directory.exists() else []
        return sorted(int(name) for name in names if re.fullmatch(r"[0-9]{8}|[1-9][0-9]{8,}", name))

    def save(self, step: int, tree: Any) -> None:
        """Returns once `tree` is copied to the host, so that the next step may donate it.

        It first waits for the save before. If host memory has no room for the copy, the checkpoint is
        written before this returns. The program must not end before `wait`, or the `with` block, has.

        Args:
            step: Greater than any saved so far.
            tree: A pytree of arrays, random keys, numbers and strings: an NNX model, a `TrainState`...

        Raises:
            OSError: This save, or the one before, could not be written. Earlier checkpoints are whole.
        """
        step = int(step)
        self.wait()
        named = leaves.named(tree)
        leaves.require_values(named)
        described = {name: leaves.describe(leaf) for name, leaf in named.items()}
        partial = self._folder(step).with_suffix(".partial")
        try:
            ranks.on_first(lambda: self._make_room(step, partial))
            writer = leaves.Writer(partial / "state", named, self._room)
        except OSError as error:
            raise self._named(step, error) from error
        self._saving = threading.Thread(
            target=self._finish,
            args=(writer, step, described, next(_saves)),
            name="shunter-save",
            daemon=True,
        )
        self._saving.start()
        atexit.register(self._report_if_lost, step)
        if writer.borrows:
            self.wait()

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for the save in progress, and returns whether it has ended. Raises what it raised."""
        if self._saving is not None:
            self._saving.join(timeout)
            if self._saving.is_alive():
                return False
        atexit.unregister(self._report_if_lost)
        failure, self._saving, self._failure = self._failure, None, None
        if failure is not None:
            raise failure
        return True

    def restore[T](self, like: T, *, step: int | None = None, partial: bool = False) -> tuple[int, T]:
        """Returns the newest whole checkpoint's step and tree, or `(0, like)` if there is none.

        A damaged checkpoint is logged and renamed to `STEP.damaged`, and the one before it is used.

        Args:
            like: The tree to fill. Its arrays, or `jax.ShapeDtypeStruct`s, give each leaf its sharding and
                memory. It is not changed, and what its NNX modules share stays shared.
            step: This checkpoint and no other.
            partial: Whether the checkpoint may hold leaves that `like` lacks.

        Raises:
            ValueError: A name, shape or dtype differs, weights that `like` ties were saved with different
                values, or `step` is missing or damaged.
        """
        self.wait()
        wanted, steps = leaves.named(like), ranks.on_first(self.steps)
        if step is not None and step not in steps:
            raise UsageError(f"{self._directory} has no checkpoint of step {step}. It has {steps or 'none'}.")
        for candidate in reversed(steps) if step is None else [step]:
            folder = self._folder(candidate)
            if damage := next(filter(None, ranks.gather(_damage(folder))), None):
                if step is not None:
                    raise UsageError(f"The checkpoint {folder} is damaged: {damage}. Choose another step.")
                ranks.on_first(lambda: _set_aside(folder, damage))  # noqa: B023 (it is called at once)
                continue
            saved = manifest.read(folder)["leaves"]
            leaves.check(saved, wanted, partial, folder)
            return candidate, rebuilt(like, leaves.read(folder / "state", saved, wanted), folder)
        return 0, like

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        # After a failure in a job, the other ranks may never do their part.
        if kind is None or jax.process_count() == 1:
            self.wait()
        else:
            atexit.unregister(self._report_if_lost)

    @functools.cached_property
    def _room(self) -> int:
        """This rank's share of host memory. It is read once, since XLA keeps what a save has pinned."""
        neighbours = ranks.gather(socket.gethostname()).count(socket.gethostname())
        return psutil.virtual_memory().available // 2 // neighbours

    def _report_if_lost(self, step: int) -> None:
        """It is too late to wait: Orbax needs new threads, which Python no longer starts."""
        if step not in self.steps():
            _logger.error(
                "Step %d is not saved in %s, since the program ended first. Call wait() before it ends, or "
                "use Checkpoints in a `with` block.",
                step,
                self._directory,
            )

    def _folder(self, step: int) -> Path:
        return self._directory / f"{step:08}"

    def _make_room(self, step: int, partial: Path) -> None:
        if step <= (newest := max(self.steps(), default=-1)):
            raise UsageError(
                f"Cannot save step {step}: it must be at least {newest + 1} in {self._directory}. "
                "Restore first and count on from there, or use another folder."
            )
        for leftover in self._directory.glob("[0-9]" * 8 + "*.partial"):
            shutil.rmtree(leftover)
        partial.mkdir(parents=True)

    def _finish(self, writer: leaves.Writer, step: int, described: dict[str, Any], number: int) -> None:
        partial, rank = self._folder(step).with_suffix(".partial"), jax.process_index()
        barrier = ocp.multihost.get_barrier_sync_fn()
        try:
            writer.finish()
            storage.write_json(
                partial / f"files.{rank}", manifest.describe(partial, _written_by(rank, partial))
            )
            barrier(key=f"shunter/save/{number}/written", timeout_ms=_BARRIER_MILLISECONDS)
            if rank == 0:
                self._commit(partial, step, described)
            barrier(key=f"shunter/save/{number}/committed", timeout_ms=_BARRIER_MILLISECONDS)
        except BaseException as error:
            self._failure = self._named(step, error)
            self._failure.__cause__ = error
            if jax.process_count() == 1:
                shutil.rmtree(partial, ignore_errors=True)

    def _commit(self, partial: Path, step: int, described: dict[str, Any]) -> None:
        files: dict[str, Any] = {}
        for listing in (partial / f"files.{rank}" for rank in range(jax.process_count())):
            files |= json.loads(listing.read_bytes())
            listing.unlink()
        manifest.write(partial, step=step, leaves=described, files=files)
        partial.rename(self._folder(step))
        storage.sync_folder(self._directory)
        for old in map(self._folder, self.steps()[: -self._keep] if self._keep else []):
            shutil.rmtree(old.rename(old.with_suffix(".partial")))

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


def _damage(folder: Path) -> str | None:
    try:
        manifest.verify(folder, jax.process_index(), jax.process_count())
    except manifest.Damaged as damage:
        return str(damage)
    return None


def _set_aside(folder: Path, damage: str) -> None:
    names = (folder.with_suffix(".damaged" + f"-{number}" * (number > 1)) for number in itertools.count(1))
    aside = folder.rename(next(name for name in names if not name.exists()))
    _logger.warning("The checkpoint %s is damaged: %s. It is kept as %s.", folder, damage, aside.name)
