"""Reads what is computed from a head's logits as a polynomial in three numbers for each token.

They are the logits' logsumexp, the label's logit, and the logits' sum. Every cross entropy is such a
polynomial, with coefficients that the logits have no part in.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from shunter.layers.fuse.matching import softmax
from shunter.layers.fuse.matching.sites import Miss
from shunter.runtime.jaxpr import algebra
from shunter.runtime.jaxpr.algebra import Condition, Product
from shunter.runtime.jaxpr.graph import Node
from shunter.runtime.jaxpr.indicators import indicator
from shunter.runtime.jaxpr.indices import Axes, Axis, Index, leaves, size_of
from shunter.runtime.jaxpr.terms import Term, as_index, chain, constant, depends, gathered, same, source

LOGSUMEXP, PICKED, TOTAL = "logsumexp", "picked", "total"
# These must cancel or be summed away: one logit, and the maximum that a softmax takes off.
_LOGIT, _SHIFT = "logit", "shift"
_CLASS_WEIGHTS = "its classes have weights of their own. Weigh each token by class_weights[labels]"


class Unknown(Exception):
    """The value is no such polynomial."""


class Labels(NamedTuple):
    term: Term
    outside: str  # What a label outside the vocabulary picks: "nothing", "nan" or the "nearest".


class Atom(NamedTuple):
    kind: str
    term: Term  # The logits, at 0 along the vocabulary unless this is one logit. Or else the shift.
    labels: Labels | None = None
    # Plain indexing takes the nearest class for a label outside the vocabulary, and drops the gradient.
    dropped: bool = False


@dataclasses.dataclass
class Monomial:
    """The sum over `bound` of `weight * prod(atoms)`."""

    weight: Product
    atoms: tuple[Atom, ...] = ()
    bound: tuple[Axis, ...] = ()
    valid: Labels | None = None  # If set, it is 0 wherever these labels are outside the vocabulary.

    def times(self, other: "Monomial") -> "Monomial":
        if (
            (self.bound and (other.bound or other.atoms))
            or (other.bound and self.atoms)
            or (self.valid and other.valid)
        ):
            raise Unknown
        return Monomial(
            self.weight.times(other.weight),
            self.atoms + other.atoms,
            self.bound + other.bound,
            self.valid or other.valid,
        )

    def scaled(self, factor: float) -> "Monomial":
        return dataclasses.replace(self, weight=self.weight.times(Product(factor)))


type _Read = Callable[[Term, int], list[Monomial]]


class Reader:
    """`vocabulary` counts through the classes along `dimension` of the logits.

    Indexing by constants that count evenly reads as a slice. With `fixed_labels`, they are labels.
    """

    def __init__(self, logits: Node, dimension: int, vocabulary: Index, fixed_labels: bool = False) -> None:
        self.logits, self.dimension, self.size = logits, dimension, size_of(vocabulary.strides)
        self._fixed_labels = fixed_labels
        self._classes = vocabulary.offset, vocabulary.stride_of(list(vocabulary.strides))
        # Sums that stand side by side get the same axes, so that their terms can be compared.
        self._axes: dict[tuple[int, int], Axis] = {}
        self._from_logits: dict[Node, bool] = {}

    def whole(self, node: Node) -> tuple[Term, list[Monomial]]:
        """The node as a term, and its polynomial."""
        axes, level = self._new_axes(node.shape, 0)
        root = Term(node, tuple(Index.over([axis]) for axis in axes))
        polynomial = self._read(root, level)
        if any(atom.kind in (_LOGIT, _SHIFT) for monomial in polynomial for atom in monomial.atoms):
            raise Unknown
        return root, polynomial

    def over_classes(self, token: Term, axes: Axes) -> Term:
        offset, stride = self._classes
        return token.with_index(self.dimension, Index.over(axes, stride or 1, offset))

    def _new_axes(self, sizes: list[int] | tuple[int, ...], level: int) -> tuple[list[Axis], int]:
        levels = list(itertools.accumulate((size > 1 for size in sizes), initial=level))
        return [
            self._axes.setdefault((at, size), Axis(size)) for at, size in zip(levels, sizes, strict=False)
        ], levels[-1]

    def _is_from_logits(self, node: Node) -> bool:
        known, waiting = self._from_logits, [node]
        while waiting:  # A sum over hundreds of weights is too deep for recursion.
            last = waiting[-1]
            inputs = last.inputs if last.position > self.logits.position and last not in known else ()
            if unknown := [x for x in inputs if x not in known]:
                waiting += unknown
            else:
                is_logits = last.identity is self.logits.identity
                known.setdefault(waiting.pop(), is_logits or any(known[x] for x in inputs))
        return known[node]

    def _read(self, term: Term, level: int) -> list[Monomial]:
        inner = source(term)
        if not self._is_from_logits(inner.node):
            number = constant(term)
            return [Monomial(Product(factors=[(term, 1.0)]) if number is None else Product(float(number)))]
        if picked := self._picked_by_constants(term, self._read, level):
            return picked
        if inner.node.identity is self.logits.identity:
            return [Monomial(Product(), (Atom(_LOGIT, inner),))]
        if softmax.is_maximum(inner):
            return [Monomial(Product(), (Atom(_SHIFT, inner),))]

        def each() -> list[list[Monomial]]:
            return [self._read(x, level) for x in inner.inputs()]

        match inner.op:
            case "add" | "sub":
                first, second = each()
                return _without_shifts([*first, *(m.scaled(1 if inner.op == "add" else -1) for m in second)])
            case "neg":
                return [monomial.scaled(-1) for monomial in each()[0]]
            case "mul":
                return _multiplied(*each())
            case "div" if not self._is_from_logits(source(divisor := inner.inputs()[1]).node):
                number = constant(divisor)
                reciprocal = Product(1 / float(number)) if number else Product(factors=[(divisor, -1.0)])
                return _multiplied(self._read(inner.inputs()[0], level), [Monomial(reciprocal)])
            case "select_n" if (chosen := algebra.selection(inner)) and chosen.otherwise == 0:
                if not self._is_from_logits(chosen.condition.term.node):
                    return _multiplied(
                        self._read(chosen.term, level), [Monomial(Product(conditions=[chosen.condition]))]
                    )
            case "log":
                return self._log(inner.inputs()[0], level)
            case "gather" if found := gathered(inner):
                return self._picked(inner, *found, self._read, level)
            case "reduce_sum" | "dot_general":
                axes, deeper = self._new_axes(algebra.contracted_sizes(inner), level)
                polynomials = [self._read(x, deeper) for x in algebra.summed(inner, axes) or ()]
                monomials = (
                    _multiplied(*polynomials)
                    if len(polynomials) == 2
                    else polynomials[0]
                    if polynomials
                    else None
                )
                if monomials is not None:
                    return _without_shifts(
                        [part for monomial in monomials for part in self._summed(monomial, axes)]
                    )
            case _ if algebra.exponent(inner) == 2:
                base = self._read(inner.inputs()[0], level)
                return _multiplied(base, base)
        raise Unknown

    def _token(self, logit: Term, axes: Axes) -> Term:
        """The token, if `axes` count through all its logits."""
        token = logit.with_index(self.dimension, Index())
        if (
            size_of(axes) != self.size
            or not same(logit, self.over_classes(token, axes))
            or set(token.axes) & set(leaves(axes))
        ):
            raise Unknown
        return token

    def _log(self, term: Term, level: int) -> list[Monomial]:
        """The logarithm of a sum of exponentials, of a softmax, or of the label's entry in one."""
        if picked := self._picked_by_constants(term, self._log, level):
            return picked
        if (inner := source(term)).op == "gather" and (found := gathered(inner)):
            return self._picked(inner, *found, self._log, level)
        product, monomials = algebra.product(term), []
        if product.coefficient != 1 or product.conditions:
            raise Unknown
        for factor, power in product.factors:
            is_exp = (inner := source(factor)).op == "exp"
            log = self._read(inner.inputs()[0], level) if is_exp else self._logsumexp(factor, level)
            monomials += [monomial.scaled(power) for monomial in log]
        return _without_shifts(monomials)

    def _logsumexp(self, total: Term, level: int) -> list[Monomial]:
        classes = [Axis(self.size)]
        if (exponent := softmax.exponent_of_sum(total, classes)) is None:
            raise Unknown
        monomials = self._read(exponent, level)
        shifts = [
            m
            for m in monomials
            if _is_plain(m, _SHIFT) and not depends(m.atoms[0].term) & set(leaves(classes))
        ]
        logits = [m for m in monomials if _is_plain(m, _LOGIT) and m.weight.coefficient == 1]
        if len(logits) != 1 or len(monomials) != len(shifts) + 1:
            raise Unknown
        return [
            Monomial(Product(), (Atom(LOGSUMEXP, self._token(logits[0].atoms[0].term, classes)),)),
            *shifts,
        ]

    def _picked_by_constants(self, term: Term, read: _Read, level: int) -> list[Monomial] | None:
        for gather in (x for x in chain(term) if self._fixed_labels and x.op == "gather"):
            for dimension in gather.node.params["dimension_numbers"].start_index_map:
                with contextlib.suppress(Unknown):
                    if found := gathered(gather, as_data=dimension):
                        return self._picked(gather, *found, read, level)
        return None

    def _picked(
        self,
        gather: Term,
        rows: Term,
        by_data: dict[int, Term],
        read: _Read,
        level: int,
    ) -> list[Monomial]:
        if len(by_data) != 1:
            raise Unknown
        ((dimension, term),), params = by_data.items(), gather.node.params
        classes, found = [Axis(rows.node.shape[dimension])], []
        monomials = read(rows.with_index(dimension, Index.over(classes)), level)
        atoms = [atom for monomial in monomials for atom in monomial.atoms]
        if not any(atom.kind == _LOGIT for atom in atoms) or any(
            depends(atom.term) & set(leaves(classes)) for atom in atoms if atom.kind != _LOGIT
        ):
            raise Unknown  # It picks among tokens, and not among classes.
        fills = params["mode"].name == "FILL_OR_DROP"
        if fills and params["fill_value"] == params["fill_value"]:
            raise Miss("a label outside the vocabulary picks a fill value. Leave the fill value NaN")
        for monomial in monomials:
            if any(depends(x) & set(leaves(classes)) for x in _terms(monomial.weight)):
                raise Miss(_CLASS_WEIGHTS)
            labels = Labels(term, "nan" if fills else "nearest")
            atoms = [
                Atom(PICKED, self._token(a.term, classes), labels) if a.kind == _LOGIT else a
                for a in monomial.atoms
            ]
            dropped = params["mode"].name == "PROMISE_IN_BOUNDS"
            found.append(
                dataclasses.replace(monomial, atoms=tuple(a._replace(dropped=dropped) for a in atoms))
            )
        return found

    def _summed(self, monomial: Monomial, axes: Axes) -> list[Monomial]:
        logits = [atom for atom in monomial.atoms if atom.kind == _LOGIT]
        tokens = {axis for atom in monomial.atoms if atom not in logits for axis in depends(atom.term)}
        if logits:
            classes = list(logits[0].term.at[self.dimension].strides)
        else:
            classes = next(
                (
                    leaves([axis])
                    for axis in axes[::-1]
                    if axis.size == self.size and not tokens & set(leaves([axis]))
                ),
                [],
            )
        others = tuple(axis for axis in leaves(axes) if axis not in classes)
        monomial = dataclasses.replace(monomial, bound=others + monomial.bound)
        if not monomial.atoms or not classes or not set(classes) <= set(leaves(axes)):
            return [
                dataclasses.replace(monomial, bound=tuple(dict.fromkeys((*leaves(axes), *monomial.bound))))
            ]
        if len(logits) > 1 or (logits and len(monomial.atoms) > 1) or tokens & set(classes):
            raise Unknown
        weight, labels, on, off = self._targets(monomial.weight, classes)
        base = dataclasses.replace(monomial, weight=weight)
        if logits:
            token = self._token(logits[0].term, classes)
            each = dataclasses.replace(base, atoms=(Atom(TOTAL, token),)).scaled(off)
            labelled = dataclasses.replace(base, atoms=(Atom(PICKED, token, labels),), valid=labels)
        else:
            each, labelled = base.scaled(off * self.size), dataclasses.replace(base, valid=labels)
        return [each] * bool(off) + [labelled.scaled(on - off)] * (labels is not None)

    def _targets(self, weight: Product, classes: Axes) -> tuple[Product, Labels | None, float, float]:
        """Parts a weight into the token's, and targets that are `on` for its label and `off` for the rest."""

        def varies(term: Term) -> bool:
            return bool(depends(term) & set(leaves(classes)))

        # In `where(targets != 0, targets * x, 0)`, targets that are an indicator stand for the condition too.
        guarded = [
            x for x, _ in weight.factors if varies(x) and any(_guards(c, x) for c in weight.conditions)
        ]
        conditions = [c for c in weight.conditions if not any(_guards(c, x) for x in guarded)]
        whole = Product(weight.coefficient, [], conditions)
        for term, power in weight.factors:
            stays = power != 1 or (any(term is x for x in guarded) and indicator(term))
            parts = (
                Product(factors=[(term, power)]) if stays else algebra.product(term, lambda x: not varies(x))
            )
            whole = whole.times(parts)
        rest = Product(
            whole.coefficient,
            [f for f in whole.factors if not varies(f[0])],
            [c for c in whole.conditions if not varies(c.term)],
        )
        found = [indicator(term) if power == 1 else None for term, power in whole.factors if varies(term)]
        found += [indicator(c.term) if c.holds else None for c in whole.conditions if varies(c.term)]
        if not found:
            return rest, None, 1.0, 1.0
        for way in found[0].ways() if len(found) == 1 and found[0] else ():
            varying = [condition for condition in way.conditions if varies(condition.term)]
            masks = [condition for condition in way.conditions if not varies(condition.term)]
            if len(varying) == 1 and not (masks and way.off) and (labels := _one_hot(varying[0], classes)):
                if guarded and not (way.on and all(map(indicator, guarded))):
                    raise Miss("its targets have weights under a `where`. Weigh each token's loss instead")
                return rest.times(Product(conditions=masks)), labels, float(way.on), float(way.off)
        if len(found) > 1 and any(found):
            raise Miss(_CLASS_WEIGHTS)
        raise Miss(
            "its targets are not made from integer labels inside the fused function. Pass the labels in, "
            "and call one_hot there"
        )


