import codecs
import io
import random

import pytest

from shunter.launch import decoding
from shunter.launch.errors import UsageError
from tests.launch.corpora import random_text

SAVED_AS = [
    (b"", "utf-8"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (b"", "utf-16-le"),
    (b"", "utf-16-be"),
]


@pytest.mark.parametrize(("mark", "encoding"), SAVED_AS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_any_encoding_and_line_end_gives_the_text_wherever_the_blocks_end(
    monkeypatch, mark, encoding, line_end
):
    for seed in range(10):
        monkeypatch.setattr(decoding, "_BLOCK", 61 + seed)
        text = "A plain first line, as most files have, that is longer than a block of them.\n"
        text += random_text(seed, 200)
        saved = mark + text.replace("\n", line_end).encode(encoding)
        assert "".join(decoding.chunks(io.BytesIO(saved), "file")) == text
        assert list(decoding.lines(io.BytesIO(saved), "file")) == list(enumerate(text.split("\n"), 1))


@pytest.mark.parametrize(("bad", "cause"), [(b"\xe9 ", "byte 0xe9 is not UTF-8"), (b"\0", "zero byte")])
def test_a_bad_byte_is_named_with_its_line(monkeypatch, bad, cause):
    monkeypatch.setattr(decoding, "_BLOCK", 64)
    for seed in range(30):
        text = random_text(seed, 100)
        cut = random.Random(seed).randrange(8, len(text))
        saved = text[:cut].replace("\n", "\r\n").encode() + bad + text[cut:].encode()
        with pytest.raises(UsageError, match=f"^file, line {text.count('\n', 0, cut) + 1}: .*{cause}"):
            list(decoding.chunks(io.BytesIO(saved), "file"))


def test_a_file_cut_in_a_character_is_refused():
    with pytest.raises(UsageError, match="line 2: byte 0xc3"):
        list(decoding.chunks(io.BytesIO("a\ncafé".encode()[:-1]), "file"))


def test_a_line_past_the_limit_is_refused_before_its_end_is_read():
    stream = io.BytesIO(b"short\n" + b"x" * (4 << 20))
    with pytest.raises(UsageError, match="line 2: it is longer than the limit of 1,000 characters"):
        list(decoding.lines(stream, "file", longest=1000))
    assert stream.tell() < 1 << 20
