"""The documents or examples in a file, read as a stream."""

import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from shunter.launch.data import examples, fields, files, records
from shunter.launch.data.examples import Example
from shunter.launch.data.records import Record, Records
from shunter.launch.errors import UsageError

# A document comes in parts, so that none has to fit in memory. Read each to its end before the next.
type Document = Iterable[str] | Iterable[np.ndarray]

_TOKENS_AT_ONCE = 1 << 20


class Reader:
    """Reads files into documents or examples, and notes which fields it took.

    Args:
        field: That of the text. If it is given, or with `text_only`, no record is taken for an example.
    """

    def __init__(
        self, field: str | None, vocab_size: int, *, refuse_ambiguous: bool, text_only: bool
    ) -> None:
        self._field, self._vocab_size = field, vocab_size
        self._refuse_ambiguous, self._text_only = refuse_ambiguous, text_only or field is not None
        self.ambiguity: str | None = None  # Of the first record that would have been refused.
        self.fields_used: set[str] = set()
        self.fields_unused: set[str] = set()  # Those of examples that hold prose.

    def read(self, path: Path, stream: Any) -> Iterator[Document | Example]:
        """Yields what is in `stream`, the content of `path` from `files.decompressed`."""
        match files.kind(path, stream.peek(64)):
            case "text":
                yield _trimmed(part for _, part in records.text(path, stream, by_line=False))
            case "json":
                yield from self._records(records.of_json(path, stream))
            case "csv":
                # A table with no header would lose its first row to a guess.
                yield from self._records(records.of_csv(path, stream), may_guess=False)
            case "parquet":
                yield from self._records(records.of_parquet(path, stream, self._wants))
            case "npy":
                yield from self._tokens(path, stream)

    def _wants(self, column: str) -> bool:
        name = column.strip().lower()
        return name in (*examples.FIELDS, (self._field or "").lower()) or fields.is_named_content(column)

    def _records(self, rows: Records, may_guess: bool = True) -> Iterator[Document | Example]:
        """The first record tells what the file holds."""
        if first := next(rows, None):
            rows = itertools.chain([first], rows)
            if not self._text_only and examples.format_of(*first):
                yield from itertools.starmap(self._example, rows)
            else:
                yield from self._texts(rows, may_guess)

    def _example(self, where: str, record: Record) -> Example:
        if not (names := examples.format_of(where, record)):
            raise UsageError(
                f"{where}: it is no example, as the first record is: it has {fields.listed(record.names)}. "
                "Give it the same fields."
            )
        used = examples.USED[names[0]]
        plain = [name.strip().lower() for name in record.names]
        if twice := next((name for name in used if plain.count(name) > 1), None):
            raise UsageError(f"{where}: the field {twice!r} is there twice. Keep one.")
        self.fields_used.update(names)
        self.fields_unused.update(
            name
            for name in record
            if name.strip().lower() not in used and fields.holds_prose({name: record[name]})
        )
        return examples.read(where, record, names)

    def _texts(self, rows: Records, may_guess: bool) -> Iterator[Document]:
        field, guessed = None, False
        for where, record in rows:
            strings = [name for name, value in record.items() if isinstance(value, str | bytes)]
            if field is None:
                # Beside a list or an object, a lone string is just its label.
                flat = may_guess and not any(isinstance(value, list | dict) for value in record.values())
                try:
                    field = fields.choose(where, record.names, strings * flat, self._field)
                except UsageError as error:
                    hint = "" if may_guess else " A table's first row must be its header."
                    raise UsageError(f"{error}{hint}") from None
                guessed = self._field is None and not fields.is_usual(field)
                self.fields_used.add(field)
            elif guessed and (rivals := [name for name in strings if name != field]):
                raise UsageError(
                    f"{where}: it has text in {rivals[0]!r}, and the first record has none there, so that "
                    f"{field!r} was taken for the text. Name the field with --text-field."
                )
            if (count := record.names.count(field)) != 1:
                raise UsageError(
                    f"{where}: the field {field!r} is {'there twice' if count else 'missing'}; the record "
                    f"has {fields.listed(record.names)}. Give each record one {field!r}."
                )
            if self._field is None and len(record) > 1 and not self.ambiguity:
                self.ambiguity = fields.ambiguity(where, field, record.items())
                if self.ambiguity and self._refuse_ambiguous:
                    raise UsageError(self.ambiguity)
            yield [_checked_text(record[field], field, where)]

    def _tokens(self, path: Path, stream: IO[bytes]) -> Iterator[Document]:
        shape, dtype = _array_header(path, stream)

        def parts(first: int, count: int) -> Iterator[np.ndarray]:
            # Of equal lengths, so that the last is long enough to hold all of a row's padding.
            length = math.ceil(count / math.ceil(count / _TOKENS_AT_ONCE))
            for start in range(first, first + count, length):
                size = min(length, first + count - start) * dtype.itemsize
                if len(data := stream.read(size)) != size:
                    raise UsageError(f"{path} ends before its {math.prod(shape):,} tokens do. Copy it again.")
                tokens = np.frombuffer(data, dtype)
                if (outside := np.flatnonzero((tokens < 0) | (tokens >= self._vocab_size))).size:
                    raise UsageError(
                        f"{path}: token {tokens[outside[0]]}, at index {start + outside[0]}, is outside the "
                        f"model's vocabulary of {self._vocab_size}. Tokenise with this model's tokenizer."
                    )
                yield tokens

        for row in range(math.prod(shape[:-1]) if shape[-1] else 0):
            yield parts(row * shape[-1], shape[-1])
        if stream.read(1):
            raise UsageError(f"{path} holds more than one array. Save each in a file of its own.")


def _trimmed(chunks: Iterable[str]) -> Iterator[str]:
    """Drops the blank lines before a text and the white space after it, on which editors differ."""
    held: list[str] = []
    started = False
    for chunk in chunks:
        if body := chunk.rstrip(" \t\n\x1a"):
            text = "".join([*held, body])
            if not started:
                text, started = text[text.rfind("\n", 0, len(text) - len(text.lstrip(" \t\n"))) + 1 :], True
            yield text
            held.clear()
        held.append(chunk[len(body) :])


def _checked_text(value: Any, field: str, where: str) -> str:
    if value is None:
        return ""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise UsageError(f"{where}: the field {field!r} is not UTF-8 text. Write it again.") from None
    if not isinstance(value, str):
        kind = "object" if isinstance(value, dict) else type(value).__name__
        raise UsageError(
            f"{where}: the field {field!r} is of type {kind}, not text. Name another with --text-field."
        )
    utf8(value, where)
    return value


def utf8(text: str, where: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"{where}: {text[error.start]!a} is half of a character that was cut in two. Remove it."
        ) from None


def _array_header(path: Path, stream: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    try:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, by_columns, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, by_columns, dtype = np.lib.format.read_array_header_2_0(stream)
    except ValueError as error:
        raise UsageError(f"{path} is not a NumPy array ({error}). Write it with numpy.save.") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or by_columns:
        raise UsageError(
            f"{path} holds {dtype} of shape {shape}{' in Fortran order' * by_columns}. Save the tokens as "
            "integers in C order, either [tokens] or [documents, tokens]."
        )
    return shape, dtype
