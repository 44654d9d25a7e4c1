"""Which field of a record is the text, and whether another holds content that would be lost."""

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from shunter.launch.errors import UsageError

_USUAL = ("text", "content", "document", "body")
# What a value is tells content from metadata. A name settles only the cases in which that cannot: an answer
# may be one word or a number, and a title may be a sentence.
_CONTENT = frozenset(
    """text content document body summary translation prompt instruction input question completion response
    output answer solution choice chosen rejected message conversation""".split()  # noqa: SIM905
)
_METADATA = frozenset(
    """id uid uuid idx index number num line page url title headline subject description name filename path
    date time timestamp year author license copyright meta metadata attribute header score count length size
    token tag keyword topic category""".split()  # noqa: SIM905
)
_WORDS_OF_PROSE = 4
_MOST_WORDS_OF_A_NAME = 20
_LETTERS_OF_PROSE = 12  # In a script that is written without spaces.


def is_usual(name: str) -> bool:
    return name.strip().lower() in _USUAL


def choose(where: str, names: Sequence[str], only_text: Sequence[str], asked: str | None) -> str:
    """`only_text` has the fields that could be the text, should none have a usual name."""
    for wanted in _USUAL if asked is None else [asked]:
        alike = [name for name in names if name.strip().lower() == wanted.lower()]
        if wanted in names or len(alike) == 1:
            return wanted if wanted in names else alike[0]
    if asked is None and len(only_text) == 1:
        return only_text[0]
    problem = "cannot tell which field is the text" if asked is None else f"no such field as {asked!r}"
    raise UsageError(f"{where}: {problem}. It has {listed(names)}: name one with --text-field.")


@functools.lru_cache(1024)
def _words(name: str) -> tuple[str, ...]:
    """In the singular. The last says what the field is: `prompt_id` is an id, and `source_text` is text."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return tuple(word.lower().removesuffix("s") for word in words) or ("",)


def is_named_content(name: str) -> bool:
    return _words(name)[-1] in _CONTENT


def ambiguity(where: str, field: str, pairs: Iterable[tuple[str, Any]]) -> str | None:
    """Why to refuse a record that has content outside `field`, which the user did not name."""
    if others := [name for name, value in pairs if _is_content(name, value, field)]:
        return (
            f"{where}: it has content in several fields, {listed([field, *others])}, and only one can be "
            "trained on. Name it with --text-field, or join them into one field."
        )
    return None


def _may_be_content(name: str, field: str, holds_text: bool) -> bool:
    """Whether the values of `name` have to be looked at, beside the text in `field`."""
    words = _words(name)
    if name == field:
        return False
    if not is_usual(field):  # A field that was only guessed to be the text may well be half of a pair.
        return not _METADATA & {*words} or bool(_CONTENT & {*words} - {*_words(field)})
    return words[-1] in _CONTENT or (holds_text and words[-1] not in _METADATA)


def _is_content(name: str, value: Any, field: str) -> bool:
    if not _may_be_content(name, field, not isinstance(value, int | float)) or value in (
        None,
        "",
        [],
        (),
        {},
    ):
        return False
    if not is_usual(field):
        return True
    counts_or_flags = isinstance(value, bool) or (isinstance(value, int) and name.endswith("s"))
    return (is_named_content(name) and not counts_or_flags) or holds_prose(value)


def holds_prose(value: Any) -> bool:
    """At any depth, but under a name of metadata."""
    if isinstance(value, dict):
        return any(holds_prose(each) for name, each in value.items() if _words(name)[-1] not in _METADATA)
    if isinstance(value, list | tuple):
        return any(map(holds_prose, value))
    if not isinstance(value, str):
        return False
    if value.startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            return holds_prose(json.loads(value))
    if not value.isascii() and sum(letter >= "\u0e00" for letter in value[:200]) >= _LETTERS_OF_PROSE:
        return True
    # Names, places and dates are short, and in capitals or digits but for their little words.
    words = value.split(maxsplit=_MOST_WORDS_OF_A_NAME)
    plain = [word for word in words if word[0].isalpha() and not word[0].isupper()]
    return len(words) >= _WORDS_OF_PROSE and (
        len(words) > _MOST_WORDS_OF_A_NAME
        or 2 * len(plain) > len(words)
        or any(len(w) > 4 for w in plain)
        or (bool(plain) and value.endswith((".", "?", "!")) and len(words[-1]) > 4)
    )


def listed(names: Sequence[str]) -> str:
    return ", ".join([repr(name[:40]) for name in names[:12]] + ["..."] * (len(names) > 12)) or "no fields"
