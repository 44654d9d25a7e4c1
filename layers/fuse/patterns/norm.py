"""RMS norm and layer norm: `x * (mean(x ** 2) + epsilon) ** -0.5 * scale`, where `x` may be centred first."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from shunter import ops
from shunter.layers.fuse.matching.sites import (
    VIEWS,
    Found,
    Miss,
    Site,
    are_ready,
    downstream,
    first_match,
    multiplied,
    only_user,
    operand,
    rounds,
)
from shunter.runtime.jaxpr import algebra
from shunter.runtime.jaxpr.graph import Graph, Node
from shunter.runtime.jaxpr.indices import Axes, leaves, size_of
from shunter.runtime.jaxpr.layouts import restored
from shunter.runtime.jaxpr.terms import FLOATS, Term, constant, depends, same, source

_MULTIPLYING = ("mul", "div", "integer_pow", "dot_general")


@dataclasses.dataclass
class _Norm:
    root: Term
    x: Term
    features: Axes
    epsilon: float
    share: float  # Of each square in the statistic.
    centred: bool
    gain: algebra.Product
    bias: Term | None = None


def find(graph: Graph, centred: bool) -> Found:
    for anchor in graph.nodes("rsqrt", "sqrt", "pow"):
        if not anchor.identity.static and anchor.dtype in FLOATS:
            steps = (*_MULTIPLYING, *("add", "sub") * centred)
            roots = (node for node in downstream([anchor], (*VIEWS, *steps), 16) if node.op in steps)
            attempts = [functools.partial(_site, anchor, root, centred) for root in roots]
            yield from first_match(anchor, [*attempts, functools.partial(_epsilon_outside, anchor, centred)])


def _epsilon_outside(anchor: Node, centred: bool) -> None:
    """Raises for `x / (std + epsilon)` and `x / max(std, epsilon)`, which are not the ops' function."""
    for root in downstream([anchor], (*VIEWS, "mul", "add", "max", "div"), 12):
        numerator, *divisors = Term.whole(root).inputs()
        guarded = algebra.without_epsilon(algebra.scaled(divisors[0])[1]) if root.op == "div" else None
        spread = guarded and source(algebra.scaled(guarded)[1])
        if spread and spread.node is anchor:
            features = [axis for axis in numerator.axes if axis not in depends(spread)]
            moments = features and _moments(algebra.summands(spread.inputs()[0])[1], features)
            if moments and moments[1] == centred:
                raise Miss("its epsilon comes after the square root, and the op adds it before")


def _site(anchor: Node, root: Node, centred: bool) -> Site | None:
    term = Term.whole(root)
    norm = _normalised(term, anchor, centred) if root.op in _MULTIPLYING else _multiplied_out(term, anchor)
    if norm is None:
        return None
    # The gain, the bias and the last cast may follow.
    while (user := only_user(root)) and user.op in (*VIEWS, *_MULTIPLYING, "add"):
        root, term = user, Term.whole(user)
        if user.op in VIEWS and (user.op != "convert_element_type" or not rounds(user)):
            continue
        try:
            longer = _with_bias(term, anchor) if centred else None
            longer = longer or _normalised(term, anchor, centred)
        except Miss:
            break
        if longer is None or _has_extras(longer) or math.prod(user.shape) != math.prod(norm.root.node.shape):
            break
        norm = longer
    return _call(norm)


def _has_extras(norm: _Norm) -> bool:
    """Whether the gain differs from row to row, as in adaptive norms."""
    return any(not depends(term) <= set(leaves(norm.features)) for term, _ in norm.gain.factors)


def _with_bias(term: Term, anchor: Node) -> _Norm | None:
    if (total := source(term)).op != "add":
        return None
    for normed, bias in (total.inputs(), total.inputs()[::-1]):
        norm = _normalised(normed, anchor, True)
        if norm and depends(bias) <= set(leaves(norm.features)):
            return dataclasses.replace(norm, root=term, bias=bias)
    return None


def _unscaled_norm(root: Term, scaled: Term, anchor: Node, centred: bool) -> tuple[_Norm, Term] | None:
    """The norm whose statistic is under a root in `scaled`, with no gain yet, and that statistic."""
    radicand = source(Term.whole(anchor.inputs[0])).node
    factors = algebra.product(scaled).factors
    if (statistic := next((x for x, p in factors if p == -0.5 and source(x).node is radicand), None)) is None:
        return None
    varying = depends(statistic)
    features = [axis for axis in root.axes if axis not in varying]
    epsilon, parts = algebra.summands(statistic)
    if not features or (moments := _moments(parts, features)) is None or moments[1] != centred:
        return None
    x, _, share = moments
    return _Norm(root, x, features, epsilon, share, centred, algebra.Product()), statistic


