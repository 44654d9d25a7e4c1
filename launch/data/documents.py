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

from shunter.launch import decoding
from shunter.launch.data import files
from shunter.launch.errors import UsageError

# A document comes in parts, so that none has to fit in memory. Read each to its end before the next.
type Document = Iterable[str] | Iterable[np.ndarray]

_USUAL_FIELDS = ("text", "content", "document", "body")
_SIGNATURES = {b"PAR1\x15": "parquet", b"\x93NUMPY": "npy"}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, or an Office or .npz file",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ\x00": "compressed with xz",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
    b"version https://git-lfs": "a Git LFS pointer, and its content was never fetched",
}
_TOKENS_AT_ONCE = 1 << 20


class Reader:
    """Reads files into documents, and notes the text fields that it chose."""

    def __init__(self, field: str | None, vocab_size: int) -> None:
        self._field, self._vocab_size = field, vocab_size
        self.fields_used: set[str] = set()

    def read(self, path: Path, stream: Any) -> Iterator[Document]:
        """Yields the documents of `stream`, the content of `path` from `files.decompressed`."""
        match _kind(path, stream.peek(64)):
            case "text":
                yield _trimmed(decoding.chunks(stream, str(path)))
            case "jsonl":
                yield from self._json_lines(path, stream)
            case "parquet":
                yield from self._parquet(path, stream)
            case "npy":
                yield from self._tokens(path, stream)

    def _choose_field(self, where: str, names: Sequence[str], only_text: Sequence[str]) -> str:
        """`only_text` has the fields that could be the text, should none have a usual name."""
        for wanted in _USUAL_FIELDS if self._field is None else [self._field]:
            alike = [name for name in names if name.strip().lower() == wanted.lower()]
            if wanted in names or len(alike) == 1:
                field = wanted if wanted in names else alike[0]
                break
        else:
            if self._field is not None or len(only_text) != 1:
                problem = "cannot tell which field is the text" if self._field is None else "no such field"
                raise UsageError(
                    f"{where}: {problem}{'' if self._field is None else f' as {self._field!r}'}. "
                    f"It has {_listed(names)}: name one with --text-field."
                )
            field = only_text[0]
        self.fields_used.add(field)
        return field

    def _json_lines(self, path: Path, stream: IO[bytes]) -> Iterator[Document]:
        field, guessed = None, False
        for number, line in decoding.lines(stream, str(path)):
            # Files that were joined with `cat` keep their byte-order marks, and `copy` ends one with Ctrl-Z.
            if not (line := line.strip().strip("\ufeff\x1a")):
                continue
            where = f"{path}, line {number}"
            pairs = _parse_object(line, where)
            if field is None:
                # Beside a list or an object, such as a chat's messages, a lone string is just its label.
                nested = any(isinstance(value, list | tuple) for _, value in pairs)
                strings = [name for name, value in pairs if isinstance(value, str) and not nested]
                field = self._choose_field(where, [name for name, _ in pairs], strings)
                guessed = self._field is None and not _is_usual(field)
            elif guessed and (rival := _other_text(pairs, field)):
                raise UsageError(
                    f"{where}: it has text in {rival!r}, and the first line has none there, so that "
                    f"{field!r} was taken for the text. Name the field with --text-field."
                )
            values = [value for name, value in pairs if name == field]
            if len(values) != 1:
                raise UsageError(
                    f"{where}: the field {field!r} is {'there twice' if values else 'missing'}; the line has "
                    f"{_listed([name for name, _ in pairs])}. Give each line one {field!r}."
                )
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
                strings = [c.name for c in columns if re.search("string|binary", str(c.type)) and not nested]
                field = self._choose_field(str(path), [column.name for column in columns], strings)
                for batch in table.iter_batches(batch_size=128, columns=[field], use_threads=False):
                    for value in batch.column(0):
                        text = value.as_py()
                        text = text.decode() if isinstance(text, bytes) else text
                        row += 1
                        yield [_checked_text(text, field, f"{path}, row {row}")]
            except (pyarrow.ArrowException, UnicodeDecodeError, OSError) as error:
                raise UsageError(
                    f"{path}, row {row + 1}: the Parquet is truncated or damaged ({error}). Write it again."
                ) from None

    def _tokens(self, path: Path, stream: IO[bytes]) -> Iterator[Document]:
        shape, dtype = _array_header(path, stream)

        def parts(first: int, count: int) -> Iterator[np.ndarray]:
            for start in range(first, first + count, _TOKENS_AT_ONCE):
                size = min(_TOKENS_AT_ONCE, first + count - start) * dtype.itemsize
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


def _is_usual(field: str) -> bool:
    return field.strip().lower() in _USUAL_FIELDS


def _other_text(pairs: Iterable[tuple[str, Any]], field: str) -> str | None:
    return next((name for name, value in pairs if name != field and isinstance(value, str)), None)


def _kind(path: Path, head: bytes) -> str:
    for signature, kind in _SIGNATURES.items():
        if head.startswith(signature):
            return kind
    for signature, what in _OTHER_FORMATS.items():
        if head.startswith(signature):
            raise UsageError(
                f"{path} is {what}. Give text, JSON Lines, Parquet or .npy; gzip and zstd are read."
            )
    suffix = files.suffix(path)
    if suffix in (".csv", ".tsv"):
        raise UsageError(
            f"{path} is a table, and those are read only as JSON Lines or Parquet. Convert it, or "
            "rename it to .txt to train on it as it stands."
        )
    looks_like_json = re.match(rb'[\xef\xbb\xbf\xff\xfe]*\s*\{\s*"', head.replace(b"\0", b""))
    if looks_like_json and ".jsonl.txt" in path.name.lower():  # As Notepad and some browsers save it.
        return "jsonl"
    return files.KINDS.get(suffix, "jsonl" if looks_like_json else "text")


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


def _parse_object(line: str, where: str) -> tuple[tuple[str, Any], ...]:
    """Returns the object's pairs, among which a repeated name still shows."""
    if not line.startswith("{"):
        fix = "Convert a JSON array with jq -c '.[]'." if line.startswith("[") else "Name plain text .txt."
        raise UsageError(f'{where}: each line must be one JSON object, such as {{"text": "..."}}. {fix}')
    try:
        return _JSON.decode(line)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError):
        cause = "a number is too long, or the nesting too deep"
    raise UsageError(f"{where}: it is not JSON ({cause}). Each line must be one whole object.")


_JSON = json.JSONDecoder(object_pairs_hook=tuple, strict=False)


def _checked_text(value: Any, field: str, where: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        kind = "object" if isinstance(value, tuple | dict) else type(value).__name__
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


def _listed(names: Sequence[str]) -> str:
    return ", ".join([repr(name[:40]) for name in names[:12]] + ["..."] * (len(names) > 12)) or "no fields"
