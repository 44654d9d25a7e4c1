"""What attention and the loss share: a softmax, and the scores of a matmul that it is taken of."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from shunter.layers.fuse.matching.sites import Miss, multiplied
from shunter.runtime.jaxpr import algebra, constants
from shunter.runtime.jaxpr.algebra import Condition, Summands
from shunter.runtime.jaxpr.indicators import conditions_of, indicator
from shunter.runtime.jaxpr.indices import Axes, leaves
from shunter.runtime.jaxpr.terms import Term, depends, source

# A score that is set to this, or less, has no weight beside any that still has digits before its point.
_HIDING = -9e8
_HARMLESS = 100.0
_FAINTEST = -1e3  # What a scale after the mask may make of its constant.


def is_maximum(term: Term) -> bool:
    """Whether it is a row's largest score. Taking that off changes neither a softmax nor its gradient."""
    inner = source(term)
    if inner.op == "stop_gradient":
        return is_maximum(inner.inputs()[0])
    if (chosen := algebra.selection(inner)) and source(chosen.condition.term).op == "is_finite":
        return is_maximum(chosen.term)
    return inner.op == "reduce_max"


def exponent_of_sum(term: Term, axes: Axes) -> Term | None:
    """`x`, if the term is the sum of `exp(x)` over `axes`."""
    inner = source(term)
    factors = algebra.summed(inner.inputs()[0] if inner.op == "abs" else inner, axes)
    if not factors or len(factors) != 1:
        return None
    chosen = algebra.selection(source(factors[0]))
    if (exponential := source(chosen.term if chosen else factors[0])).op != "exp":
        return None
    exponent = exponential.inputs()[0]
    return exponent if chosen is None or _leaves_out_zeros(chosen, exponent) else None


def _leaves_out_zeros(chosen: algebra.Selection, exponent: Term) -> bool:
    """`softmax(where=)` sums only where the exponent is not -inf, which changes nothing."""
    masks = (algebra.selection(source(x)) for c, x in summands(exponent)[1] if c > 0)
    return chosen.otherwise == 0 and any(
        mask
        and mask.otherwise == -math.inf
        and are_alike(*(conditions_of(x.condition) for x in (mask, chosen)))
        for mask in masks
    )


def are_alike(first: list[Condition], second: list[Condition]) -> bool:
    return all(
        any(map(one.equals, others)) for ones, others in ((first, second), (second, first)) for one in ones
    )


def summands(term: Term) -> tuple[float, Summands]:
    """Takes the scores apart, but not a bias or a mask: `(1 - mask) * -1e9` must not become two terms."""

    def holds_scores(term: Term, depth: int = 10) -> bool:
        inner = source(term)
        if not jnp.issubdtype(inner.node.dtype, jnp.floating):
            return False
        inside = inner.inputs() if depth and inner.op in constants.ELEMENTWISE else ()
        is_reduced = inner.op in ("dot_general", "reduce_sum") or is_maximum(inner)
        return is_reduced or any(holds_scores(x, depth - 1) for x in inside)

    return algebra.summands(term, lambda term: not holds_scores(term))


def without_maximum(term: Term, axes: Axes) -> Summands:
    """The summands of the scores that an exponent is made of."""
    offset, parts = summands(term)
    if abs(offset) > _HARMLESS:
        raise Miss(f"{offset:g} is added to all its scores, which rounds them. Leave that out")
    return [(c, x) for c, x in parts if not (is_maximum(x) and not depends(x) & set(leaves(axes)))]


class Penalty(NamedTuple):
    """A mask: where the conditions do not all hold, a score is set to `value`, or has it added."""

    conditions: list[Condition]
    constant: float
    factor: float
    term: Term  # What is added, as a bias would be, or else the masked scores.
    is_added: bool
    after: int  # How many of the biases the scores have by then.

    @property
    def value(self) -> float:
        return self.factor * self.constant


