"""The records in a file of JSON Lines, a JSON array, CSV or Parquet, read as a stream."""

import contextlib
import csv
import io
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from shunter.launch.errors import UsageError

LONGEST_LINE = 128 << 20  # Characters. A whole book on one line is a few million.

_BLOCK = 1 << 16
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_BLANK = re.compile(r"[\s\x1a]*")
_DELIMITERS = ",;\t|"


class Record(dict[str, Any]):
    """`names` has the fields as they were written, among which a repeated one still shows."""

    def __init__(self, pairs: Iterable[tuple[str, Any]]) -> None:
        super().__init__(pairs := list(pairs))
        self.names = [name for name, _ in pairs]


type Records = Iterator[tuple[str, Record]]  # Each with its place, for messages.

_JSON = json.JSONDecoder(object_pairs_hook=Record, strict=False)


def text(path: Path, stream: Any, *, by_line: bool) -> Iterator[tuple[int, str]]:
    """Yields the text in parts, each with the number of its first line. Line ends become Unix ones."""
    encoding, number = json.detect_encoding(stream.peek(4)[:4]), 1
    # Bad bytes are let through as surrogates, so that their line can be named.
    lines = io.TextIOWrapper(
        stream, encoding, "surrogateescape" if encoding.startswith("utf-8") else "strict"
    )
    try:
        while part := lines.readline(LONGEST_LINE + 1) if by_line else lines.read(_BLOCK):
            if ("\0" in part or not part.isascii()) and (bad := _NOT_TEXT.search(part)):
                number += part.count("\n", 0, bad.start())
                cause = (
                    "it holds a zero byte, so the file is binary, damaged, or UTF-16 with no byte-order mark"
                    if bad[0] == "\0"
                    else f"byte {ord(bad[0]) % 256:#04x} is not UTF-8 text"
                )
                raise UsageError(
                    f"{path}, line {number}: {cause}. Save the file as UTF-8 (from Windows' default: iconv "
                    "-f cp1252 -t utf-8)."
                )
            yield number, part
            number += part.count("\n")
    except UnicodeError as error:
        raise UsageError(f"{path} is truncated or damaged ({error}). Save it again, as UTF-8.") from None
    finally:
        if not stream.closed:
            lines.detach()  # It would close the stream, which is the caller's.


def of_json(path: Path, stream: Any) -> Records:
    head = stream.peek(256)[:256]
    is_array = head.decode(json.detect_encoding(head), "ignore").lstrip().startswith("[")
    return _Array(path, stream).records() if is_array else _lines(path, stream)


def _too_long(where: str) -> UsageError:
    return UsageError(
        f"{where}: it is longer than the limit of {LONGEST_LINE:,} characters. "
        "Put each document in a record of its own, one on each line."
    )


def _not_json(where: str, error: Exception, fix: str) -> UsageError:
    cause = "a number is too long, or the nesting too deep"
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return UsageError(f"{where}: it is not JSON ({cause}). {fix}")


def _lines(path: Path, stream: IO[bytes]) -> Records:
    for number, line in text(path, stream, by_line=True):
        where = f"{path}, line {number}"
        if len(line) - line.endswith("\n") > LONGEST_LINE:
            raise _too_long(where)
        # Files that were joined with `cat` keep their byte-order marks, and `copy` ends one with Ctrl-Z.
        if not (line := line.strip().strip("\ufeff\x1a")):
            continue
        if not line.startswith("{"):
            raise UsageError(
                f'{where}: each line must be one JSON object, such as {{"text": "..."}}. '
                "Name plain text .txt."
            )
        try:
            record = _JSON.decode(line)
        except (ValueError, RecursionError) as error:
            raise _not_json(
                where, error, "Each line must be one whole object, or the file one array."
            ) from None
        yield where, record


