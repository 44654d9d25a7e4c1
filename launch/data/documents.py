"""The documents in a file of text, JSON Lines, Parquet or tokens, read as a stream."""

import contextlib
import io
import json
import math
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from shunter.launch.data import fields, files
from shunter.launch.errors import UsageError

# A document comes in parts, so that none has to fit in memory. Read each to its end before the next.
type Document = Iterable[str] | Iterable[np.ndarray]

LONGEST_LINE = 128 << 20  # Characters. A whole book on one line is a few million.

_BLOCK = 1 << 16
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_TOKENS_AT_ONCE = 1 << 20


class Reader:
    """Reads files into documents, and notes the text fields that it chose."""

    def __init__(self, field: str | None, vocab_size: int, *, refuse_ambiguous: bool) -> None:
        self._field, self._vocab_size = field, vocab_size
        self._refuse_ambiguous = refuse_ambiguous
        self.ambiguity: str | None = None  # Of the first record that would have been refused.
        self.fields_used: set[str] = set()

    def read(self, path: Path, stream: Any) -> Iterator[Document]:
        """Yields the documents of `stream`, the content of `path` from `files.decompressed`."""
        match files.kind(path, stream.peek(64)):
            case "text":
                yield _trimmed(part for _, part in _text(path, stream, by_line=False))
            case "jsonl":
                yield from self._json_lines(path, stream)
            case "parquet":
                yield from self._parquet(path, stream)
            case "npy":
                yield from self._tokens(path, stream)

    def _choose_field(self, where: str, names: Sequence[str], only_text: Sequence[str]) -> str:
        field = fields.choose(where, names, only_text, self._field)
        self.fields_used.add(field)
        return field

    def _check_alone(self, where: str, field: str, pairs: Iterable[tuple[str, Any]]) -> None:
        if self._field is None and not self.ambiguity:
            self.ambiguity = fields.ambiguity(where, field, pairs)
            if self.ambiguity and self._refuse_ambiguous:
                raise UsageError(self.ambiguity)

    def _json_lines(self, path: Path, stream: IO[bytes]) -> Iterator[Document]:
        field, guessed = None, False
        for number, line in _text(path, stream, by_line=True):
            where = f"{path}, line {number}"
            if len(line) - line.endswith("\n") > LONGEST_LINE:
                raise UsageError(
                    f"{where}: it is longer than the limit of {LONGEST_LINE:,} characters. "
                    "Put each document on a line of its own."
                )
            # Files that were joined with `cat` keep their byte-order marks, and `copy` ends one with Ctrl-Z.
            if not (line := line.strip().strip("\ufeff\x1a")):
                continue
            pairs = _parse_object(line, where)
            if field is None:
                # Beside a list or an object, such as a chat's messages, a lone string is just its label.
                nested = any(isinstance(value, list | dict) for _, value in pairs)
                strings = [name for name, value in pairs if isinstance(value, str) and not nested]
                field = self._choose_field(where, [name for name, _ in pairs], strings)
                guessed = self._field is None and not fields.is_usual(field)
            elif guessed and (rival := _other_text(pairs, field)):
                raise UsageError(
                    f"{where}: it has text in {rival!r}, and the first line has none there, so that "
                    f"{field!r} was taken for the text. Name the field with --text-field."
                )
            values = [value for name, value in pairs if name == field]
            if len(values) != 1:
                raise UsageError(
                    f"{where}: the field {field!r} is {'there twice' if values else 'missing'}; the line has "
                    f"{fields.listed([name for name, _ in pairs])}. Give each line one {field!r}."
                )
            if len(pairs) > 1:
                self._check_alone(where, field, pairs)
            yield [_checked_text(values[0], field, where)]

    def _parquet(self, path: Path, stream: IO[bytes]) -> Iterator[Document]:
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
            row = 0
            try:
                table = pyarrow.parquet.ParquetFile(
                    stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
                )
                columns = list(table.schema_arrow)
                nested = any(pyarrow.types.is_nested(column.type) for column in columns)
                strings = [c.name for c in columns if _holds_text(c) and not nested]
                field = self._choose_field(str(path), [column.name for column in columns], strings)
                others = [
                    c.name
                    for c in columns
                    if self._field is None and fields.may_be_content(c.name, field, _holds_text(c))
                ]
                for batch in table.iter_batches(batch_size=128, columns=[field, *others], use_threads=False):
                    beside = [batch.column(name).to_pylist() for name in others]
                    for value, *rest in zip(batch.column(field), *beside, strict=True):
                        text = value.as_py()
                        text = text.decode() if isinstance(text, bytes) else text
                        row += 1
                        self._check_alone(
                            where := f"{path}, row {row}", field, zip(others, rest, strict=True)
                        )
                        yield [_checked_text(text, field, where)]
            except (pyarrow.ArrowException, UnicodeDecodeError, OSError) as error:
                raise UsageError(
                    f"{path}, row {row + 1}: the Parquet is truncated or damaged ({error}). Write it again."
                ) from None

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


def _holds_text(column: Any) -> bool:
    return bool(re.search("string|binary", str(column.type)))


def _other_text(pairs: Iterable[tuple[str, Any]], field: str) -> str | None:
    return next((name for name, value in pairs if name != field and isinstance(value, str)), None)


def _text(path: Path, stream: Any, *, by_line: bool) -> Iterator[tuple[int, str]]:
    """Yields the text in parts, each with the number of its first line. Line ends become Unix ones."""
    encoding, number = json.detect_encoding(stream.peek(4)[:4]), 1
    # Bad bytes are let through as surrogates, so that their line can be named.
    text = io.TextIOWrapper(stream, encoding, "surrogateescape" if encoding.startswith("utf-8") else "strict")
    try:
        while part := text.readline(LONGEST_LINE + 1) if by_line else text.read(_BLOCK):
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
            text.detach()  # It would close the stream, which is the caller's.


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


def _parse_object(line: str, where: str) -> list[tuple[str, Any]]:
    """Returns the object's pairs, among which a repeated name still shows."""
    if not line.startswith("{"):
        fix = "Convert a JSON array with jq -c '.[]'." if line.startswith("[") else "Name plain text .txt."
        raise UsageError(f'{where}: each line must be one JSON object, such as {{"text": "..."}}. {fix}')
    try:
        return _JSON.decode(line).pairs
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError):
        cause = "a number is too long, or the nesting too deep"
    raise UsageError(f"{where}: it is not JSON ({cause}). Each line must be one whole object.")


class _Object(dict[str, Any]):
    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


_JSON = json.JSONDecoder(object_pairs_hook=_Object, strict=False)


def _checked_text(value: Any, field: str, where: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        kind = "object" if isinstance(value, dict) else type(value).__name__
        raise UsageError(
            f"{where}: the field {field!r} is of type {kind}, not text. Name another with --text-field."
        )
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise UsageError(
                f"{where}: {value[error.start]!a} is half of a character that was cut in two. Remove it."
            ) from None
    return value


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
