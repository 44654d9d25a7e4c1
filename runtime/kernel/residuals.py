"""What a backend's `fwd` keeps for its `bwd`, and how each such array is split."""

import dataclasses
import re
from typing import Any

from shunter.runtime.kernel.choice import Choice
from shunter.runtime.kernel.request import flatten, shape_of, spread
from shunter.runtime.sharding.rules import ANY, Dims, Shape, parse_term

_FORMED_GRADIENT = re.compile(r"\s*grad\((\d+)\)\s*")


@dataclasses.dataclass(frozen=True)
class Residuals:
    """Where each leaf of a backend's residuals is found in `[*operands, *results, *extra]`."""

    tree: Any = None
    sources: tuple[int | None, ...] = ()
    extra: tuple[Dims, ...] = ()  # Those that are neither an operand nor a result.
    extra_leaves: tuple[int, ...] = ()
    formed: tuple[tuple[int, int], ...] = ()  # (Index in `extra`, the operand whose partial gradient it is.)


def residuals_of(choice: Choice, jaxpr: Any, shapes: Any) -> Residuals:
    """From the trace of `fwd`, and the shapes of what it returns."""
    leaves, tree = flatten(shapes[1])
    known = [*jaxpr.jaxpr.invars, *jaxpr.jaxpr.outvars[: len(choice.request.results)]]
    sources: list[int | None] = []
    extra_leaves = []
    for number, variable in enumerate(spread(jaxpr.jaxpr.outvars[len(choice.request.results) :], leaves)):
        if variable is not None and not any(variable is other for other in known):
            known.append(variable)
            extra_leaves.append(number)
        sources.append(next((i for i, other in enumerate(known) if other is variable), None))
    dims, formed = _declared(choice, [None if leaf is None else shape_of(leaf) for leaf in leaves])
    return Residuals(
        tree,
        tuple(sources),
        tuple(dims[number] for number in extra_leaves),
        tuple(extra_leaves),
        tuple((i, formed[number]) for i, number in enumerate(extra_leaves) if number in formed),
    )


def _declared(choice: Choice, leaves: list[Shape | None]) -> tuple[list[Any], dict[int, int]]:
    request, text = choice.request, choice.backend.code.residuals
    if text is None or choice.layout.axes:
        return [None if leaf is None else Dims((ANY,) * leaf.ndim, leaf) for leaf in leaves], {}
    terms, formed = [], {}
    for number, term in enumerate((text(**request.keywords) if callable(text) else text).split(",")):
        if match := _FORMED_GRADIENT.fullmatch(term):
            formed[number] = sum(shape is not None for shape in request.shapes[: int(match[1])])
        terms.append(request.rule.operands[int(match[1])] if match else parse_term(term))
    return spread(request.sizes().match("residual", terms, leaves), leaves), formed