class _Array:
    """Holds the text of only a few items at a time."""

    def __init__(self, path: Path, stream: IO[bytes]) -> None:
        self._path, self._parts = path, (part for _, part in text(path, stream, by_line=False))
        self._text, self._at, self._line = "", 0, 1

    def records(self) -> Records:
        self._take()
        mark = self._take() if self._peek() == "]" else ","
        for number in itertools.count(1):
            if mark != ",":
                break
            self._peek()
            where = f"{self._path}, line {self._line}, item {number}"
            item = self._item(where)
            if not isinstance(item, Record | str):
                raise UsageError(f'{where}: it must be an object, such as {{"messages": [...]}}, or a text.')
            yield where, Record([("text", item)]) if isinstance(item, str) else item
            mark = self._take()
        if mark != "]" or self._peek():
            raise UsageError(
                f"{self._path}, line {self._line}: the JSON array is cut short, lacks a comma, or has more "
                "after it. A file holds one whole array, or one object on each line."
            )

    def _item(self, where: str) -> Any:
        while True:
            try:
                item, end = _JSON.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                cut = isinstance(error, json.JSONDecodeError) and (
                    error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                )
                if len(self._text) - self._at > LONGEST_LINE:
                    raise _too_long(where) from None
                if not (cut and self._read_more()):
                    raise _not_json(where, error, "Mend that item, or copy the file again.") from None
            else:
                self._advance(end)
                return item

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            self._advance(_BLANK.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self) -> str:
        mark = self._peek()
        self._at += len(mark)
        return mark

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """As much again as is left, so that a long item is not parsed over and over."""
        left = self._text[self._at :]
        more = "".join(itertools.islice(self._parts, len(left) // _BLOCK + 1))
        self._text, self._at = left + more, 0
        return bool(more)


def of_csv(path: Path, stream: IO[bytes]) -> Records:
    """The first row that is not empty names the columns. It also shows the delimiter."""
    lines = (line.removeprefix("\ufeff").removesuffix("\x1a") for _, line in text(path, stream, by_line=True))
    before, first = 0, ""
    for first in lines:
        if first.strip(_DELIMITERS + " \n") and not re.fullmatch(r"sep=.\s*", first):  # Excel's hint.
            break
        before += 1
    usual = "\t" if ".tsv" in path.name.lower() else ","
    delimiter = max(usual + _DELIMITERS, key=first.count)
    csv.field_size_limit(LONGEST_LINE)
    spaced = f"{delimiter} " in first  # Otherwise a space that starts a cell is part of its text.
    rows = csv.reader(
        itertools.chain([first], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    where, header = f"{path}, line {before + 1}", None
    try:
        for row in rows:
            if header is None:
                header = row
            elif any(map(str.strip, row)) and row != header:  # Files that were joined repeat it.
                if len(row) < len(header) or any(row[len(header) :]):
                    raise UsageError(
                        f"{where}: it has {len(row)} cells, and the header in line {before + 1} has "
                        f"{len(header)}. Put the header first, and quote a cell that holds {delimiter!r}."
                    )
                yield where, Record(zip(header, row, strict=False))
            where = f"{path}, line {before + rows.line_num + 1}"
    except csv.Error as error:
        raise UsageError(
            f"{where}: it is not CSV ({error}). Close each quoted cell, and double the quotes inside it."
        ) from None


def of_parquet(path: Path, stream: IO[bytes], wants: Callable[[str], bool]) -> Records:
    """Columns that hold neither text nor a plain number are left empty, but for those that it `wants`."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UsageError(f"{path} is Parquet, which needs pyarrow: pip install pyarrow.") from None

    with contextlib.ExitStack() as stack:
        if not isinstance(getattr(stream, "raw", None), io.FileIO):
            # Parquet is read from its end, and a compressed stream cannot seek.
            unpacked = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, unpacked)
            stream = unpacked
        number = 0
        try:
            table = pyarrow.parquet.ParquetFile(
                stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            empty: dict[str, Any] = {}
            names = []
            for column in table.schema_arrow:
                kind, nested = str(column.type), pyarrow.types.is_nested(column.type)
                holds_text = re.search("string|binary", kind)
                empty[column.name] = [] if nested else "" if holds_text else None
                plain = (holds_text or re.search("int|bool|float|double", kind)) and "timestamp" not in kind
                if wants(column.name) or (plain and (holds_text or not nested)):
                    names.append(column.name)
            for batch in table.iter_batches(batch_size=128, columns=names, use_threads=False):
                for row in batch.to_pylist():
                    number += 1
                    yield f"{path}, row {number}", Record((empty | _without_nulls(row)).items())
        except (pyarrow.ArrowException, UnicodeDecodeError, OSError) as error:
            raise UsageError(
                f"{path}, row {number + 1}: the Parquet is truncated or damaged ({error}). Write it again."
            ) from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object of a column the fields of all the others."""
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    is_nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return list(map(_without_nulls, value)) if is_nested else value
