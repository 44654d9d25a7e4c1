"""Reads terms as products, sums, reductions and contractions, however they were spelt."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from shunter.runtime.jaxpr.indices import Axes, Axis, Index
from shunter.runtime.jaxpr.terms import FLOATS, Term, constant, over_dimensions, same, source

_DEPTH = 12
_POWERS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5}

type Summands = list[tuple[float, Term]]


class Condition(NamedTuple):
    """`(term > threshold) == holds`. A boolean needs no threshold."""

    term: Term
    holds: bool = True
    threshold: float | None = None

    def negated(self) -> "Condition":
        return self._replace(holds=not self.holds)

    def equals(self, other: "Condition") -> bool:
        return self[1:] == other[1:] and same(self.term, other.term)


@dataclasses.dataclass
class Product:
    """`coefficient * prod(factor ** power)` where all conditions hold, and 0 elsewhere."""

    coefficient: float = 1.0
    factors: list[tuple[Term, float]] = dataclasses.field(default_factory=list)
    conditions: list[Condition] = dataclasses.field(default_factory=list)

    def times(self, other: "Product") -> "Product":
        return Product(
            self.coefficient * other.coefficient,
            self.factors + other.factors,
            self.conditions + other.conditions,
        )

    def without(self, *terms: Term) -> "Product":
        kept = [pair for pair in self.factors if not any(pair[0] is term for term in terms)]
        return Product(self.coefficient, kept, self.conditions)


def exponent(term: Term) -> float | None:
    """`p`, if the term's own primitive raises its first input to the constant power `p`."""
    if term.op == "pow":
        return None if (power := constant(term.inputs()[1])) is None else float(power)
    return float(term.node.params["y"]) if term.op == "integer_pow" else _POWERS.get(term.op)


def product(term: Term, stop: Callable[[Term], bool] = lambda _: False) -> Product:
    """Multiplies out as far as it can, but not into a term that `stop` accepts."""
    found = Product()

    def visit(term: Term, power: float, depth: int) -> None:
        if (number := constant(term)) is not None and (float(number) > 0 or power == 1):
            found.coefficient *= float(number) ** power
            return
        inner = source(term)
        if not depth or not jnp.issubdtype(inner.node.dtype, jnp.floating) or stop(term) or power % 1:
            found.factors.append((term, power))
        elif inner.op in ("mul", "div") or (inner.op == "dot_general" and not contracted_sizes(inner)):
            first, second = inner.inputs() if inner.op != "dot_general" else _dot_operands(inner, ())
            visit(first, power, depth - 1)
            visit(second, -power if inner.op == "div" else power, depth - 1)
        elif inner.op == "neg":
            found.coefficient *= (-1) ** int(power)
            visit(inner.inputs()[0], power, depth - 1)
        elif (raised := exponent(inner)) is not None:
            visit(inner.inputs()[0], power * raised, depth - 1)
        elif power > 0 and (chosen := selection(inner)) and chosen.otherwise == 0:
            found.conditions.append(chosen.condition)
            visit(chosen.term, power, depth - 1)
        else:
            found.factors.append((term, power))

    visit(term, 1.0, _DEPTH)
    return found


class Selection(NamedTuple):
    condition: Condition
    term: Term
    otherwise: float


def selection(term: Term) -> Selection | None:
    """A `where` between a term and a constant."""
    if term.op != "select_n" or term.node.inputs[0].dtype != bool:
        return None
    which, *cases = term.inputs()
    for holds in (True, False):
        if (number := constant(cases[not holds])) is not None:
            return Selection(Condition(which, holds), cases[holds], float(number))
    return None


def scaled(term: Term) -> tuple[float, Term]:
    """Takes constant factors off a floating-point term."""
    coefficient = 1.0
    while (inner := source(term)).op in ("mul", "div", "neg") and jnp.issubdtype(
        inner.node.dtype, jnp.floating
    ):
        first, *rest = inner.inputs()
        if not rest:
            coefficient, term = -coefficient, first
        elif number := constant(rest[0]):
            coefficient, term = coefficient * float(number) ** (1 if inner.op == "mul" else -1), first
        elif inner.op == "mul" and (number := constant(first)):
            coefficient, term = coefficient * float(number), rest[0]
        else:
            break
    return coefficient, term


