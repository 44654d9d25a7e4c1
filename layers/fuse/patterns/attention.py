"""Attention: a matmul of queries and keys, a softmax over the keys, and a matmul with the values."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from shunter import ops
from shunter.layers.fuse.matching import softmax
from shunter.layers.fuse.matching.masks import Layout, Mask
from shunter.layers.fuse.matching.sites import (
    VIEWS,
    Found,
    Miss,
    Site,
    downstream,
    extended,
    first_match,
    multiplied,
    narrowest,
    operand,
    precision_of,
)
from shunter.runtime.jaxpr import algebra
from shunter.runtime.jaxpr.graph import Graph, Node, is_random
from shunter.runtime.jaxpr.indicators import conditions_of, indicator
from shunter.runtime.jaxpr.indices import Axes, Axis, leaves, size_of
from shunter.runtime.jaxpr.layouts import CONSTRAINTS, restored
from shunter.runtime.jaxpr.terms import Term, chain, constant, depends, same, source

_LONG = 1024**2  # Over this many scores a head, XLA's backend too saves memory.
_SCALING = ("mul", "div")


@dataclasses.dataclass
class _Dropout:
    kept: Term
    key: Term
    rate: float


def find(graph: Graph) -> Found:
    for anchor in graph.nodes("exp"):
        yield from first_match(anchor, (functools.partial(_site, anchor, root) for root in _roots(anchor)))


def _roots(exponentials: Node) -> Iterator[Node]:
    """The matmuls with the weights, each followed by what may divide its result by their sum."""
    weights = {exponentials}
    for node in downstream([exponentials], (*VIEWS, *_SCALING, "select_n", "dot_general"), 24):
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
    sums = [
        x
        for x, power in rest.factors
        if power == -1 and (inner := softmax.exponent_of_sum(x, keys)) and same(inner, exponent)
    ]
    parts = softmax.without_maximum(exponent, keys)
    if sums:
        rest = rest.without(sums[0])
    elif (parts := _less_logsumexp(exponent, parts, keys)) is None:  # type: ignore[assignment]
        if any(power == -1 for _, power in rest.factors) and softmax.scores_of(
            softmax.without_maximum(exponent, keys)
        ):
            raise Miss("its weights are not divided by their own sum over the keys, and nothing else")
        return None
    if (scores := softmax.scores_of(parts)) is None:
        return None
    for query, key in scores.matmul.either_way():
        of_query, of_key = depends(query), depends(key)
        if not of_query & set(leaves(keys)) and of_key >= set(leaves(keys)):
            return _call(root, second, query, key, value, scores, *_dropout(rest, keys, scores))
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
) -> tuple[algebra.Product, _Dropout | None]:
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
    if again and softmax.are_alike(again, masks) and not any(penalty.added for penalty in scores.penalties):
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


def _bernoulli(condition: algebra.Condition) -> _Dropout | None:
    kept = source(condition.term, far=True)
    step = kept.node.step
    if step is None or not is_random(step.equation) or step.equation.params["name"] != "_bernoulli":
        return None
    key, chance = (Term.whole(node) for node in step.inputs)
    if (share := constant(chance)) is None or not 0 < share < 1:
        return None
    return _Dropout(kept, key, 1 - float(share)) if condition.holds else None


def _layout(scores: softmax.Scores, query: Term, key: Term, value: Term, keys: Axes) -> tuple[Layout, Axes]:
    """Gives each axis its part. Any choice has the same result, and this one follows the user's meaning.

    Also returns the axes of the key heads.
    """
    own = [depends(c.term) for penalty in scores.penalties for c in penalty.conditions]
    order = [*source(query).axes, *scores.matmul.term.axes, *value.axes]
    of_query, shared = set(leaves(query.axes)), set(leaves([*operand_axes(key), *operand_axes(value)]))
    inner = set(leaves([*keys, *scores.matmul.axes]))
    order = [axis for axis in dict.fromkeys(leaves(order)) if axis not in inner]
    of_scores = set(leaves(scores.matmul.term.axes))
    alone = [axis for axis in order if axis in of_query and axis not in shared]
    if not alone:
        raise Miss("it has one query for its keys, as in decoding, and the kernels need many")
    # The queries are what a mask relates to the keys, or else the likeliest dimension.
    masked = [
        found for axes in own if axes & set(leaves(keys)) and (found := [a for a in alone if a in axes])
    ]
    dimensions = [found for axes in query.dimensions if (found := [a for a in leaves(axes) if a in alone])]
    queries = (
        min(masked, key=size_of)
        if masked
        else max(dimensions, key=lambda d: (size_of(d) == size_of(keys), size_of(d)))
    )
    common = [axis for axis in order if axis in shared and axis in of_scores]
    key_heads = [axis for axis in common if order.index(axis) > order.index(queries[0])] or common[1:][-1:]
    batch = [axis for axis in common if axis not in key_heads]
    return Layout(
        batch, [*key_heads, *(axis for axis in alone if axis not in queries)], queries, keys
    ), key_heads


def operand_axes(term: Term) -> list[Axis]:
    """The axes that are left of a term once any repetition is undone."""
    for inner in chain(term):
        if inner.op in CONSTRAINTS:
            break
    return inner.axes


def _unscaled(term: Term) -> tuple[float, Term, Any]:
    """Takes a constant factor off, so that it needs no pass of its own. Also returns the dtype."""
    coefficient, inner = algebra.scaled(term)
    dtype = min(narrowest(term), narrowest(inner), key=lambda dtype: dtype.itemsize)
    if any(link.op in CONSTRAINTS for link in chain(term)):
        return 1.0, term, dtype
    return coefficient, inner, dtype


def _call(
    root: Term,
    second: algebra.Matmul,
    query: Term,
    key: Term,
    value: Term,
    scores: softmax.Scores,
    outside: algebra.Product,
    dropout: _Dropout | None,
) -> Site:
    (query_scale, query, query_dtype), (key_scale, key, key_dtype) = _unscaled(query), _unscaled(key)
    dtype = jnp.result_type(query_dtype, key_dtype, *(x.node.dtype for x in second.operands))
    layout, key_heads = _layout(scores, query, key, value, second.axes)
    size, scale = scores.matmul.axes, scores.scale * query_scale * key_scale
    of_scores = set(leaves([*layout.batch, *layout.heads, *layout.queries, *layout.keys]))
    value_size = [axis for axis in root.axes if axis not in of_scores]
    of_queries, of_keys = (layout.batch, layout.queries, layout.heads), (layout.batch, layout.keys, key_heads)
    spread = [term for term, _ in (*scores.factors, *((x, 0) for _, x in scores.biases))]
    spread += [condition.term for penalty in scores.penalties for condition in penalty.conditions]
    if not all(depends(term) <= of_scores for term in spread):
        raise Miss("one set of scores is used under several masks or biases")

    def within(groups: Any) -> list[tuple[Term, float]]:
        return [
            pair for pair in scores.factors if depends(pair[0]) <= set(leaves(a for g in groups for a in g))
        ]

    on_queries = within(of_queries)
    on_keys = [pair for pair in within(of_keys) if not any(pair is other for other in on_queries)]
    if len(on_queries) + len(on_keys) < len(scores.factors):
        raise Miss("its scores are multiplied by something that depends on both the query and the key")
    has_bias = bool(scores.biases)
    mask, scores.biases, leaks = _mask_and_biases(scores, layout)
    highest = max((penalty.value for penalty in scores.penalties), default=0.0)
    broadcast = _is_broadcast(dropout, layout) if dropout else False
    operands = {
        "query": [
            operand(x, *of_queries, size, sparse=x is not query) for x in (query, *(x for x, _ in on_queries))
        ],
        "key": [operand(x, *of_keys, size, sparse=x is not key) for x in (key, *(x for x, _ in on_keys))],
        "value": operand(value, *of_keys, value_size),
        "biases": [layout.over_scores(term) for _, term in scores.biases],
        "mask": mask.operands,
        "outside": [operand(term, *of_queries, value_size, sparse=True) for term, _ in outside.factors],
        "rng": dropout and operand(dropout.key),
    }
    matmuls = scores.matmul.term.node, second.term.node

    def compute(arrays: Any, _: str | None) -> list[jax.Array]:
        q, k = (
            multiplied(arrays[name], [1, *(power for _, power in factors)])
            for name, factors in (("query", on_queries), ("key", on_keys))
        )
        v, gain, arguments = arrays["value"], outside.coefficient, mask.arguments(arrays["mask"])
        settings: dict[str, Any] = {
            "scale": scale,
            "soft_cap": scores.cap,
            "dtype": dtype,
            "context_axis": (),
        }
        settings["bias"] = scores.bias(arrays["biases"])
        if dropout and arrays["rng"] is not None:
            settings |= {
                "dropout_rate": dropout.rate,
                "dropout_rng": arrays["rng"],
                "broadcast_dropout": broadcast,
            }
            gain *= 1 - dropout.rate
        width = max(q.shape[3], v.shape[3])
        wide_q, wide_k, wide_v = (
            x if x.shape[3] == width else jnp.pad(x, [(0, 0)] * 3 + [(0, width - x.shape[3])])
            for x in (q, k, v)
        )
        with precision_of(*matmuls):
            out = ops.attention(wide_q, wide_k, wide_v, **arguments, **settings)[..., : v.shape[3]]
            if leaks and "dropout_rng" not in settings:
                out = _with_leak(scale, out, q, k, v, mask.hides_row(arguments))
        if mask.may_hide_rows and (scores.masked_again or highest == -math.inf):
            # The code that follows may look for the NaN.
            out = jnp.where(mask.hides_row(arguments), 0 if scores.masked_again else jnp.nan, out)
        # Dropout's own gain was rounded to the dtype.
        gain = 1.0 if math.isclose(gain, 1, rel_tol=float(jnp.finfo(dtype).eps) / 2) else gain
        out = multiplied([out, *arrays["outside"]], [1, *(power for _, power in outside.factors)], gain)
        return [restored(out, [*of_queries, value_size], root)]

    def guard(arrays: Any) -> jax.Array:
        """A bias as low as the mask's constant, on all that a row sees, lets the masked keys count."""
        bias, seen = scores.bias(arrays["biases"]), mask.seen(mask.arguments(arrays["mask"]))
        assert bias is not None
        return ((seen & (bias > highest / 2)).any(-1) | ~seen.any(-1)).all()

    guarded = has_bias and mask.hides_keys and -math.inf < highest < 0
    notes = [f"Its dropout of {dropout.rate:.3g} draws other bits than the plain code's."] if dropout else []
    notes += ["The plain code runs for a bias that hides all the keys that the mask leaves a row."] * guarded
    long = size_of(layout.queries) * size_of(layout.keys) > _LONG
    kept = dropout.kept.node if dropout else None
    return Site(
        [root.node],
        operands,
        compute,
        matmuls[:1],
        long,
        kept,
        " ".join(notes),
        (),
        guard if guarded else None,
    )


