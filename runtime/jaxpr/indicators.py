"""Finds the conditions behind a mask, through any logic, casts and arithmetic that was done to it."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from shunter.runtime.jaxpr import constants
from shunter.runtime.jaxpr.algebra import Condition
from shunter.runtime.jaxpr.terms import Term, chain, constant

MOST_ELEMENTS = 2**24  # Of a constant table that is looked through.
_DEPTH = 16


class Indicator(NamedTuple):
    """A term with two values: `on` where all conditions hold, and `off` elsewhere."""

    conditions: list[Condition]
    on: Any
    off: Any

    def ways(self) -> list["Indicator"]:
        """Itself, and its opposite if that too is a conjunction."""
        flipped = [Indicator([condition.negated()], self.off, self.on) for condition in self.conditions]
        return [self, *flipped] if len(flipped) == 1 else [self]


def conditions_of(condition: Condition) -> list[Condition]:
    """The simplest conditions that all hold exactly where this one does."""
    found = indicator(condition.term)
    for way in found.ways() if found else ():
        on, off = (bool(x > (condition.threshold or 0)) == condition.holds for x in way[1:])
        if on and (not off or not way.conditions):
            return way.conditions
    return [condition]


def indicator(term: Term, depth: int = _DEPTH) -> Indicator | None:
    if (number := constant(term)) is not None:
        return Indicator([], number, number)
    *outer, inner = chain(term, far=True)
    found = _combined(inner, depth) if depth and inner.op in constants.ELEMENTWISE else None
    found = found or (
        Indicator([Condition(inner)], np.True_, np.False_) if inner.node.dtype == bool else _table(inner)
    )
    if found is None:
        return None
    on, off = found[1:]
    with np.errstate(over="ignore"):
        for cast in reversed(outer):
            on, off = (np.asarray(x).astype(cast.node.dtype) for x in (on, off))
    return Indicator(found.conditions, on, off)


def _combined(term: Term, depth: int) -> Indicator | None:
    """An elementwise function of indicators is one too, if only one of their combinations stands out."""
    operands = []
    for operand in term.inputs():
        if (found := indicator(operand, depth - 1)) is None:
            return None
        operands.append(found)
    for ways in itertools.product(*(operand.ways() for operand in operands)):
        cases = itertools.product(*([way.on, way.off] if way.conditions else [way.on] for way in ways))
        on, *others = (constants.rounded(term.node, [np.asarray(x) for x in case]) for case in cases)
        if all(other == others[0] for other in others):
            conditions = [condition for way in ways for condition in way.conditions]
            return Indicator(conditions, on, others[0] if others else on)
    return None


def _table(term: Term) -> Indicator | None:
    """A constant array that holds two numbers."""
    array = constants.value_of(term.node, MOST_ELEMENTS)
    if array is None or not array.size or array.dtype.kind == "c":
        return None
    known = term.node.identity.known
    if "ends" not in known:
        low, high = array.min(), array.max()
        known["ends"] = (low, high) if ((array == low) | (array == high)).all() else None
    if known["ends"] is None:
        return None
    low, high = known["ends"]
    return (
        Indicator([Condition(term, True, float(low))], high, low)
        if low != high
        else Indicator([], high, high)
    )