def without_epsilon(term: Term) -> Term | None:
    """`x`, if the term is `x` plus a constant, or clipped to one."""
    inner = source(term)
    operands = inner.inputs() if inner.op in ("add", "max", "min", "clamp") else []
    varying = [x for x in operands if constant(x) is None]
    return (without_epsilon(varying[0]) or varying[0]) if len(varying) == 1 else None


def summands(
    term: Term, stop: Callable[[Term], bool] = lambda _: False, depth: int = _DEPTH
) -> tuple[float, Summands]:
    """The term as a constant plus multiples of other terms. A term that `stop` accepts stays whole."""
    if (number := constant(term)) is not None:
        return float(number), []
    if stop(term):
        return 0.0, [(1.0, term)]
    coefficient, rest = scaled(term)
    inner = source(rest)
    if inner.op not in ("add", "sub") or not depth:
        return 0.0, [(coefficient, rest)]
    (first_constant, first), (second_constant, second) = (
        summands(x, stop, depth - 1) for x in inner.inputs()
    )
    sign = coefficient if inner.op == "add" else -coefficient
    parts = [(coefficient * c, x) for c, x in first] + [(sign * c, x) for c, x in second]
    return coefficient * first_constant + sign * second_constant, parts


def collected(parts: Summands) -> Summands:
    """Adds up the multiples of each term, and drops those that cancel."""
    found: Summands = []
    for coefficient, term in parts:
        at = next((i for i, (_, other) in enumerate(found) if same(term, other)), None)
        if at is None:
            found.append((coefficient, term))
        else:
            found[at] = found[at][0] + coefficient, found[at][1]
    return [pair for pair in found if pair[0]]


def same_factors(first: Product, second: Product) -> bool:
    return not collected([*((p, x) for x, p in first.factors), *((-p, x) for x, p in second.factors)])


def contracted_sizes(term: Term) -> list[int]:
    """The sizes of the dimensions that a `reduce_sum` or a `dot_general` sums over."""
    params = term.node.params
    dimensions = params["dimension_numbers"][0][0] if term.op == "dot_general" else sorted(params["axes"])
    return [term.node.inputs[0].shape[d] for d in dimensions]


def _dot_operands(term: Term, summed: Sequence[Index]) -> list[Term]:
    contracting, batch = term.node.params["dimension_numbers"]
    free, found = iter(term.at[len(batch[0]) :]), []
    for node, its_contracting, its_batch in zip(term.node.inputs, contracting, batch, strict=True):
        at = dict(zip(its_contracting, summed, strict=True)) | dict(zip(its_batch, term.at, strict=False))
        found.append(Term(node, tuple(at[d] if d in at else next(free) for d in range(len(node.shape)))))
    return found


def summed(term: Term, axes: Axes) -> list[Term] | None:
    """The terms whose product, summed over `axes`, is this one: one for a sum, and two for a matmul."""
    term = source(term)
    if (
        term.op not in ("reduce_sum", "dot_general")
        or (at := over_dimensions(axes, contracted_sizes(term))) is None
    ):
        return None
    if term.op == "dot_general":
        return _dot_operands(term, at)
    reduced, kept = dict(zip(sorted(term.node.params["axes"]), at, strict=True)), iter(term.at)
    (node,) = term.node.inputs
    return [Term(node, tuple(reduced[d] if d in reduced else next(kept) for d in range(len(node.shape))))]


class Matmul(NamedTuple):
    term: Term
    operands: Sequence[Term]
    axes: Axes  # Those that it contracts.

    def either_way(self) -> list[tuple[Term, Term]]:
        first, second = self.operands
        return [(first, second), (second, first)]


def matmul(term: Term, axes: Axes | None = None) -> Matmul | None:
    """A `dot_general` of floats that contracts something: `axes`, or else new ones."""
    term = source(term)
    if term.op != "dot_general" or not (sizes := contracted_sizes(term)):
        return None
    axes = axes or [Axis(size) for size in sizes]
    operands = summed(term, axes)
    are_floats = operands and all(x.node.dtype in FLOATS for x in (term, *operands))
    return Matmul(term, operands, axes) if operands and are_floats else None
