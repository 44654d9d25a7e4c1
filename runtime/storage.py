"""Where caches live, who may read what is written, locks, and writes that a crash cannot leave half done."""

import contextlib
import errno
import fcntl
import json
import math
import os
import stat
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import filelock

PRIVATE = 0o077  # The permission bits of everyone but the owner.
LEASE_SECONDS = 30.0

_POLL_SECONDS = 0.5


def cache_folder(name: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shunter")
    return Path(os.path.expanduser(os.environ.get("SHUNTER_CACHE_DIR") or default), name).absolute()


def sync(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Makes the names in `folder` survive a loss of power."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def write_json(path: Path, value: Any) -> None:
    """Afterwards `path` holds either what it held before or all of `value`."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("w") as file:
        json.dump(value, file, indent=1)
        file.write("\n")
        sync(file)
    partial.replace(path)
    sync_folder(path.parent)


def make_folder(path: Path, hidden: int = PRIVATE) -> None:
    """Makes `path` without the permission bits `hidden`. Parents, and a folder that exists, keep theirs."""
    path.mkdir(0o777 & ~hidden, parents=True, exist_ok=True)


def bits_to_hide(sources: Iterable[Path], destination: Path) -> int:
    """The permission bits that would let someone read in `destination` who cannot read all of `sources`."""
    destination = destination.resolve()
    above = [destination, *destination.parents]
    home = next(folder for folder in above if folder.exists()).stat()
    group = home.st_gid if home.st_mode & stat.S_ISGID else os.getegid()
    files = {path.resolve() for path in sources}
    # A closed folder that is above the destination too guards both alike.
    folders = {folder for path in files for folder in path.parents}.difference(above)
    hidden = 0
    for path in files | folders:
        status = path.stat()
        needed = 0o011 if stat.S_ISDIR(status.st_mode) else 0o044
        if status.st_mode & needed != needed:
            # With an access control list, the group's bits are only a ceiling for those whom it names.
            shared = status.st_gid == group and status.st_mode & needed & 0o070 and not _has_acl(path)
            hidden |= 0o007 if shared else PRIVATE
    return hidden


def _has_acl(path: Path) -> bool:
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except (OSError, AttributeError):  # The file system has no attributes, or this is not Linux.
        return False


@contextlib.contextmanager
def hiding(bits: int) -> Iterator[None]:
    """Adds `bits` to the process's umask, which also reaches the files that libraries write."""
    before = os.umask(PRIVATE)
    os.umask(before | bits)
    try:
        yield
    finally:
        os.umask(before)


def has_flock(folder: Path) -> bool:
    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True


class Busy(Exception):
    """A living process holds the lock."""


@contextlib.contextmanager
def locked(
    path: Path, *, patience: float = math.inf, waiting: Callable[[], None] = lambda: None
) -> Iterator[Callable[[], bool]]:
    """Holds the lock `path`, which a holder that dies gives up on any file system.

    Without `flock`, as on Lustre or NFS mounted so, the lock is a lease that a thread renews, and others take
    it once it has not been renewed for `LEASE_SECONDS`.

    Args:
        path: A file, in a folder that exists.
        patience: Seconds to wait for a living holder, before `Busy` is raised.
        waiting: Called twice a second while another holds the lock.

    Yields:
        A function that says whether the lock was lost, as a lease is while its holder is suspended.
    """
    with path.open("ab") as file:
        lease = None
        deadline = time.monotonic() + patience
        while True:
            try:
                if lease is None:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                else:
                    lease.acquire(timeout=_POLL_SECONDS)
                break
            except filelock.Timeout:
                pass
            except BlockingIOError:
                time.sleep(_POLL_SECONDS)
            except OSError:  # File systems differ in how they say that they have no flock.
                if lease is not None:
                    raise
                lease = filelock.SoftFileLease(
                    f"{path}.lease", lease_duration=LEASE_SECONDS, heartbeat_interval=LEASE_SECONDS / 10
                )
                deadline += 1.2 * LEASE_SECONDS
                continue
            if time.monotonic() >= deadline:
                raise Busy(path)
            waiting()
        try:
            yield lambda: lease is not None and lease.compromise is not None
        finally:
            if lease is None:
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if a forked child has the file.
            else:
                lease.release()
