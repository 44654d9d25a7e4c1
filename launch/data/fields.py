"""Which field of a record is the text, and whether another holds content that would be lost."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from shunter.launch.errors import UsageError

_USUAL = ("text", "content", "document", "body")
# The words of a field's name tell whether it is content, or only says something about the content.
_CONTENT = frozenset(
    """text content document body article abstract passage paragraph context summary highlights translation
    prompt instruction system input query question problem premise hypothesis choices options
    completion continuation response reply output answer solution explanation reasoning target chosen rejected
    messages conversation dialog dialogue turns""".split()  # noqa: SIM905
)
_METADATA = frozenset(
    """id uid uuid idx index key number num n no row line page url uri link title headline subject description
    name filename file path date time timestamp created updated added year language lang source domain author
    license meta metadata attributes signals headers score count length len size token hash sha digest type
    format category categories tag keyword topic split version dump subset""".split()  # noqa: SIM905
)
_WORDS_OF_PROSE = 5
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
def _role(name: str) -> Literal["content", "metadata"] | None:
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    # The last word says what the field is: `prompt_id` is an id, and `source_text` is text.
    for word in reversed(words):
        if {word, word.removesuffix("s")} & _CONTENT:
            return "content"
        if {word, word.removesuffix("s")} & _METADATA:
            return "metadata"
    return None


def require_alone(where: str, field: str, pairs: Iterable[tuple[str, Any]]) -> None:
    """Refuses a record with content outside `field`, which the user did not name."""
    if others := [name for name, value in pairs if _is_content(name, value, field)]:
        raise UsageError(
            f"{where}: it has content in several fields, {listed([field, *others])}, and only one can be "
            "trained on. Name it with --text-field, or join them into one field."
        )


def may_be_content(name: str, field: str, is_text: bool) -> bool:
    """Whether the values of `name` have to be looked at, beside the text in `field`."""
    # A field that was only guessed to be the text may well be half of a pair.
    suspect = is_text or _role(name) == "content" or not is_usual(field)
    return name != field and _role(name) != "metadata" and suspect


def _is_content(name: str, value: Any, field: str) -> bool:
    if not may_be_content(name, field, isinstance(value, str)) or value in (None, "", [], (), {}):
        return False
    if _role(name) == "content" or not is_usual(field):
        return True
    return len(value.split(maxsplit=_WORDS_OF_PROSE)) >= _WORDS_OF_PROSE or (
        not value.isascii() and sum(letter >= "\u0e00" for letter in value[:200]) >= _LETTERS_OF_PROSE
    )


def listed(names: Sequence[str]) -> str:
    return ", ".join([repr(name[:40]) for name in names[:12]] + ["..."] * (len(names) > 12)) or "no fields"
