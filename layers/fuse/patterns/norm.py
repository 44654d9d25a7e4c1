"""RMS norm and layer norm: `x * (mean(x ** 2) + epsilon) ** -0.5 * scale`, where `x` may be centred first."""

import dataclasses
import functools
import math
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
    centred: bool
    gain: algebra.Product
    bias: Term | None = None


def find(graph: Graph, centred: bool) -> Found:
    for anchor in graph.nodes("rsqrt", "sqrt", "pow"):
        if not anchor.identity.static and anchor.dtype in FLOATS:
            roots = (
                node for node in downstream([anchor], (*VIEWS, *_MULTIPLYING), 12) if node.op in _MULTIPLYING
            )
            yield from first_match(
                anchor, (functools.partial(_site, anchor, root, centred) for root in roots)
            )


def _site(anchor: Node, root: Node, centred: bool) -> Site | None:
    if (norm := _normalised(Term.whole(root), anchor, centred)) is None:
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


def _normalised(root: Term, anchor: Node, centred: bool) -> _Norm | None:
    radicand = source(Term.whole(anchor.inputs[0])).node
    roots = [
        pair for pair in algebra.product(root).factors if pair[1] == -0.5 and source(pair[0]).node is radicand
    ]
    if not roots:
        return None
    statistic = roots[0][0]
    varying = depends(statistic)
    features = [axis for axis in root.axes if axis not in varying]
    epsilon, parts = algebra.summands(statistic)
    if not features or (moments := _moments(parts, features)) is None or moments[1] != centred:
        return None
    x, _, share = moments

    def is_numerator(term: Term) -> bool:
        return bool((inner := _uncentred(term, features)) and same(inner, x)) if centred else same(term, x)

    whole = algebra.product(root, is_numerator)
    numerator = next((term for term, power in whole.factors if power == 1 and is_numerator(term)), None)
    divisor = next((term for term, power in whole.factors if power == -0.5 and same(term, statistic)), None)
    if numerator is None or divisor is None or whole.conditions:
        return None
    if not math.isclose(share * size_of(features), 1, rel_tol=1e-6):
        raise Miss(
            f"it divides the sum of {size_of(features)} squares by {1 / share:g}, so that is not their mean"
        )
    if epsilon < 0:
        raise Miss("its epsilon is negative")
    x = (centred and _uncentred(numerator, features)) or numerator
    if not set(leaves(root.axes)) <= set(leaves(x.axes)):
        return None
    return _Norm(root, x, features, epsilon, centred, whole.without(numerator, divisor))


def _moments(parts: algebra.Summands, features: Axes) -> tuple[Term, bool, float] | None:
    """Of a mean square or a variance: whose it is, which of the two, and each element's share in it."""
    if len(parts) == 1 and (clamped := source(parts[0][1])).op == "max":
        # Flax keeps rounding from making a variance negative.
        for bound, inner in (clamped.inputs(), clamped.inputs()[::-1]):
            offset, inner_parts = algebra.summands(inner)
            if constant(bound) == 0 and not offset and parts[0][0] == 1:
                return _moments(inner_parts, features)
    positive = [part for part in parts if part[0] > 0]
    if len(positive) != 1 or (factors := algebra.summed(positive[0][1], features)) is None:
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
