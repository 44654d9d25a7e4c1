"""The tokens of all the data, made once and kept in memory-mapped files."""

import dataclasses
import hashlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shunter.launch.console import Console
from shunter.launch.data import cache, files, screening
from shunter.launch.data.documents import Document, Reader
from shunter.launch.data.tokenizer import Tokenizer
from shunter.launch.distributed import heartbeat
from shunter.launch.errors import UsageError
from shunter.runtime import storage

_VERSION = 4  # Raise it when the same files would give other tokens, or be refused.
_START = np.dtype("<i8")


@dataclasses.dataclass(frozen=True)
class Corpus:
    tokens: np.ndarray
    starts: np.ndarray  # Where each document begins, from 0 upwards.
    digest: str = ""  # Of both. It is the same for the same text, however that was saved.
    text_digest: str = ""  # Of the documents as they were read, whatever tokens were made of them.
    fields: frozenset[str] = frozenset()  # Those that held the text.


def load(
    patterns: Sequence[str],
    tokenizer: Tokenizer,
    field: str | None,
    console: Console,
    *,
    resuming: bool = False,
) -> Corpus:
    """Returns the corpus of `patterns`, or Python's own help text if there are none.

    A file that is not data stops a new run. A run that is `resuming` leaves it out, since its own record of
    the corpus tells whether anything is missing.
    """
    paths = files.find(patterns, console.say)
    corpus, index = of_files(paths, tokenizer, field, console, screen="skip" if resuming else "refuse")
    for number, cause in index["not_data"]:
        if not resuming:
            raise UsageError(f"{paths[number]} {cause}")
        console.say(f"data: left out {paths[number]}, which {cause}")
    if index["ambiguity"]:
        if not resuming:
            raise UsageError(index["ambiguity"])
        console.say(
            f"data: the run keeps to its field, though a new one would be refused: {index['ambiguity']}"
        )
    count = len(paths) - len(index["not_data"])
    console.say(
        f"data: {corpus.tokens.size:,} {tokenizer.name} in {corpus.starts.size:,} documents, from "
        + (f"{count} files" if len(paths) > 1 else str(paths[0]) if paths else "Python's help topics")
        + (f", field {', '.join(map(repr, index['fields']))}" if index["fields"] else "")
        + (f"; left out {index['empty']:,} empty documents" if index["empty"] else "")
    )
    return corpus


def unscreened(patterns: Sequence[str], tokenizer: Tokenizer, field: str | None) -> Corpus | None:
    """With the files that are not data. None if one of them cannot be read."""
    console = Console(silent=True)
    try:
        return of_files(files.find(patterns, console.say), tokenizer, field, console, screen=None)[0]
    except UsageError:
        return None


def of_files(
    paths: Sequence[Path], tokenizer: Tokenizer, field: str | None, console: Console, *, screen: str | None
) -> tuple[Corpus, dict[str, Any]]:
    """The corpus and its index. `screen` is to "refuse" or "skip" what is not data, or None to read it."""
    recipe = [_VERSION, tokenizer.identity, field, screen is None, None if paths else _python_topics()]
    try:
        entry = cache.fetch(
            recipe, paths, lambda folder: _build(folder, paths, tokenizer, field, screen), console
        )
        tokens = np.memmap(entry.folder / "tokens", entry.index["dtype"], "r")
        weakref.finalize(tokens.base, entry.release)
        starts = np.memmap(entry.folder / "starts", _START, "r")
    except OSError as error:
        raise UsageError(
            f"Cannot keep the tokens in {storage.cache_folder('tokens')}: {error.strerror or error}. "
            "Make room there, or set SHUNTER_CACHE_DIR to another folder."
        ) from None
    index = entry.index
    return Corpus(tokens, starts, index["digest"], index["text_digest"], frozenset(index["fields"])), index


def _python_topics() -> list[str]:
    from pydoc_data.topics import topics

    return [topics[name] for name in sorted(topics)]


def _documents(paths: Sequence[Path], reader: Reader) -> Iterator[Document]:
    done = 0
    # Whichever rank does the work shows it.
    with Console().bar("tokenising", sum(path.stat().st_size for path in paths)) as show:

        def watched(document: Document) -> Iterator[Any]:
            with files.naming_errors(path):
                for part in document:
                    show(done + file.tell())
                    heartbeat.preparing()
                    yield part

        for path in paths:
            with files.naming_errors(path), path.open("rb") as file:
                yield from map(watched, reader.read(path, files.decompressed(file)))
            done += path.stat().st_size


def _hashed(document: Document, digest: Any) -> Iterator[Any]:
    empty = True
    for part in document:
        digest.update(part.encode() if isinstance(part, str) else part.astype("<u4").tobytes())
        empty &= not len(part)
        yield part
    digest.update(b"" if empty else b"\xff" * 4)  # Neither UTF-8 nor a token.


def _build(
    folder: Path, paths: Sequence[Path], tokenizer: Tokenizer, field: str | None, screen: str | None
) -> dict[str, Any]:
    not_data = screening.not_data(paths, field) if screen else {}
    taken = [path for path in paths if path not in not_data]
    for path, cause in not_data.items():
        if screen == "refuse" or not taken:
            raise UsageError(f"{path} {cause}")
    reader = Reader(field, tokenizer.vocab_size, refuse_ambiguous=screen == "refuse")
    documents = _documents(taken, reader) if paths else ([topic] for topic in _python_topics())
    dtype, of_text = np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<"), hashlib.sha256()
    count, digest = _write(folder, tokenizer.encode(_hashed(each, of_text) for each in documents), dtype)
    if count < 2:
        where = str(paths[0]) if len(paths) == 1 else f"The {len(paths)} files of --data"
        raise UsageError(f"{where}: the corpus is empty, or has only one token. Give files that hold text.")
    if field is not None and not reader.fields_used:
        raise UsageError(
            f"--text-field is {field!r}, but no data was read as JSON Lines or Parquet. Give such files "
            "the extension .jsonl or .parquet, or give --text-field '' to name none."
        )
    return {
        "dtype": dtype.str,
        "digest": digest,
        "text_digest": of_text.hexdigest(),
        "fields": sorted(reader.fields_used),
        "ambiguity": reader.ambiguity,
        "empty": tokenizer.empty_documents,
        "not_data": [[number, not_data[path]] for number, path in enumerate(paths) if path in not_data],
    }


def _write(folder: Path, runs: Iterable[tuple[np.ndarray, bool]], dtype: np.dtype) -> tuple[int, str]:
    count, starting = 0, False
    of_tokens, of_starts = hashlib.sha256(), hashlib.sha256()
    for name in ("tokens", "starts"):
        (folder / name).touch(0o600)
    with (folder / "tokens").open("wb") as tokens, (folder / "starts").open("wb") as starts:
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
