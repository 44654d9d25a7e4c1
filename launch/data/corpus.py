"""The tokens of all the data, made once and kept in memory-mapped files."""

import contextlib
import dataclasses
import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from shunter.launch import lifeline, storage
from shunter.launch.console import Console
from shunter.launch.data import files
from shunter.launch.data.documents import Document, Reader
from shunter.launch.data.tokenizer import Tokenizer
from shunter.launch.errors import UsageError

_VERSION = 2  # Raise it when the same files would give other tokens.
_START = np.dtype("<i8")
_WAIT_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class Corpus:
    tokens: np.ndarray
    starts: np.ndarray  # Where each document begins, from 0 upwards.
    digest: str = ""  # Of both. It is the same for the same text, however that was saved.


def load(patterns: Sequence[str], tokenizer: Tokenizer, field: str | None, console: Console) -> Corpus:
    """Returns the corpus of `patterns`, or Python's own help text if there are none."""
    paths = files.find(patterns, console.say)
    names = [[str(path.resolve()), path.name] for path in paths] or _digest(_python_topics())
    # A changed file replaces its entry, so that old tokens do not pile up.
    entry = storage.cache_folder("tokens") / _digest([_VERSION, names, tokenizer.identity, field])
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with _turn(entry.with_suffix(".lock"), console):
            index = _valid_index(entry, paths) or _build(entry, paths, tokenizer, field)
            tokens = np.memmap(entry / "tokens", index["dtype"], "r")
            corpus = Corpus(tokens, np.memmap(entry / "starts", _START, "r"), index["digest"])
    except OSError as error:
        raise UsageError(
            f"Cannot keep the tokens in {entry.parent}: {error.strerror or error}. Make room there, or set "
            "SHUNTER_CACHE_DIR to another folder."
        ) from None
    console.say(
        f"data: {corpus.tokens.size:,} {tokenizer.name} in {corpus.starts.size:,} documents, from "
        + (f"{len(paths)} files" if len(paths) > 1 else str(paths[0]) if paths else "Python's help topics")
        + (f", field {', '.join(map(repr, index['fields']))}" if index["fields"] else "")
        + (f"; left out {index['empty']:,} empty documents" if index["empty"] else "")
    )
    return corpus


@contextlib.contextmanager
def _turn(path: Path, console: Console) -> Iterator[None]:
    """Of the ranks that share a cache, one does the work, and the others wait here."""
    lock, told = filelock.FileLock(path), False
    while not lock.is_locked:
        try:
            lock.acquire(timeout=_WAIT_SECONDS)
        except filelock.Timeout:
            lifeline.preparing()
            if not told:
                console.say("data: waiting for another process, which is tokenising the same files")
                told = True
    try:
        yield
    finally:
        lock.release()


def _python_topics() -> list[str]:
    from pydoc_data.topics import topics

    return [topics[name] for name in sorted(topics)]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _stamps(paths: Iterable[Path]) -> list[list[int]]:
    # The change time moves even when a copy keeps the size and puts the modification time back.
    return [[s.st_size, s.st_mtime_ns, s.st_ctime_ns] for s in map(Path.stat, paths)]


def _valid_index(entry: Path, paths: Sequence[Path]) -> dict[str, Any] | None:
    try:
        index = json.loads((entry / "index.json").read_bytes())
        whole = all((entry / name).stat().st_size == size for name, size in index["sizes"].items())
        return index if whole and index["stamps"] == _stamps(paths) else None
    except (FileNotFoundError, ValueError, KeyError):
        return None


def _documents(paths: Sequence[Path], reader: Reader) -> Iterator[Document]:
    if not paths:
        yield from ([topic] for topic in _python_topics())
        return
    done = 0
    # Whichever rank does the work shows it.
    with Console().bar("tokenising", sum(path.stat().st_size for path in paths)) as show:

        def watched(document: Document) -> Iterator[Any]:
            with files.naming_errors(path):
                for part in document:
                    show(done + file.tell())
                    lifeline.preparing()
                    yield part

        for path in paths:
            with files.naming_errors(path), path.open("rb") as file:
                yield from map(watched, reader.read(path, files.decompressed(file)))
            done += path.stat().st_size


def _build(entry: Path, paths: Sequence[Path], tokenizer: Tokenizer, field: str | None) -> dict[str, Any]:
    stamps, reader = _stamps(paths), Reader(field, tokenizer.vocab_size)
    dtype = np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<")
    # Jobs that have the old files mapped keep them. The index is written last, and commits the new ones.
    shutil.rmtree(entry, ignore_errors=True)
    entry.mkdir(exist_ok=True)
    try:
        count, digest = _write(entry, tokenizer.encode(_documents(paths, reader)), dtype)
        if count < 2:
            where = str(paths[0]) if len(paths) == 1 else f"The {len(paths)} files of --data"
            raise UsageError(
                f"{where}: the corpus is empty, or has only one token. Give files that hold text."
            )
        if field is not None and not reader.fields_used:
            raise UsageError(
                f"--text-field is {field!r}, but no data was read as JSON Lines or Parquet. Give such files "
                "the extension .jsonl or .parquet, or leave the flag out."
            )
        for path, before, after in zip(paths, stamps, _stamps(paths), strict=True):
            if before != after:
                raise UsageError(f"{path} changed while it was being read. Run again when it is complete.")
        index = {
            "stamps": stamps,
            "sizes": {name: (entry / name).stat().st_size for name in ("tokens", "starts")},
            "dtype": dtype.str,
            "digest": digest,
            "fields": sorted(reader.fields_used),
            "empty": tokenizer.empty_documents,
        }
        storage.write_json(entry / "index.json", index)
    except BaseException:
        shutil.rmtree(entry, ignore_errors=True)
        raise
    return index


def _write(entry: Path, runs: Iterable[tuple[np.ndarray, bool]], dtype: np.dtype) -> tuple[int, str]:
    count, starting = 0, False
    of_tokens, of_starts = hashlib.sha256(), hashlib.sha256()
    with (entry / "tokens").open("wb") as tokens, (entry / "starts").open("wb") as starts:
        for run, starts_document in runs:
            starting |= starts_document
            if not run.size:
                continue
            if starting:
                starts.write(start := count.to_bytes(_START.itemsize, "little"))
                of_starts.update(start)
            tokens.write(data := run.astype(dtype).tobytes())
            of_tokens.update(data)
            count, starting = count + run.size, False
        storage.sync(tokens)
        storage.sync(starts)
    return count, hashlib.sha256(of_tokens.digest() + of_starts.digest()).hexdigest()
