"""RoPE: pairs of features `(a, b)` that become `(a * cos - b * sin, b * cos + a * sin)`.

The result is read once at the first of each pair and once at the second. Then the joins, rolls and signs of
every spelling fall away, and leave those two sums.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shunter import ops
from shunter.layers.fuse.matching.sites import (
    Found,
    Miss,
    Site,
    first_match,
    multiplied,
    only_user,
    operand,
    rounds,
)
from shunter.runtime.jaxpr import algebra, constants
from shunter.runtime.jaxpr.graph import Graph, Node
from shunter.runtime.jaxpr.indicators import MOST_ELEMENTS
from shunter.runtime.jaxpr.indices import Axis, Index, leaves
from shunter.runtime.jaxpr.layouts import rearranged, typed_as
from shunter.runtime.jaxpr.terms import FLOATS, Term, chain, depends, gathered, same, source, values


class _Pairing(NamedTuple):
    """Along `dimension`, pair `p` lies at `start + p * stride`, and `apart` further on."""

    dimension: int
    pairs: int
    stride: int
    apart: int
    start: int = 0


class _Part(NamedTuple):
    coefficient: float
    x: Term
    table: Term
    component: str = "real"  # Of a table of complex numbers.


def find(graph: Graph) -> Found:
    for root in graph.nodes("concatenate", "stack", "scatter", "add", "sub"):
        if root.dtype in FLOATS and not root.identity.static:
            yield from first_match(root, (functools.partial(_site, root, way) for way in _pairings(root)))


def _pairings(root: Node) -> Iterator[_Pairing]:
    if root.op == "stack":
        yield from [_Pairing(root.params["axis"], 1, 1, 1)] * (len(root.inputs) == 2)
    elif root.op == "concatenate":
        sizes = [piece.shape[root.params["dimension"]] for piece in root.inputs]
        for first in range(len(sizes) - 1) if len(sizes) <= 4 else ():
            if sizes[first] == sizes[first + 1]:
                yield _Pairing(root.params["dimension"], sizes[first], 1, sizes[first], sum(sizes[:first]))
    elif (
        root.shape
        and root.shape[-1] % 2 == 0
        and (root.op == "scatter" or all(source(x).op == "mul" for x in Term.whole(root).inputs()))
    ):
        last, pairs = len(root.shape) - 1, root.shape[-1] // 2
        yield from (_Pairing(last, pairs, 1, pairs), _Pairing(last, pairs, 2, 1))


def _products(term: Term) -> list[list[_Part]]:
    """Each way to read the term as a sum of two products of a feature and a table."""
    if (component := source(term)).op in ("real", "imag"):
        return _complex_products(component)
    offset, parts = algebra.summands(term, depth=1)
    products = [(coefficient, source(part)) for coefficient, part in parts]
    if offset or len(parts) != 2 or any(product.op != "mul" for _, product in products):
        return []
    readings = []
    for coefficient, product in products:
        (first_scale, first), (second_scale, second) = map(algebra.scaled, product.inputs())
        coefficient *= first_scale * second_scale
        readings.append([_Part(coefficient, first, second), _Part(coefficient, second, first)])
    return [list(order) for parts in itertools.product(*readings) for order in (parts, parts[::-1])]


def _complex_products(component: Term) -> list[list[_Part]]:
    """The same for a component of `(a + bi) * (cos + sin * i)`."""
    product = source(component.inputs()[0])
    for z, table in (product.inputs(), product.inputs()[::-1]) if product.op == "mul" else ():
        if pair := _components(source(z)):
            (a, b), sign = (pair, -1.0) if component.op == "real" else (pair[::-1], 1.0)
            if _joined(*pair):
                return [[_Part(1.0, a, table), _Part(sign, b, table, "imag")]]
    return []


def _components(z: Term) -> list[Term]:
    """`a` and `b`, if the term is `complex(a, b)` or `a + 1j * b`."""
    if z.op == "complex":
        return list(map(_simplified, z.inputs()))
    a, product = map(source, z.inputs()) if z.op == "add" else (z, z)
    for unit, b in itertools.permutations(map(source, product.inputs())) if product.op == "mul" else ():
        are_real = all(x.op == "convert_element_type" and x.node.inputs[0].dtype in FLOATS for x in (a, b))
        if are_real and np.all(constants.value_of(unit.node, 1) == 1j):
            return [a.inputs()[0], b.inputs()[0]]
    return []


def _simplified(term: Term) -> Term:
    """From jax 0.12, `a + 1j * b` is `complex(a + real(w), imag(w))`, with `w = complex(0 * b, 1 * b)`."""

    inner = source(term)
    if inner.op in ("real", "imag") and (whole := source(inner.inputs()[0])).op == "complex":
        return whole.inputs()[inner.op == "imag"]
    if inner.op == "add" and (rest := source(_simplified(inner.inputs()[1]))).op == "mul":
        factors = (constants.value_of(source(factor).node, 1) for factor in rest.inputs())
        return inner.inputs()[0] if any(np.all(value == 0) for value in factors) else term
    return term


def _site(root: Node, pairing: _Pairing) -> Site | None:
    whole, pair = Term.whole(root), Axis(pairing.pairs)
    first, second = (
        _products(
            whole.with_index(pairing.dimension, Index.over([pair], pairing.stride, pairing.start + offset))
        )
        for offset in (0, pairing.apart)
    )
    crossed = False
    for (a_cos, b_sin), (b_cos, a_sin) in itertools.product(first, second):
        if not (same(a_cos.x, a_sin.x) and same(b_cos.x, b_sin.x)):
            continue
        joined, tables = _joined(a_cos.x, b_cos.x), depends(a_cos.table) | depends(a_sin.table)
        if joined is None or not tables <= depends(a_cos.x):
            continue
        crossed = True
        turns = a_cos.coefficient == b_cos.coefficient and a_sin.coefficient == -b_sin.coefficient
        turns &= (a_cos.component, a_sin.component) == (b_cos.component, b_sin.component)
        if turns and _equal(a_cos.table, b_cos.table) and _equal(a_sin.table, b_sin.table):
            return _call(whole, pairing, pair, *joined, a_cos, a_sin)
    if crossed:
        raise Miss(
            "the two features of a pair are not shown to turn by one angle. Make the full tables from half "
            "ones inside the fused function, as in concatenate([cos, cos], -1)"
        )
    return None


def _joined(a: Term, b: Term) -> tuple[Term, Axis] | None:
    """One term for both, with the axis that leads from `a` to `b`."""
    for one, other in itertools.product(chain(a), list(chain(b))):
        if one.node.identity is other.node.identity:
            differing = [d for d, (i, j) in enumerate(zip(one.at, other.at, strict=True)) if not i.equals(j)]
            if len(differing) != 1:
                return None
            start, end = one.at[differing[0]], other.at[differing[0]]
            if end.offset <= start.offset or start.strides != end.strides:
                return None
            half = Axis(2)
            return one.with_index(
                differing[0], Index(start.offset, (*start.steps, (half, end.offset - start.offset)))
            ), half
    return None


def _equal(first: Term, second: Term) -> bool:
    first, second = source(first, far=True), source(second, far=True)
    if same(first, second):
        return True
    if first.node.identity is not second.node.identity:
        return False
    if first.op in constants.ELEMENTWISE:
        return all(map(_equal, first.inputs(), second.inputs()))
    if first.op == "gather":  # Rows of a table, picked by position.
        one, other = gathered(first), gathered(second)
        if (
            not one
            or not other
            or one[1].keys() != other[1].keys()
            or not all(map(same, one[1].values(), other[1].values()))
        ):
            return False
        first, second = one[0], other[0]
        for dimension in one[1]:
            rows = Index.over([Axis(first.node.shape[dimension])])
            first, second = first.with_index(dimension, rows), second.with_index(dimension, rows)
        return _equal(first, second)
    tables = [values(term, first.axes, MOST_ELEMENTS) for term in (first, second)]
    return tables[0] is not None and tables[1] is not None and np.array_equal(tables[0], tables[1])


def _call(
    whole: Term, pairing: _Pairing, pair: Axis, x: Term, half: Axis, cos: _Part, sin: _Part
) -> Site | None:
    root, at = whole.node, pairing.dimension
    dimensions = [list(index.strides) for d, index in enumerate(whole.at) if d != at and index.steps]
    strides, tables = source(x).address.strides, depends(cos.table) | depends(sin.table)
    if not set(leaves([pair, *(axis for axes in dimensions for axis in axes)])) <= strides.keys():
        return None
    pairs = leaves([pair])
    if not pairs and dimensions:  # The pairs are a dimension of their own: the nearest in memory.
        pairs = min(dimensions, key=lambda axes: strides[leaves(axes)[-1]])
        dimensions.remove(pairs)
    if not pairs:
        return None
    interleaved = strides[half] < strides[leaves(pairs)[-1]]
    shared = [axes for axes in dimensions[len(dimensions) > 2 :] if not set(leaves(axes)) & tables]
    leading = [axes for axes in dimensions if axes not in shared] or [[]]
    heads = [axis for axes in shared for axis in axes]
    groups = [*leading, heads, [*pairs, half] if interleaved else [half, *pairs]]
    # What a partial RoPE passes by.
    ends = (
        list(itertools.accumulate(piece.shape[at] for piece in root.inputs))
        if root.op == "concatenate"
        else []
    )
    pieces = [Term.whole(piece) for piece in root.inputs[: len(ends)]]
    before = [piece for piece, end in zip(pieces, ends, strict=True) if end <= pairing.start]
    after = pieces[len(before) + 2 :]
    operands: dict[str, Any] = {
        "x": operand(x, *groups),
        "tables": [operand(part.table, *leading, pairs, sparse=True) for part in (cos, sin)],
        "around": [
            [operand(piece, *(list(i.strides) for i in piece.at)) for piece in side if piece.node.shape[at]]
            for side in (before, after)
        ],
    }
    user = only_user(root)
    out = user if user and user.op == "convert_element_type" and rounds(user) else root

    def compute(arrays: Any, _: str | None) -> list[jax.Array]:
        cosines, sines = (
            multiplied([getattr(table, part.component)], [1], part.coefficient)
            for table, part in zip(arrays["tables"], (cos, sin), strict=True)
        )
        cosines, sines = (
            jnp.broadcast_to(t, (*t.shape[:-1], arrays["x"].shape[-1] // 2)) for t in (cosines, sines)
        )
        turned = ops.rotary(arrays["x"], cosines, sines, interleaved=interleaved, dtype=out.dtype)
        wanted = [list(index.strides) for index in whole.at]
        wanted[at] = [pair, half] if pairing.apart < pairing.stride else [half, pair]
        turned = rearranged(turned, [axis for group in groups for axis in group], wanted)
        if before or after:
            left, right = ([piece.astype(out.dtype) for piece in side] for side in arrays["around"])
            turned = jnp.concatenate([*left, turned, *right], at)
        return [typed_as(turned, out)]

    return Site([out], operands, compute, always_gains=True, halved=operands["tables"])
