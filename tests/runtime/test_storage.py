"""Locks on any file system, and who may read what is made from a user's files."""

import errno
import fcntl
import os
import re
import socket
import stat
import threading

import pytest

from shunter.runtime import storage
from tests.support.processes import wait_for


def without_flock(monkeypatch, code=errno.ENOSYS):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(storage, "LEASE_SECONDS", 1.0)
    monkeypatch.setattr(storage, "_POLL_SECONDS", 0.05)


@pytest.mark.parametrize("code", [None, errno.ENOLCK])
def test_a_living_holder_keeps_the_lock_and_the_next_gets_it_afterwards(tmp_path, monkeypatch, code):
    if code:
        without_flock(monkeypatch, code)
    order, waited = [], threading.Event()

    def second():
        with storage.locked(tmp_path / "lock", waiting=waited.set):
            order.append("second")

    with storage.locked(tmp_path / "lock") as lost:
        with pytest.raises(storage.Busy), storage.locked(tmp_path / "lock", patience=0):
            pass
        (thread := threading.Thread(target=second)).start()
        waited.wait()
        order.append("first")
        assert not lost()
    thread.join()
    assert order == ["first", "second"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EOPNOTSUPP])
def test_without_flock_the_lock_of_a_dead_node_is_taken_over(tmp_path, monkeypatch, code):
    without_flock(monkeypatch, code)
    with storage.locked(tmp_path / "lock"):
        left = (tmp_path / "lock.lease").read_text()
    elsewhere, count = re.subn(re.escape(socket.gethostname()), "another-node", left)
    assert count
    (tmp_path / "lock.lease").write_text(elsewhere)
    with storage.locked(tmp_path / "lock", patience=2) as lost:
        assert not lost()
        (tmp_path / "lock.lease").unlink()
        wait_for(lost, "the holder to notice that its lease is gone")


@pytest.mark.parametrize(
    ("folder", "file", "hidden"),
    [
        (0o755, 0o644, 0),
        (0o711, 0o444, 0),
        (0o755, 0o600, 0o077),
        (0o755, 0o604, 0o077),
        (0o700, 0o644, 0o077),
        (0o755, 0o640, 0o007),
        (0o750, 0o644, 0o007),
    ],
)
def test_who_cannot_read_a_source_cannot_read_what_is_made_from_it(tmp_path, folder, file, hidden):
    (data := tmp_path / "data").mkdir()
    (data / "text").touch()
    (data / "text").chmod(file)
    data.chmod(folder)
    (tmp_path / "link").symlink_to(data / "text")
    for source in (data / "text", tmp_path / "link"):
        assert storage.bits_to_hide([source], tmp_path / "runs" / "a") == hidden


def test_a_source_that_is_open_to_another_group_is_not_opened_to_ours(tmp_path, monkeypatch):
    (tmp_path / "text").touch(0o640)
    monkeypatch.setattr(os, "getegid", lambda: (tmp_path / "text").stat().st_gid + 1)
    assert storage.bits_to_hide([tmp_path / "text"], tmp_path / "run") == 0o077


def test_a_new_folder_is_private_and_one_that_exists_keeps_its_mode(tmp_path):
    storage.make_folder(folder := tmp_path / "cache" / "tokens")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    folder.chmod(0o750)
    storage.make_folder(folder)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o750