def _multiplied_out(root: Term, anchor: Node) -> _Norm | None:
    """A layer norm as TensorFlow writes it: `x * factor + (bias - mean * factor)`."""
    offset, parts = algebra.summands(root, lambda term: source(term).op not in ("add", "sub", "neg"))
    if offset or len(parts) not in (2, 3):
        return None
    for (sign, scaled), (other_sign, shift), *rest in itertools.permutations(parts):
        if sign != 1 or not (found := _unscaled_norm(root, scaled, anchor, True)):
            continue
        norm, statistic = found
        with_x = _taken_out(scaled, functools.partial(same, norm.x))
        with_mean = _taken_out(shift, functools.partial(_is_mean, x=norm.x, features=norm.features))
        if not (with_x and with_mean) or with_x[1].coefficient != -other_sign * with_mean[1].coefficient:
            continue
        if not algebra.same_factors(with_x[1], with_mean[1]):
            continue
        if all(one == 1 and depends(bias) <= set(leaves(norm.features)) for one, bias in rest):
            norm.x, norm.bias = with_x[0], rest[0][1] if rest else None
            whole = _with_gain(norm, with_x[1], statistic)
            return None if whole is None or _has_extras(whole) else whole
    return None


def _normalised(root: Term, anchor: Node, centred: bool) -> _Norm | None:
    if (found := _unscaled_norm(root, root, anchor, centred)) is None:
        return None
    norm, statistic = found
    x, features = norm.x, norm.features

    def is_numerator(term: Term) -> bool:
        return bool((inner := _uncentred(term, features)) and same(inner, x)) if centred else same(term, x)

    if (taken := _taken_out(root, is_numerator)) is None:
        return None
    norm.x = (centred and _uncentred(taken[0], features)) or taken[0]
    return _with_gain(norm, taken[1], statistic)


def _taken_out(term: Term, accepts: Callable[[Term], bool]) -> tuple[Term, algebra.Product] | None:
    """A factor of the term that is accepted, and the others."""
    whole = algebra.product(term, accepts)
    factor = next((x for x, power in whole.factors if power == 1 and accepts(x)), None)
    return None if factor is None or whole.conditions else (factor, whole.without(factor))


def _with_gain(norm: _Norm, factors: algebra.Product, statistic: Term) -> _Norm | None:
    """`factors` multiply the numerator."""
    divisor = next((x for x, power in factors.factors if power == -0.5 and same(x, statistic)), None)
    if divisor is None:
        return None
    if not math.isclose(norm.share * (count := size_of(norm.features)), 1, rel_tol=1e-6):
        raise Miss(
            f"it divides the sum of {count} squares by {1 / norm.share:g}, so that is not their mean. "
            "Take the mean under the root, and put any factor in the gain"
        )
    if norm.epsilon < 0:
        raise Miss("its epsilon is negative")
    if not set(leaves(norm.root.axes)) <= set(leaves(norm.x.axes)):
        return None
    return dataclasses.replace(norm, gain=factors.without(divisor))


def _moments(parts: algebra.Summands, features: Axes) -> tuple[Term, bool, float] | None:
    """Of a mean square or a variance: whose it is, which of the two, and each element's share in it."""
    if len(parts) == 1 and (clamped := source(parts[0][1])).op == "max":
        # Flax keeps rounding from making a variance negative.
        for bound, inner in (clamped.inputs(), clamped.inputs()[::-1]):
            offset, inner_parts = algebra.summands(inner)
            if constant(bound) == 0 and not offset and parts[0][0] == 1:
                return _moments(inner_parts, features)
    positive = [part for part in parts if part[0] > 0]
    if len(positive) != 1:
        return None
    total = positive[0][1]
    if (base := _base_of_square([total])) and algebra.exponent(source(base)) == 0.5:
        total = source(base).inputs()[0]  # As in `linalg.norm(x) ** 2`.
    if (factors := algebra.summed(total, features)) is None:
        return None
    share, x = positive[0][0], _base_of_square(factors)
    if x is None or len(parts) > 2:
        return None
    if len(parts) == 2:  # mean(x ** 2) - mean(x) ** 2
        ((coefficient, term),) = (part for part in parts if part[0] <= 0)
        mean = _base_of_square([term]) if coefficient == -1 else None
        return (x, True, share) if mean and _is_mean(mean, x, features) else None
    uncentred = _uncentred(x, features)
    return (uncentred, True, share) if uncentred else (x, False, share)