class EpsilonReader(Reader):
    """Reads `log(p + epsilon)` as `log(p)`. That is another function, so this only names near misses."""

    def _log(self, term: Term, level: int) -> list[Monomial]:
        return super()._log(algebra.without_epsilon(term) or term, level)


def _guards(condition: Condition, x: Term) -> bool:
    """Whether the condition is `x != 0`."""
    term = source(condition.term)
    is_unequal = term.op == ("ne" if condition.holds else "eq")
    return is_unequal and constant(term.inputs()[1]) == 0 and same(term.inputs()[0], x)


def _one_hot(condition: Condition, classes: Axes) -> Labels | None:
    term = source(condition.term, far=True)
    if term.op != ("eq" if condition.holds else "ne") or not jnp.issubdtype(
        term.node.inputs[0].dtype, jnp.integer
    ):
        return None
    for labels, counter in (term.inputs(), term.inputs()[::-1]):
        index = as_index(counter)
        if index and index.equals(Index.over(classes)) and not depends(labels) & set(leaves(classes)):
            return Labels(labels, "nothing")
    return None


def _terms(weight: Product) -> list[Term]:
    return [*(term for term, _ in weight.factors), *(condition.term for condition in weight.conditions)]


def _is_plain(monomial: Monomial, kind: str) -> bool:
    """Whether it is a constant times one atom of this kind."""
    return [atom.kind for atom in monomial.atoms] == [kind] and not (
        _terms(monomial.weight) or monomial.bound or monomial.valid
    )


