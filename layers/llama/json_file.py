"""Reads a model's JSON files however they were saved, and names the line of what is wrong in one."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

LARGEST = 64 << 20  # Bytes. The index of a checkpoint with a hundred thousand tensors has ten million.


class BadKey(ValueError):
    """A fault in the value of `key`, for `JsonFile.explain` to place."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


@dataclasses.dataclass(frozen=True)
class JsonFile:
    path: Path
    text: str

    @classmethod
    def open(cls, path: Path) -> "JsonFile":
        try:
            with path.open("rb") as file:
                content = file.read(LARGEST + 1)
        except OSError as error:
            raise ValueError(
                f"Cannot read {path}: {error.strerror}. Name a Hugging Face model folder."
            ) from None
        if len(content) > LARGEST:
            raise ValueError(f"{path} is larger than the limit of {LARGEST >> 20} MiB. Fetch it again.")
        encoding = json.detect_encoding(content)  # UTF-8, -16 or -32, with or without a byte-order mark.
        try:
            return cls(path, re.sub("\r\n?", "\n", content.decode(encoding)))
        except UnicodeDecodeError as error:
            line = content[: error.start].decode(encoding, "replace").count("\n") + 1
            raise ValueError(
                f"{path}, line {line}: it is not {error.encoding.upper()} text. Save the file as UTF-8."
            ) from None

    def parse(self) -> dict[str, Any]:
        try:
            content = json.loads(self.text, object_pairs_hook=_unambiguous)
        except BadKey as error:
            raise self.explain(error) from None
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{self.path}, line {error.lineno}: it is not valid JSON ({error.msg}). "
                "Mend it, or fetch it again."
            ) from None
        except RecursionError:
            content = None
        if not isinstance(content, dict):
            raise ValueError(f"{self.path} must hold a JSON object of settings. Mend it, or fetch it again.")
        return content

    def explain(self, error: ValueError) -> ValueError:
        """The error with the file's name, and with the last line that has its key, if it is about one."""
        starts = []
        if isinstance(error, BadKey):
            starts = [found.start() for found in re.finditer(rf'"{re.escape(error.key)}"\s*:', self.text)]
        line = f", line {self.text.count('\n', 0, starts[-1]) + 1}" if starts else ""
        return ValueError(f"{self.path}{line}: {error}")


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content and content[key] != value:
            raise BadKey(key, f"{key} is given twice, as {content[key]!r} and as {value!r}. Remove one.")
        content[key] = value
    return content
