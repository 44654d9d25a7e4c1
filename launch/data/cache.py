"""Where tokens are kept between runs, in a folder that other machines and users may share.

An entry is a folder that only its owner can read. It is named after the content of its files, so machines
that each have a copy of the data share it, and it is never changed once its index is written. A process
claims an entry for as long as it maps it, since on NFS a file that is deleted vanishes under its readers.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from shunter.launch.console import Console
from shunter.launch.data import files
from shunter.launch.distributed import heartbeat
from shunter.launch.errors import UsageError
from shunter.runtime import storage

_HOUR = 3600.0
_CLAIM_SECONDS = 24 * _HOUR  # A claim is renewed each hour. Its holder may be suspended for a while.
_UNUSED_SECONDS = 14 * 24 * _HOUR
_ENTRY = re.compile("[0-9a-f]{32}(-[0-9a-f]{8})?")  # The first release had no second part.
_INDEX = "index.json"


class Entry:
    """A folder of the cache, which nobody removes before `release`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.index: dict[str, Any] = {}
        # Beside the folder, so that the claim can come first.
        self._claim = folder.with_name(f"{folder.name}.{secrets.token_hex(4)}.claim")
        _write(self._claim, {"machine": _machine(), "pid": os.getpid()})
        self._released = threading.Event()
        threading.Thread(target=self._renew, daemon=True).start()

    def release(self) -> None:
        self._released.set()
        with contextlib.suppress(OSError):
            self._claim.unlink()
            os.utime(self.folder)

    def _renew(self) -> None:
        while not self._released.wait(_HOUR):
            with contextlib.suppress(OSError):
                os.utime(self._claim)
                os.utime(self.folder)