def _base_of_square(factors: list[Term]) -> Term | None:
    if len(factors) == 1:
        inner = source(factors[0])
        if algebra.exponent(inner) == 2:
            return inner.inputs()[0]
        factors = inner.inputs() if inner.op == "mul" else []
    return factors[0] if factors and same(*factors) else None


def _is_mean(term: Term, x: Term, features: Axes) -> bool:
    share, total = algebra.scaled(term)
    factors = (
        algebra.summed(total, features) if math.isclose(share * size_of(features), 1, rel_tol=1e-6) else None
    )
    return bool(factors and len(factors) == 1 and same(factors[0], x))


def _uncentred(term: Term, features: Axes) -> Term | None:
    """`x`, if the term is `x - mean(x)`."""
    if (difference := source(term)).op != "sub":
        return None
    x, mean = difference.inputs()
    return x if _is_mean(mean, x, features) else None


def _is_residual(term: Term, root: Term) -> bool:
    """Whether it is the whole of a sum of two whole arrays. A sum of two products is left for RoPE."""
    if term.op != "add" or size_of(term.axes) != math.prod(term.node.shape):
        return False
    parts = term.inputs()
    return all(depends(part) >= set(leaves(root.axes)) for part in parts) and any(
        source(part).op != "mul" for part in parts
    )


def _is_used_again(total: Node, root: Node) -> bool:
    """Whether more than the norm reads the sum. If not, XLA adds it up for free in the pass before."""
    inside, waiting = set(), [root]
    while waiting:
        if (node := waiting.pop()).position > total.position and node not in inside:
            inside.add(node)
            waiting += node.inputs
    return total.is_result or any(out not in inside for step in total.users for out in step.outputs)


def _call(norm: _Norm) -> Site:
    features, everything = leaves(norm.features), leaves(norm.root.axes)
    leading = [
        rest for axes in norm.root.dimensions if (rest := [a for a in leaves(axes) if a not in features])
    ]
    holding = [axes for axes in norm.root.dimensions if set(leaves(axes)) & set(features)]
    if len(holding) > 1 and everything[-len(features) :] != features:
        raise Miss("it normalises over several axes that are not the last, as a group norm does")
    groups = [*leading, features]
    per_feature = [pair for pair in norm.gain.factors if depends(pair[0]) <= set(features)]
    per_row = [pair for pair in norm.gain.factors if not any(pair is other for other in per_feature)]
    x = operand(norm.x, *groups)
    operands = {
        "gain": [operand(term, features) for term, _ in per_feature],
        "outside": [operand(term, *groups, sparse=True) for term, _ in per_row],
        "bias": norm.bias and operand(norm.bias, features),
    }
    total = x.term
    adds = _is_residual(total, norm.root) and _is_used_again(total.node, norm.root.node)
    adds = adds and are_ready(operands, [total.node, norm.root.node])
    operands["x"] = [operand(part, *groups) for part in total.inputs()] if adds else [x]

    def compute(arrays: Any, _: str | None) -> list[jax.Array]:
        scale = multiplied(arrays["gain"], [power for _, power in per_feature], norm.gain.coefficient)
        if not per_feature:
            scale = None if scale == 1 else jnp.full(size_of(features), scale, float)
        x, *residual = (part.astype(total.node.dtype) for part in arrays["x"])
        settings = {"epsilon": norm.epsilon, "dtype": norm.root.node.dtype} | (
            {"residual": residual[0]} if adds else {}
        )
        results: Any = (
            ops.layer_norm(x, scale, arrays["bias"], **settings)
            if norm.centred
            else ops.rms_norm(x, scale, **settings)
        )  # type: ignore[arg-type, call-overload]
        out, *summed = results if adds else [results]
        out = multiplied([out, *arrays["outside"]], [1, *(power for _, power in per_row)])
        return [restored(out, groups, norm.root), *(restored(array, groups, total) for array in summed)]

    return Site([norm.root.node, *[total.node] * adds], operands, compute)
