"""Files that would read as text and are not data: failed downloads, raw tokens and stray notes."""

import collections
import http
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shunter.launch.data import examples, fields, files
from shunter.launch.distributed import heartbeat

_HEAD = 4096  # Bytes. A server's refusal is shorter, unless it is a web page.
_STATUS = "|".join(re.escape(status.phrase) for status in http.HTTPStatus if status >= 300)
_REFUSAL = (
    rf"(?:\w+ )?not found|{_STATUS}|unauthorised|access denied|rate limit exceeded"
    r"|invalid (?:username or password|credentials.*)|access to \w+ \S+ is restricted.*"
)
_CODES = r"(?:(?:http\S*|error|code|[345]\d\d)\W+)"
_REPLY = re.compile(
    rf"{_CODES}*(?:{_REFUSAL}|[345]\d\d)\W*|{_CODES}+\d+|.{{0,30}}redirecting to \S*/\S*", re.IGNORECASE
)
# What a few words are about when they come from a server, however it puts them.
_TROUBLE = re.compile(
    r"^[345]\d\d\b|error|fail|redirect|moved|not found|no such|does not exist|denied|authori[sz]|authenticat"
    r"|invalid|expired|unavailable|upstream|time(d |-)?out|try again|limit|quota|(log|sign) ?in\b",
    re.IGNORECASE,
)
_FEW_WORDS = 40
_PAGE = re.compile(
    r"(?:<\?xml[^>]*>\s*|<!--.*?-->\s*)*<(?:!doctype html|html|head|error|a href)\b",
    re.IGNORECASE | re.DOTALL,
)
_TITLE = re.compile(r"<title[^>]*>\s*([^<]*?)\s*<", re.IGNORECASE)
_STRING_FIELD = re.compile(r'"([^"]{1,60})"\s*:\s*"')


def not_data(paths: Sequence[Path], field: str | None) -> dict[Path, str]:
    """What each such file is, and how to mend it. Only the start of each is read."""
    found, notes = {}, {}
    titles: dict[Path, str] = {}  # Of the web pages that are not named so.
    stubs: dict[Path, str] = {}  # The texts of a few words.
    holders: collections.Counter[str] = collections.Counter()
    for path in paths:
        heartbeat.preparing()
        with files.naming_errors(path), path.open("rb") as file:
            stream = files.decompressed(file)
            head, misnamed = stream.read(_HEAD), stream is file and files.is_named_compressed(path)
        if (kind := files.kind(path, head)) in ("parquet", "npy"):
            continue
        text = head.decode(json.detect_encoding(head), "ignore").strip()
        whole = len(head) < _HEAD
        holders.update(names := set(_STRING_FIELD.findall(text)))
        record = _record_without_text(text, field) if whole else {}
        if _is_raw(path, kind, head, text):
            found[path] = (
                "is binary, such as raw tokens, or text in an unknown encoding. Save tokens with "
                "numpy.save, as in numpy.save('train.npy', numpy.fromfile('train.bin', 'uint16')), and "
                "text as UTF-8 in a .txt file."
            )
        elif _PAGE.match(text) and files.suffix(path) not in (".html", ".htm", ".xml"):
            titles[path] = title[1] if (title := _TITLE.search(text)) else ""
        elif (
            (whole and _REPLY.fullmatch(text))
            or record.get("error")
            or any(isinstance(value, str) and _REPLY.fullmatch(value) for value in record.values())
            # A browser unpacks some files and keeps their names, but no shard is one short line.
            or (misnamed and whole and kind == "text" and "\n" not in text and len(paths) > 1)
        ):
            found[path] = _failed(text)
        elif record and kind == "json" and len(paths) > 1:
            notes[path] = names
        elif whole and kind == "text" and len(text.split()) <= _FEW_WORDS:
            stubs[path] = text
    # Some corpora are made of web pages, or of short notes. In any other, such a file is out of place.
    of_pages = len({*titles.values()}) > max(len(paths) / 2, 2)
    for path, name in titles.items():
        if not of_pages or _REPLY.fullmatch(name) or re.match(r"(?i:error )?[345]\d\d\b", name):
            found[path] = (
                f"is a web page{f', {name[:60]!r}' * bool(name)}, as from a download that failed. "
                "Download it again, or remove it. To train on the page, give it the extension .html."
            )
    troubled = {path: _failed(text) for path, text in stubs.items() if _TROUBLE.search(text)}
    if len(stubs) < len(paths) and len(stubs) <= 2 * len(troubled):
        found |= troubled
    for path, names in notes.items():
        if all(holders[name] == 1 for name in names):
            found[path] = "is one JSON object, with none of the other files' fields. Move it out of the data."
    return found


def _failed(text: str) -> str:
    return f"holds a server's error, {text[:60]!r}. Download it again, or remove it."


def _record_without_text(text: str, field: str | None) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    if not isinstance(record, dict) or any(fields.is_usual(name) or name in examples.USED for name in record):
        return {}
    return {} if field and field.lower() in (name.strip().lower() for name in record) else record


def _is_raw(path: Path, kind: str, head: bytes, text: str) -> bool:
    """Tokens of 16 or 32 bits decode as UTF-16 or UTF-32 whenever the first is below 256."""
    unmarked = json.detect_encoding(head).endswith(("-le", "-be"))
    latin = " " in text and sum(letter < "\u0250" for letter in text) > 0.9 * len(text)
    readable = (latin or files.suffix(path) in files.KINDS) and not re.search("[\0-\x07\x0e-\x19]", text)
    return kind == "text" and (files.suffix(path) == ".bin" or (unmarked and not readable))