def digest(value: Any) -> str:
    """Of a JSON value. Run folders store some, so it must not change."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def fetch(
    recipe: Any, paths: Sequence[Path], build: Callable[[Path], dict[str, Any]], console: Console
) -> Entry:
    """What `recipe` makes of the files. If that is new, `build` fills its folder and gives its index."""
    root = storage.cache_folder("tokens")
    root.mkdir(parents=True, exist_ok=True)
    recipe = [os.getuid(), recipe, [path.suffixes for path in paths]]
    stamps = _stamps(path.resolve() for path in paths)
    # An entry has one such note for each copy of its files, which saves reading them at every start.
    note = f"{digest(['source', recipe, stamps])}.source"
    waiting = functools.cache(
        lambda: console.say("data: waiting for another process, which is tokenising the same files")
    )

    def checked_build(folder: Path) -> dict[str, Any]:
        index = build(folder)
        _require_unchanged(paths, stamps)
        return index

    with _turn(root / note, waiting):
        if not (entry := _first_whole(path.parent for path in root.glob(f"*/{note}"))):
            key = digest([recipe, [_content(path) for path in paths]])
            _require_unchanged(paths, stamps)
            with _turn(root / key, waiting):
                entry = _first_whole(root.glob(f"{key}-????????")) or _make(root, key, checked_build)
            _write(entry.folder / note, {"host": socket.gethostname(), "stamps": stamps})
    _sweep(root)
    return entry


@contextlib.contextmanager
def _turn(name: Path, waiting: Callable[[], None]) -> Iterator[None]:
    """One process does the work, and the others wait. Should a lock not hold, the work is only done twice."""

    def alive() -> None:
        heartbeat.preparing()
        waiting()

    path = name.with_suffix(".lock")
    with storage.locked(path, waiting=alive):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _stamps(paths: Iterable[Path]) -> list[list[Any]]:
    # The change time moves even when a copy keeps the size and puts the modification time back.
    return [[str(path), (s := path.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns] for path in paths]


def _require_unchanged(paths: Sequence[Path], stamps: list[list[Any]]) -> None:
    for path, before in zip(paths, stamps, strict=True):
        with files.naming_errors(path):
            if _stamps([path.resolve()]) != [before]:
                raise UsageError(f"{path} changed while it was being read. Run again when it is complete.")


def _content(path: Path) -> str:
    content = hashlib.sha256()
    with files.naming_errors(path), path.open("rb") as file:
        while block := file.read(1 << 20):
            content.update(block)
            heartbeat.preparing()
    return content.hexdigest()


def _write(path: Path, value: Any) -> None:
    path.touch(0o600)
    path.write_text(json.dumps(value))


def _first_whole(folders: Iterable[Path]) -> Entry | None:
    for folder in sorted(folders):
        entry = Entry(folder)
        if index := _whole_index(folder):
            entry.index = index
            os.utime(folder)
            return entry
        entry.release()
    return None


def _whole_index(folder: Path) -> dict[str, Any] | None:
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        return (
            index if all((folder / name).stat().st_size == n for name, n in index["sizes"].items()) else None
        )
    except (OSError, ValueError, KeyError):
        return None


def _make(root: Path, key: str, build: Callable[[Path], dict[str, Any]]) -> Entry:
    _sweep(root)  # The tokens of the files as they were before may be taking the room.
    entry = Entry(root / f"{key}-{secrets.token_hex(4)}")
    try:
        storage.make_folder(entry.folder)
        entry.index = build(entry.folder)
        entry.index["sizes"] = {path.name: path.stat().st_size for path in entry.folder.iterdir()}
        _write(entry.folder / _INDEX, entry.index)
    except BaseException:
        shutil.rmtree(entry.folder, ignore_errors=True)
        entry.release()
        raise
    return entry


def _sweep(root: Path) -> None:
    """Removes this user's entries that are of no more use, and that nobody claims."""
    for folder in list(root.iterdir()):
        with contextlib.suppress(OSError):  # Another process may be sweeping too.
            if not _ENTRY.fullmatch(folder.name) or (status := folder.lstat()).st_uid != os.getuid():
                continue
            if status.st_mode & storage.PRIVATE:
                folder.chmod(0o700)
            unused = time.time() - status.st_mtime > _UNUSED_SECONDS
            # A job of the first release claims nothing, so only their age can tell that its entries are free.
            if _is_claimed(folder) or not (unused or ("-" in folder.name and _is_outdated(folder))):
                continue
            # Whoever claims it from here on finds no index, and whoever did just before is seen now.
            (folder / _INDEX).unlink(missing_ok=True)
            if not _is_claimed(folder):
                shutil.rmtree(folder)
                folder.with_suffix(".lock").unlink(missing_ok=True)


def _is_outdated(folder: Path) -> bool:
    """Whether it was never finished, or each copy of its files has been changed or deleted."""

    def stands(note: Path) -> bool:
        try:
            source = json.loads(note.read_bytes())
            return _stamps(Path(stamp[0]) for stamp in source["stamps"]) == source["stamps"]
        except FileNotFoundError:
            return note.exists() and source["host"] != socket.gethostname()
        except ValueError:
            return False

    return not (_whole_index(folder) and any(map(stands, folder.glob("*.source"))))


def _is_claimed(folder: Path) -> bool:
    claimed = False
    for claim in folder.parent.glob(f"{folder.name}.*.claim"):
        with contextlib.suppress(FileNotFoundError):
            alive = time.time() - claim.stat().st_mtime < _CLAIM_SECONDS
            with contextlib.suppress(ValueError):  # It is still being written.
                if (holder := json.loads(claim.read_bytes()))["machine"] == _machine():
                    alive = psutil.pid_exists(holder["pid"])
            if not alive:
                claim.unlink()
            claimed |= alive
    return claimed


def _machine() -> list[Any]:
    """Equal for two processes only if they see the same process ids. Containers may share a host's name."""
    namespace = Path("/proc/self/ns/pid")
    return [socket.gethostname(), int(psutil.boot_time()), namespace.exists() and namespace.stat().st_ino]