def _multiplied(first: list[Monomial], second: list[Monomial]) -> list[Monomial]:
    if len(first) * len(second) > 32:
        raise Unknown
    return [one.times(other) for one in first for other in second]


def same_weights(one: Monomial, other: Monomial) -> bool:
    """Whether they differ only in their coefficients and atoms."""
    first, second = one.weight, other.weight
    return (
        algebra.same_factors(first, second)
        and softmax.are_alike(first.conditions, second.conditions)
        and set(leaves(one.bound)) == set(leaves(other.bound))
        and bool(one.valid) == bool(other.valid)
    )


def _without_shifts(polynomial: list[Monomial]) -> list[Monomial]:
    """Adds up the multiples of each shift, and drops those that cancel."""
    kept: list[Monomial] = []
    for monomial in polynomial:
        is_shift = [atom.kind for atom in monomial.atoms] == [_SHIFT]
        for at, other in enumerate(kept if is_shift else ()):
            if (
                [a.kind for a in other.atoms] == [_SHIFT]
                and same(other.atoms[0].term, monomial.atoms[0].term)
                and same_weights(other, monomial)
            ):
                total = other.weight.coefficient + monomial.weight.coefficient
                kept[at] = dataclasses.replace(
                    other, weight=dataclasses.replace(other.weight, coefficient=total)
                )
                break
        else:
            kept.append(monomial)
    return [monomial for monomial in kept if monomial.weight.coefficient]