@dataclasses.dataclass
class Scores:
    """`cap * tanh((scale * factors * matmul + biases) / cap)`, and then the penalties."""

    matmul: algebra.Matmul
    scale: float = 1.0
    factors: list[tuple[Term, float]] = dataclasses.field(default_factory=list)
    biases: Summands = dataclasses.field(default_factory=list)
    cap: float | None = None
    penalties: list[Penalty] = dataclasses.field(default_factory=list)
    masked_again: bool = False  # Whether the weights get the same mask, so that a fully masked row is 0.

    @property
    def bias_follows_mask(self) -> bool:
        return any(not penalty.is_added and penalty.after < len(self.biases) for penalty in self.penalties)

    @property
    def is_float16(self) -> bool:
        return any(x.node.dtype == jnp.float16 for x in self.matmul.operands)

    def times(self, factor: float) -> "Scores":
        if any(factor > 0 and factor * penalty.value > _FAINTEST for penalty in self.penalties):
            raise Miss("its scores are scaled down so far after the mask that it hides nothing")
        if factor <= 0 and (self.cap or self.penalties):
            raise Miss("its scores are negated after the mask or the cap")
        return dataclasses.replace(
            self,
            scale=self.scale * factor,
            biases=[(factor * c, x) for c, x in self.biases],
            cap=self.cap and self.cap * factor,
            penalties=[penalty._replace(factor=factor * penalty.factor) for penalty in self.penalties],
        )

    def scaled_biases(self, arrays: list[jax.Array]) -> list[jax.Array]:
        """Each bias, given their terms' arrays."""
        return [multiplied([x], [1], c) for x, (c, _) in zip(arrays, self.biases, strict=True)]

    def bias(self, arrays: list[jax.Array]) -> jax.Array | None:
        return total(self.scaled_biases(arrays))

    def add(self, coefficient: float, term: Term) -> None:
        mask = indicator(term)
        for way in mask.ways() if mask else ():
            # In float64 a fully masked row keeps its scores beside any but the lowest constants.
            swamps = term.node.dtype != jnp.float64 or coefficient * float(way.off) < -1e18
            if way.on == 0 and swamps and hides(coefficient * float(way.off), term):
                is_added = not self._takes_factor_off(way.conditions)
                self.penalties.append(
                    Penalty(way.conditions, float(way.off), coefficient, term, is_added, len(self.biases))
                )
                return
        if self.cap:
            raise Miss("a bias is added after the soft cap. Add it before")
        self.biases.append((coefficient, term))

    def _takes_factor_off(self, conditions: list[Condition]) -> bool:
        """GPT-2 selects by arithmetic: `scores * mask - 1e10 * (1 - mask)`."""
        for at, (term, power) in enumerate(() if self.biases or self.penalties or self.cap else self.factors):
            found = indicator(term)
            for way in found.ways() if found and power == 1 else ():
                if (way.on, way.off) == (1, 0) and are_alike(way.conditions, conditions):
                    self.factors = self.factors[:at] + self.factors[at + 1 :]
                    return True
        return False


def total(biases: list[jax.Array]) -> jax.Array | None:
    return sum(biases[1:], biases[0]) if biases else None


def hides(value: float, like: Term) -> bool:
    return value <= _HIDING or (like.node.dtype == jnp.float16 and value <= -(2.0**15))


def scores_of(parts: Summands, depth: int = 8) -> Scores | None:
    """The scores that are this sum, if one of its terms comes from a matmul."""
    for main, (coefficient, term) in enumerate(parts if depth else ()):
        if scores := _scores(term, depth - 1):
            scores = scores.times(coefficient)
            for other in (*parts[:main], *parts[main + 1 :]):
                scores.add(*other)
            return scores
    return None


def _inner_scores(term: Term, depth: int) -> Scores | None:
    offset, parts = summands(term)
    scores = scores_of(parts, depth)
    if scores and offset:
        raise Miss("a constant is added to the scores before their mask or cap")
    return scores


def _scores(term: Term, depth: int) -> Scores | None:
    inner = source(term)
    if inner.op == "tanh":
        scores = _inner_scores(inner.inputs()[0], depth)
        if scores and (scores.cap or scores.penalties):
            raise Miss("the soft cap comes after a mask, which then hides nothing. Cap the scores first")
        return scores and dataclasses.replace(scores, cap=1.0)
    if chosen := algebra.selection(inner):
        if scores := _inner_scores(chosen.term, depth):
            if not hides(chosen.otherwise, inner):
                raise Miss(
                    f"its mask sets scores to {chosen.otherwise:g}, which others may lie near or below. "
                    "Use the dtype's lowest number, or -inf"
                )
            conditions = conditions_of(chosen.condition)
            scores.penalties.append(
                Penalty(conditions, chosen.otherwise, 1.0, inner, False, len(scores.biases))
            )
        return scores
    product = algebra.product(term, lambda factor: indicator(factor) is not None)
    for factor, power in product.factors if not product.conditions else ():
        if power == 1 and (found := algebra.matmul(factor)):
            scores = Scores(found, product.coefficient, product.without(factor).factors)
            if scores.factors and scores.is_float16:
                raise Miss("the factor on its scores could overflow float16 on an operand. Use bfloat16")
            return scores
    return None
