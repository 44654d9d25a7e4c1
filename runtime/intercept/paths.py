"""Globs over the paths of Flax modules and parameters."""

import dataclasses
import difflib
import fnmatch
from collections.abc import Iterable, Sequence

type Path = Sequence[object]


def joined(path: Path) -> str:
    return "/".join(map(str, path))


@dataclasses.dataclass(frozen=True, init=False)
class Globs:
    """Shell patterns over paths joined with "/". A `*` crosses "/", and "." is read as "/"."""

    patterns: tuple[str, ...]

    def __init__(self, patterns: str | Iterable[str]) -> None:
        found = (
            tuple(patterns)
            if isinstance(patterns, Iterable) and not isinstance(patterns, str)
            else (patterns,)
        )
        if not all(isinstance(pattern, str) for pattern in found):
            raise TypeError(
                f"Expected a glob such as 'layers/*/mlp', or a list of them, but got {patterns!r}."
            )
        object.__setattr__(self, "patterns", found)

    def matches(self, path: Path) -> bool:
        return any(_matches(pattern, joined(path)) for pattern in self.patterns)

    def require_matches(self, paths: Iterable[Path], argument: str = "only") -> None:
        """Raises if a pattern matches none of `paths`, since a misspelt one would be ignored in silence."""
        names = sorted({joined(path) for path in paths})
        for pattern in self.patterns:
            if any(_matches(pattern, name) for name in names):
                continue
            nearest = difflib.get_close_matches(pattern, [name for name in names if name], n=3, cutoff=0)
            hint = (
                f"The nearest paths are {', '.join(map(repr, nearest))}." if nearest else "It has no parts."
            )
            raise ValueError(f"The glob {pattern!r} in `{argument}` matches nothing in the model. {hint}")


def _matches(pattern: str, name: str) -> bool:
    return fnmatch.fnmatchcase(name.replace(".", "/"), pattern.replace(".", "/"))
