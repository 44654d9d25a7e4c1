"""The tokens of all the data, made once and kept in memory-mapped files."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shunter.launch.console import Console
from shunter.launch.data import cache, fields, files, screening
from shunter.launch.data.documents import Document, Reader, utf8
from shunter.launch.data.examples import Example
from shunter.launch.data.tokenizer import Tokenizer
from shunter.launch.distributed import heartbeat
from shunter.launch.errors import UsageError
from shunter.runtime import storage

_VERSION = 6  # Raise it when the same files would give other tokens, or be refused.
_START = np.dtype("<i8")


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Documents of text, which may be cut anywhere, or examples, which stay whole."""

    tokens: np.ndarray
    starts: np.ndarray  # Where each document or example begins, from 0 upwards.
    digest: str = ""  # Of the arrays. It is the same for the same text, however that was saved.
    text_digest: str = ""  # Of the documents as they were read, whatever tokens were made of them.
    fields: frozenset[str] = frozenset()  # Those that held the text.
    counted: np.ndarray | None = None  # Only for examples: whether each token counts in the loss.
    longest: str = ""  # Where the longest example is.
    has_chats: bool = False

    @property
    def has_examples(self) -> bool:
        return self.counted is not None

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts, append=self.tokens.size)

    def example(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Its tokens, and which of them count."""
        assert self.counted is not None
        span = slice(self.starts[number], self.starts[number] + self.lengths[number])
        return np.asarray(self.tokens[span], np.int32), np.asarray(self.counted[span])


def load(
    patterns: Sequence[str],
    tokenizer: Tokenizer,
    field: str | None,
    console: Console,
    *,
    resuming: bool = False,
    text_only: bool = False,
    label: str = "data",
) -> Corpus:
    """Returns the corpus of `patterns`, or Python's own help text if there are none.

    A file that is not data stops a new run. A run that is `resuming` leaves it out, since its own record of
    the corpus tells whether anything is missing. With `text_only`, no record is taken for an example.
    """
    paths, screen = files.find(patterns, console.say), "skip" if resuming else "refuse"
    corpus, index = of_files(paths, tokenizer, field, console, screen=screen, text_only=text_only)
    for number, cause in index["not_data"]:
        if not resuming:
            raise UsageError(f"{paths[number]} {cause}")
        console.say(f"{label}: left out {paths[number]}, which {cause}")
    if index["ambiguity"]:
        if not resuming:
            raise UsageError(index["ambiguity"])
        console.say(f"{label}: the run keeps to its field. A new one would be refused: {index['ambiguity']}")
    count, kind = len(paths) - len(index["not_data"]), "examples" if corpus.has_examples else "documents"
    console.say(
        f"{label}: {corpus.tokens.size:,} {tokenizer.name} in {corpus.starts.size:,} {kind}, from "
        + (f"{count} files" if len(paths) > 1 else str(paths[0]) if paths else "Python's help topics")
        + (f", field {', '.join(map(repr, index['fields']))}" if index["fields"] else "")
        + (f"; left out {index['empty']:,} empty documents" if index["empty"] else "")
    )
    for note in index["notes"]:
        console.say(f"{label}: {note}")
    return corpus


def unscreened(patterns: Sequence[str], tokenizer: Tokenizer, field: str | None) -> Corpus | None:
    """The text, with the files that are not data. None if one of them cannot be read."""
    console = Console(silent=True)
    try:
        return of_files(files.find(patterns, console.say), tokenizer, field, console, screen=None)[0]
    except UsageError:
        return None


def of_files(
    paths: Sequence[Path],
    tokenizer: Tokenizer,
    field: str | None,
    console: Console,
    *,
    screen: str | None,
    text_only: bool = True,
) -> tuple[Corpus, dict[str, Any]]:
    """The corpus and its index. `screen` is to "refuse" or "skip" what is not data, or None to read it."""
    recipe = [_VERSION, tokenizer.identity, field, screen is None, None if paths else _python_topics()]
    reader = Reader(field, tokenizer.vocab_size, refuse_ambiguous=screen == "refuse", text_only=text_only)
    # Nearly all text is the same either way, and a run that resumes should find its tokens in the cache.
    if text_only and screen and _would_be_examples(paths, field, tokenizer.vocab_size):
        recipe.append("text only")
    try:
        entry = cache.fetch(
            recipe, paths, lambda folder: _build(folder, paths, tokenizer, reader, field, screen), console
        )
        index = entry.index
        tokens = np.memmap(entry.folder / "tokens", index["dtype"], "r")
        weakref.finalize(tokens.base, entry.release)
        starts = np.memmap(entry.folder / "starts", _START, "r")
        counted = np.memmap(entry.folder / "counted", bool, "r") if index["longest"] else None
    except OSError as error:
        raise UsageError(
            f"Cannot keep the tokens in {storage.cache_folder('tokens')}: {error.strerror or error}. "
            "Make room there, or set SHUNTER_CACHE_DIR to another folder."
        ) from None
    # Other machines may have the files elsewhere.
    longest = f"{paths[index['longest'][0]]}{index['longest'][1]}" if index["longest"] else ""
    digests, names = (index["digest"], index["text_digest"]), frozenset(index["fields"])
    return Corpus(tokens, starts, *digests, names, counted, longest, index["has_chats"]), index


def _would_be_examples(paths: Sequence[Path], field: str | None, vocab_size: int) -> bool:
    reader = Reader(field, vocab_size, refuse_ambiguous=False, text_only=False)
    try:
        return any(isinstance(next(_contents([path], reader), None), Example) for path in paths)
    except UsageError:
        return True


def _python_topics() -> list[str]:
    from pydoc_data.topics import topics

    return [topics[name] for name in sorted(topics)]


def _contents(paths: Sequence[Path], reader: Reader) -> Iterator[Document | Example]:
    done = 0
    # Whichever rank does the work shows it.
    with Console().bar("tokenising", sum(path.stat().st_size for path in paths)) as show:

        def watched(parts: Iterable[Any]) -> Iterator[Any]:
            with files.naming_errors(path):
                for part in parts:
                    show(done + file.tell())
                    heartbeat.preparing()
                    yield part

        for path in paths:
            with files.naming_errors(path), path.open("rb") as file:
                for each in reader.read(path, files.decompressed(file)):
                    yield from watched([each]) if isinstance(each, Example) else [watched(each)]
            done += path.stat().st_size


def _hashed(document: Document, digest: Any) -> Iterator[Any]:
    empty = True
    for part in document:
        digest.update(part.encode() if isinstance(part, str) else part.astype("<u4").tobytes())
        empty &= not len(part)
        yield part
    digest.update(b"" if empty else b"\xff" * 4)  # Neither UTF-8 nor a token.


def _alike(first: Document | Example, rest: Iterable[Document | Example]) -> Iterator[Any]:
    for each in itertools.chain([first], rest):
        if isinstance(each, Example) != isinstance(first, Example):
            where = next(one.where for one in (first, each) if isinstance(one, Example))
            raise UsageError(
                f"{where}: it is an example, and another file holds plain text. Text is cut into rows and "
                "examples stay whole, so a run takes one kind. Name only the files of that kind."
            )
        yield each


def _build(
    folder: Path,
    paths: Sequence[Path],
    tokenizer: Tokenizer,
    reader: Reader,
    field: str | None,
    screen: str | None,
) -> dict[str, Any]:
    not_data = screening.not_data(paths, field) if screen else {}
    taken = [path for path in paths if path not in not_data]
    for path, cause in not_data.items():
        if screen == "refuse" or not taken:
            raise UsageError(f"{path} {cause}")
    contents: Iterator[Any] = _contents(taken, reader) if paths else ([topic] for topic in _python_topics())
    first: Any = next(contents, [])
    contents = _alike(first, contents)
    dtype, of_text = np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<"), hashlib.sha256()
    encoder, longest = tokenizer.of_examples(), (0, "")

    def hashed(example: Example) -> Example:
        text = json.dumps(vars(example.content), ensure_ascii=False, sort_keys=True, default=str)
        of_text.update(utf8(text, example.where))
        return example

    def runs_of_examples() -> Iterator[tuple[np.ndarray, bool, np.ndarray | None]]:
        nonlocal longest
        for where, tokens, counted in encoder.encode(map(hashed, contents)):
            longest = (tokens.size, where) if tokens.size > longest[0] else longest
            yield tokens, True, counted

    runs_of_text = ((*run, None) for run in tokenizer.encode(_hashed(each, of_text) for each in contents))
    count, digest = _write(folder, runs_of_examples() if isinstance(first, Example) else runs_of_text, dtype)
    if count < 2:
        where = str(paths[0]) if len(paths) == 1 else f"The {len(paths)} files of --data"
        if isinstance(first, Example):
            raise UsageError(
                f"{where}: no example has an answer to learn. Add those, or give --train-on all."
            )
        raise UsageError(f"{where}: the corpus is empty, or has only one token. Give files that hold text.")
    if field is not None and not reader.fields_used:
        raise UsageError(
            f"--text-field is {field!r}, but no data was read as JSON Lines, CSV or Parquet. Give such files "
            "the extension .jsonl, .csv or .parquet, or give --text-field '' to name none."
        )
    notes = [f"{number:,} examples {note}" for note, number in encoder.notes.items()]
    if reader.fields_unused:
        notes.append(
            f"no part of the examples, and not trained on: {fields.listed(sorted(reader.fields_unused))}"
        )
    places = (
        [n, longest[1].removeprefix(str(path))]
        for n, path in enumerate(paths)
        if longest[1].startswith(f"{path},")
    )
    return {
        "dtype": dtype.str,
        "digest": digest,
        "text_digest": of_text.hexdigest(),
        "fields": sorted(reader.fields_used),
        "ambiguity": reader.ambiguity,
        "empty": tokenizer.empty_documents,
        "not_data": [[number, not_data[path]] for number, path in enumerate(paths) if path in not_data],
        "notes": notes,
        "longest": next(places, None),
        "has_chats": encoder.has_chats,
    }


def _write(
    folder: Path, runs: Iterable[tuple[np.ndarray, bool, np.ndarray | None]], dtype: np.dtype
) -> tuple[int, str]:
    """A run is some tokens, whether they start a document, and for an example which of them count."""
    count, starting = 0, False
    outputs, digests = {}, {}
    with contextlib.ExitStack() as stack:

        def append(name: str, data: bytes) -> None:
            if name not in outputs:
                (folder / name).touch(0o600)
                outputs[name], digests[name] = (
                    stack.enter_context((folder / name).open("wb")),
                    hashlib.sha256(),
                )
            outputs[name].write(data)
            digests[name].update(data)

        for run, starts_document, counted in runs:
            starting |= starts_document
            if not run.size:
                continue
            append("tokens", run.astype(dtype).tobytes())
            if starting:
                append("starts", count.to_bytes(_START.itemsize, "little"))
            if counted is not None:
                append("counted", counted.tobytes())
            count, starting = count + run.size, False
        for output in outputs.values():
            storage.sync(output)
    return count, hashlib.sha256(b"".join(each.digest() for each in digests.values())).hexdigest()
