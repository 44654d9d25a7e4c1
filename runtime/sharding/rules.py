"""A sharding rule such as `"... k, k n -> ... n"`, and its match against the shapes of a call."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

import jax

ELLIPSIS = "..."
ANY = "_"

Shape = jax.ShapeDtypeStruct
Term = tuple[str, ...]

_WORD = re.compile(r"\.\.\.|[^\W\d]\w*\??")


class RuleError(ValueError):
    """A rule is malformed, or does not describe the arrays that it was given."""


def parse_term(text: str) -> Term:
    words = tuple(text.replace(ELLIPSIS, f" {ELLIPSIS} ").split())
    for word in words:
        if not _WORD.fullmatch(word):
            raise RuleError(
                f"{word!r} in {text.strip()!r} is not a dimension. Write names with spaces between them, "
                "as in '... k, k n -> ... n'."
            )
    names = [word.rstrip("?") for word in words if word != ANY]
    for name in names:
        if names.count(name) > 1:
            raise RuleError(f"Dimension {name!r} appears twice in {text.strip()!r}. Give each its own name.")
    return words


def is_leading(dim: str) -> bool:
    """Whether `dim` is one of those that `...` stands for. They are named `...0`, `...1` and so on."""
    return dim.startswith(ELLIPSIS)


def spoken(dim: str) -> str:
    return f"{dim.removeprefix(ELLIPSIS)} of '...'" if is_leading(dim) else repr(dim)


@dataclasses.dataclass(frozen=True)
class Dims:
    """An array's shape with a name for each dimension."""

    names: tuple[str, ...]
    shape: Shape

    def __iter__(self) -> Iterator[tuple[str, int]]:
        return zip(self.names, self.shape.shape, strict=True)


@dataclasses.dataclass(frozen=True)
class Rule:
    op: str
    text: str
    operands: tuple[Term, ...]
    results: tuple[Term, ...]
    split: frozenset[str]

    @classmethod
    def parse(cls, op: str, text: str, split: str) -> "Rule":
        if text.count("->") != 1:
            raise RuleError(f"The rule {text!r} of {op} needs one '->', as in '... k, k n -> ... n'.")
        operands, results = (tuple(map(parse_term, side.split(","))) for side in text.split("->"))
        rule = cls(op, text, operands, results, frozenset())
        if any(ELLIPSIS in term for term in results) and not any(ELLIPSIS in term for term in operands):
            raise RuleError(f"A result in the rule {text!r} of {op} has '...', and no operand does.")
        return dataclasses.replace(rule, split=rule.named("split", split))

    def named(self, argument: str, text: str) -> frozenset[str]:
        """Reads a list of this rule's dimensions."""
        names = frozenset(text.replace(",", " ").split()) - {ELLIPSIS}
        known = {word.rstrip("?") for term in self.operands for word in term} - {ANY}
        if unknown := sorted(names - known):
            raise RuleError(
                f"{argument}= of {self.op} names dimension {unknown[0]!r}, which no operand has in the rule "
                f"{self.text!r}."
            )
        if shared := sorted(name for name in names if any(f"{name}?" in term for term in self.results)):
            raise RuleError(
                f"A result of {self.op} has '{shared[0]}?', so {argument}= cannot name {shared[0]!r}: "
                "several devices might make one entry. Drop the '?' from the result, or do not split it."
            )
        return names


class Sizes:
    """The size of each dimension in one call, learnt from the arrays as they are matched."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._exact: dict[str, tuple[int, str]] = {}
        self._leading: tuple[int, str] | None = None

    def match(self, role: str, terms: Sequence[Term], shapes: Sequence[Shape | None]) -> tuple[Dims, ...]:
        """Names the dimensions of the arrays that are not None."""
        if len(terms) != len(shapes):
            raise self._error(f"it describes {len(terms)} {role}(s), and there are {len(shapes)}")
        present = [(f"{role} {i}", term, s) for i, (term, s) in enumerate(zip(terms, shapes, strict=True))]
        expanded = [(who, self._expand(who, term, s), s) for who, term, s in present if s is not None]
        found = [(who, word, n) for who, words, s in expanded for word, n in zip(words, s.shape, strict=True)]
        # A dimension that every array marks with "?" has the largest of their sizes.
        for who, word, size in sorted(
            found, key=lambda item: (item[1].endswith("?"), -item[2] * ("?" in item[1]))
        ):
            self._check(who, word, size)
        return tuple(Dims(tuple(word.rstrip("?") for word in words), s) for _, words, s in expanded)

    def __getitem__(self, dim: str) -> int:
        return self._exact[dim][0]

    def _expand(self, who: str, term: Term, shape: Shape) -> Term:
        extra = shape.ndim - len(term) + (ELLIPSIS in term)
        if extra < 0 or (extra and ELLIPSIS not in term):
            raise self._error(
                f"{who} has shape {shape.shape}, which does not fit the dimensions {' '.join(term)!r}"
            )
        if ELLIPSIS not in term:
            return term
        count, first = self._leading = self._leading or (extra, who)
        if extra != count:
            raise self._error(f"'...' stands for {count} dimension(s) in {first} and for {extra} in {who}")
        at = term.index(ELLIPSIS)
        return (*term[:at], *(f"{ELLIPSIS}{i}" for i in range(extra)), *term[at + 1 :])

    def _check(self, who: str, word: str, size: int) -> None:
        dim = word.rstrip("?")
        if dim == ANY:
            return
        wanted, first = self._exact.setdefault(dim, (size, who))
        if size == wanted or (word != dim and size and wanted % size == 0):
            return
        must = ", which must divide that" if word != dim else ""
        raise self._error(f"dimension {spoken(dim)} is {wanted} in {first} and {size} in {who}{must}")

    def _error(self, problem: str) -> RuleError:
        return RuleError(f"The call of {self._rule.op} does not fit its rule {self._rule.text!r}: {problem}.")
