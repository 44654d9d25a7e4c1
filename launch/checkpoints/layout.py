"""The names in a folder of checkpoints: commits, removes and sets aside, and touches nothing of others'."""

import contextlib
import itertools
import logging
import os
import re
import shutil
from pathlib import Path

from shunter.launch.checkpoints import manifest
from shunter.launch.errors import UsageError
from shunter.runtime import storage

_STEP = "([0-9]{8}|[1-9][0-9]{8,})"
_IN_A_DRAFT = re.compile(
    r"state(\.orbax-checkpoint-tmp)?|(checkpoint\.json|files\.[0-9]+)(\.partial)?|rank\.[0-9]+"
)

_logger = logging.getLogger("shunter")


class Layout:
    """In a job, only rank 0 uses this to change anything."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def folder(self, step: int) -> Path:
        return self.directory / f"{step:08}"

    def draft(self, step: int) -> Path:
        return self.directory / f"{step:08}.partial"

    def steps(self) -> list[int]:
        """The checkpoints that were committed, whole or not, oldest first."""
        return [
            step
            for step in self._numbered("")
            if _is_checkpoint(self.folder(step)) and not self._is_half_committed(step)
        ]

    def aside(self) -> list[Path]:
        """The checkpoints that were set aside as damaged."""
        return [self.folder(step).with_suffix(".damaged") for step in self._numbered(r"\.damaged")]

    def clear_drafts(self) -> None:
        """Removes what an interrupted save or removal has left."""
        for step in self._numbered(r"\.partial"):
            draft = self.draft(step)
            if draft.is_symlink() or not all(map(_IN_A_DRAFT.fullmatch, os.listdir(draft))):
                continue
            if self._is_half_committed(step):
                _delete(self.folder(step), _written(draft))
            shutil.rmtree(draft)

    def begin(self, step: int) -> None:
        for path in (self.folder(step), self.draft(step)):
            if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
                raise UsageError(f"Cannot save step {step}: {path} is no checkpoint of ours. Move it away.")
        self.draft(step).mkdir(parents=True, exist_ok=True)

    def commit(self, step: int) -> None:
        _move(self.draft(step), self.folder(step))
        storage.sync_folder(self.directory)

    def keep_newest(self, count: int) -> None:
        for step in self.steps()[:-count]:
            self.remove(step)

    def remove(self, step: int) -> None:
        """Deletes the files that the checkpoint lists. Other files stay, and so does a link to one."""
        folder = self.folder(step)
        if folder.is_symlink() or not (written := _written(folder)):
            return
        if {path.relative_to(folder) for path in _files(folder)} <= written:
            with contextlib.suppress(OSError):  # Where it can, it vanishes all at once.
                folder = folder.rename(self.draft(step))
        _delete(folder, written)

    def set_aside(self, step: int, why: str) -> None:
        """Renames a checkpoint that cannot be used to `STEP.why`, so that the step can be saved again."""
        folder = self.folder(step)
        names = (folder.with_suffix(f".{why}" + f"-{number}" * (number > 1)) for number in itertools.count(1))
        _move(folder, aside := next(name for name in names if not os.path.lexists(name)))
        _logger.warning("The %s checkpoint %s is kept as %s.", why, folder, aside.name)

    def _numbered(self, suffix: str) -> list[int]:
        names = os.listdir(self.directory) if self.directory.exists() else []
        found = filter(None, (re.fullmatch(_STEP + suffix, name) for name in names))
        return sorted(int(match[1]) for match in found if (self.directory / match[0]).is_dir())

    def _is_half_committed(self, step: int) -> bool:
        return (self.draft(step) / manifest.NAME).exists() and not (
            self.folder(step) / manifest.NAME
        ).exists()


def _is_checkpoint(folder: Path) -> bool:
    """Either sign will do, since the other may be what is damaged or not yet copied."""
    with contextlib.suppress(FileNotFoundError), (folder / manifest.NAME).open("rb") as file:
        if re.match(rb'\{\s*"format": [0-9]+,\s*"step"', file.read(64)):
            return True
    # Orbax's own manager also writes STEP/state, with this file beside it.
    return any(folder.glob("state/*ocdbt*")) and not (folder / "_CHECKPOINT_METADATA").exists()


def _written(folder: Path) -> set[Path]:
    """The relative paths of a checkpoint's files, or none if there is no telling."""
    try:
        return set(map(Path, [manifest.NAME, *manifest.read(folder)["files"]]))
    except (manifest.Damaged, UsageError):
        return set()


def _files(folder: Path) -> list[Path]:
    """The manifest comes last: it commits a checkpoint, and lists what is left to delete."""
    found = (parent / name for parent, _, names in folder.walk() for name in names)
    return sorted(found, key=lambda path: path == folder / manifest.NAME)


def _delete(folder: Path, written: set[Path]) -> None:
    for path in _files(folder):
        if path.relative_to(folder) in written:
            path.unlink()
    _delete_empty_folders(folder)


def _delete_empty_folders(folder: Path) -> None:
    for parent, _, _ in folder.walk(top_down=False):
        with contextlib.suppress(OSError):
            parent.rmdir()


def _move(source: Path, target: Path) -> None:
    try:
        source.rename(target)
    except OSError:  # A mounted bucket renames files alone, and each kind has its own error for a folder.
        for path in _files(source):
            (moved := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(moved)
            storage.sync_folder(moved.parent)
        _delete_empty_folders(source)
