"""Bytes to text, however the file was saved. What cannot be decoded for certain is refused by line."""

import codecs
import io
from collections.abc import Iterator
from typing import IO

from shunter.launch.errors import UsageError

LONGEST_LINE = 128 << 20  # Characters. A whole book on one line is a few million.

_BLOCK = 1 << 16
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


def _encoding(head: bytes) -> tuple[str, int]:
    """Returns the encoding of a file that starts with `head`, and the length of its byte-order mark."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding, len(mark)
    # With no mark, UTF-16 shows in the zero half of its Latin letters, spaces and line ends.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < max(even, odd) / 8:
        return ("utf-16-le" if odd > even else "utf-16-be"), 0
    return "utf-8", 0


def chunks(stream: IO[bytes], name: str) -> Iterator[str]:
    """Yields a buffered stream's text in short pieces, with no byte-order mark and Unix line ends."""
    block = stream.read(_BLOCK)
    encoding, mark = _encoding(block)
    block = block[mark:]
    decoder = codecs.getincrementaldecoder(encoding)()
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    while True:
        try:
            text = line_ends.decode(decoder.decode(block, final=not block), final=not block)
        except UnicodeDecodeError as error:
            line += line_ends.decode(error.object[: error.start].decode(encoding), final=True).count("\n")
            raise UsageError(
                f"{name}, line {line}: byte 0x{error.object[error.start]:02x} is not {encoding.upper()} "
                "text. Save the file as UTF-8 (from Windows' default: iconv -f cp1252 -t utf-8)."
            ) from None
        if (zero := text.find("\0")) >= 0:
            line += text.count("\n", 0, zero)
            raise UsageError(
                f"{name}, line {line}: it holds a zero byte, so the file is binary, damaged, or UTF-16 with "
                "no byte-order mark. Save it as UTF-8 text."
            )
        line += text.count("\n")
        if text:
            yield text
        if not block:
            return
        block = stream.read(_BLOCK)


def lines(stream: IO[bytes], name: str, longest: int = LONGEST_LINE) -> Iterator[tuple[int, str]]:
    """Yields each line's number and text. Only line ends count: U+2028 and its kind are text."""
    number, length = 1, 0
    parts: list[str] = []
    for text in chunks(stream, name):
        for index, part in enumerate(text.split("\n")):
            if index:
                yield number, "".join(parts)
                number, length, parts = number + 1, 0, []
            parts.append(part)
            length += len(part)
            if length > longest:
                raise UsageError(
                    f"{name}, line {number}: it is longer than the limit of {longest:,} characters. "
                    "Put each document on a line of its own."
                )
    if length:
        yield number, "".join(parts)
