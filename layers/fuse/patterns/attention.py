"""Recognises attention: a matmul of queries and keys, a softmax over the keys, and a matmul with values."""

import functools
from collections.abc import Iterator

from shunter.layers.fuse.attention.call import Formula, site_of
from shunter.layers.fuse.attention.dropout import Dropout
from shunter.layers.fuse.matching import softmax
from shunter.layers.fuse.matching.sites import VIEWS, Found, Miss, Site, downstream, extended, first_match
from shunter.runtime.jaxpr import algebra
from shunter.runtime.jaxpr.graph import Graph, Node, is_random
from shunter.runtime.jaxpr.indicators import conditions_of, indicator
from shunter.runtime.jaxpr.indices import Axes, Axis, Index, leaves, size_of
from shunter.runtime.jaxpr.terms import Term, constant, depends, same, source

_SCALING = ("mul", "div")


def find(graph: Graph) -> Found:
    for anchor in graph.nodes("exp"):
        yield from first_match(anchor, (functools.partial(_site, anchor, root) for root in _roots(anchor)))


def _roots(exponentials: Node) -> Iterator[Node]:
    """The matmuls with the weights, each followed by what may divide its result by their sum."""
    weights = {exponentials}
    for node in downstream([exponentials], (*VIEWS, *_SCALING, "select_n", "slice", "dot_general"), 24):
        if not weights.intersection(node.inputs):
            continue
        if node.op != "dot_general" or not node.params["dimension_numbers"][0][0]:
            weights.add(node)
        else:
            yield node
            yield from (later for later in downstream([node], (*VIEWS, *_SCALING), 6) if later.op in _SCALING)


def _site(anchor: Node, root_node: Node) -> Site | None:
    root = Term.whole(extended(root_node))
    outer = algebra.product(root)
    for term, power in outer.factors if not outer.conditions else ():
        second = algebra.matmul(term) if power == 1 else None
        for weights, value in second.either_way() if second else ():
            product = algebra.product(weights).times(outer.without(term))
            exponential = next((x for x, p in product.factors if p == 1 and source(x).node is anchor), None)
            if second and exponential:
                return _weighted_sum(
                    root, second, value, source(exponential).inputs()[0], product.without(exponential)
                )
    return None


def _weighted_sum(
    root: Term, second: algebra.Matmul, value: Term, exponent: Term, rest: algebra.Product
) -> Site | None:
    keys = second.axes
    parts, sinks = softmax.without_maximum(exponent, keys), None
    for total in (x for x, power in rest.factors if power == -1):
        inner = softmax.exponent_of_sum(total, keys)
        if (inner and same(inner, exponent)) or (sinks := _sinks(total, exponent, keys)):
            rest = rest.without(total)
            break
    else:
        if (less := _less_logsumexp(exponent, parts, keys)) is None:
            if any(power == -1 for _, power in rest.factors) and softmax.scores_of(parts):
                raise Miss("its weights are not divided by their own sum over the keys, and nothing else")
            return None
        parts = less
    if (scores := softmax.scores_of(parts)) is None:
        return None
    for query, key in scores.matmul.either_way():
        of_query, of_key = depends(query), depends(key)
        if not of_query & set(leaves(keys)) and of_key >= set(leaves(keys)):
            return site_of(
                Formula(root, second, query, key, value, scores, sinks, *_dropout(rest, keys, scores))
            )
    return None


def _sinks(total: Term, exponent: Term, keys: Axes) -> Term | None:
    """If the sum is over the keys' scores and one more, first or last, that one."""
    columns = [Axis(size_of(keys) + 1)]
    summed = softmax.exponent_of_sum(total, columns)
    parts = softmax.without_maximum(summed, columns) if summed else []
    if summed is None or columns[0].parts or len(parts) != 1 or parts[0][0] != 1:
        return None
    for first, sink in (0, size_of(keys)), (1, 0):
        if same(summed.substituted(columns, Index.over(keys, offset=first)), exponent):
            return parts[0][1].substituted(columns, Index(sink))
    return None


def _less_logsumexp(exponent: Term, parts: algebra.Summands, keys: Axes) -> algebra.Summands | None:
    """The scores, if the exponent is they less their logsumexp."""
    offset, everything = softmax.summands(exponent)
    for coefficient, term in parts:
        inner = source(term)
        summed = (
            softmax.exponent_of_sum(inner.inputs()[0], keys)
            if inner.op == "log" and coefficient == -1
            else None
        )
        if summed is not None:
            its_offset, its_parts = softmax.summands(summed)
            difference = [*everything, (1.0, term), *((-c, x) for c, x in its_parts)]
            if offset == its_offset and not algebra.collected(difference):
                return softmax.without_maximum(summed, keys)
    return None


def _dropout(
    rest: algebra.Product, keys: Axes, scores: softmax.Scores
) -> tuple[algebra.Product, Dropout | None]:
    """Parts what multiplies the weights into dropout, and factors that may as well multiply the result."""
    outside = algebra.Product(rest.coefficient)
    conditions = [simple for condition in rest.conditions for simple in conditions_of(condition)]
    for term, power in rest.factors:
        if not depends(term) & set(leaves(keys)):
            outside.factors.append((term, power))
            continue
        found = indicator(term)
        ways = [way for way in (found.ways() if found else ()) if way.off == 0]
        if not ways or power != 1:
            raise Miss(
                "its weights are multiplied after the softmax by something that differs from key to key"
            )
        conditions += ways[0].conditions
        outside.coefficient *= float(ways[0].on)
    masks = [condition for penalty in scores.penalties for condition in penalty.conditions]
    again = [condition for condition in conditions if any(map(condition.equals, masks))]
    if (
        again
        and softmax.are_alike(again, masks)
        and not any(penalty.is_added for penalty in scores.penalties)
    ):
        scores.masked_again = True
        conditions = [condition for condition in conditions if not any(map(condition.equals, masks))]
    if not conditions:
        return outside, None
    dropout = _bernoulli(conditions[0]) if len(conditions) == 1 else None
    if dropout is None:
        raise Miss(
            "its weights are masked after the softmax, by neither the mask of its scores nor dropout. Mask "
            "the scores alone, and draw dropout with jax.random.bernoulli"
        )
    return outside, dropout


def _bernoulli(condition: algebra.Condition) -> Dropout | None:
    kept = source(condition.term, far=True)
    step = kept.node.step
    if step is None or not is_random(step.equation) or step.equation.params["name"] != "_bernoulli":
        return None
    key, chance = (Term.whole(node) for node in step.inputs)
    if (share := constant(chance)) is None or not 0 < share < 1:
        return None
    return Dropout(kept, key, 1 - float(share)) if condition.holds else None