def _is_broadcast(dropout: _Dropout, layout: Layout) -> bool:
    drawn, each = depends(dropout.kept), set(leaves([*layout.queries, *layout.keys]))
    if drawn not in (each, each | set(leaves([*layout.batch, *layout.heads]))):
        raise Miss("its dropout is neither drawn for every weight nor shared by all of the batch and heads")
    return drawn == each


def _mask_and_biases(scores: softmax.Scores, layout: Layout) -> tuple[Mask, algebra.Summands, bool]:
    """A fully masked row shows how the mask was applied. Also says whether its scores get a gradient."""
    penalties = scores.penalties
    mask = Mask(layout, (condition for penalty in penalties for condition in penalty.conditions))
    if not mask.may_hide_rows or all(penalty.value == -math.inf for penalty in penalties):
        return mask, scores.biases, False
    added = [penalty.added for penalty in penalties if penalty.added]
    chosen = [penalty for penalty in penalties if not penalty.added]
    if not added and len({penalty.value for penalty in chosen}) == 1 and not scores.bias_follows_mask:
        return mask, scores.biases, False
    if len(penalties) == len(added) == 1 and not scores.biases and not scores.cap:
        return mask, [], True
    mask = Mask(layout, (condition for penalty in chosen for condition in penalty.conditions))
    if not chosen and not scores.cap:
        return mask, [*scores.biases, *added], False
    raise Miss(
        "what a fully masked row gives depends on the order and the constants of its masks. "
        "Join them with `&`, and apply them last, in one `where`"
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_leak(
    scale: float, out: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, hidden: jax.Array
) -> jax.Array:
    """A mask that is added swamps the scores of a fully masked row, which then has the mean of the values.

    So has the op's. But unlike a `where`, an addition lets a gradient through to those scores.
    """
    return out


@_with_leak.defjvp
def _leak(scale: float, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (out, q, k, v, hidden), (d_out, d_q, d_k, *_) = primals, tangents
    spread = ((v - v.mean(1, jnp.float32, keepdims=True)) * (scale / v.shape[1])).astype(out.dtype)

    def through(queries: jax.Array, keys: jax.Array) -> jax.Array:
        covariance = jnp.einsum("bshd,bshe->bhde", keys.astype(out.dtype), spread)
        grouped = queries.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3]).astype(out.dtype)
        return jnp.einsum("bthgd,bhde->bthge", grouped, covariance).reshape(out.shape)

    return out, d_out + jnp.where(hidden, through(d_q, k) + through(q, d_k), 0)
