"""SwiGLU and its kin: `(activation(x @ gate + b) * (x @ up + c)) @ down`."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from shunter import ops
from shunter.layers.fuse.matching.sites import (
    Found,
    Miss,
    Site,
    extended,
    first_match,
    narrowest,
    operand,
    precision_of,
)
from shunter.runtime.jaxpr import algebra, constants
from shunter.runtime.jaxpr.graph import Graph, Node
from shunter.runtime.jaxpr.indices import Axes, leaves
from shunter.runtime.jaxpr.layouts import restored
from shunter.runtime.jaxpr.terms import Term, constant, depends, same, source

# Analytic functions that agree all along these points are one function.
_POINTS = np.concatenate([np.linspace(-12, 12, 481), [-300.0, -40.0, 40.0, 300.0]])
_SMOOTH = {
    "silu": _POINTS * scipy.special.expit(_POINTS),
    "gelu": _POINTS * (1 + np.tanh(math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3))) / 2,
    "gelu_exact": _POINTS * scipy.special.ndtr(_POINTS),
}


class _Projection(NamedTuple):
    x: Term
    weight: Term
    bias: Term | None
    matmul: algebra.Matmul


def find(graph: Graph) -> Found:
    uses: dict[Node, list[Callable[[], Site | None]]] = {}
    for down in graph.nodes("dot_general"):
        for side, node in enumerate(down.inputs):
            if (product := source(Term.whole(node))).op in ("mul", "div", "select_n"):
                uses.setdefault(product.node, []).append(functools.partial(_site, down, side))
    for product_node, attempts in uses.items():
        yield from first_match(product_node, attempts)


def _is_projection(term: Term) -> bool:
    """A matmul, or a sum with one."""
    inner = source(term)
    parts = [source(x) for x in inner.inputs()] if inner.op == "add" else [inner]
    return any(part.op == "dot_general" for part in parts) or (inner.op == "add" and _is_projection(parts[0]))


def _projections_in(term: Term, depth: int = 8) -> list[Term]:
    inner = source(term)
    follow = depth and (inner.op in constants.ELEMENTWISE or _is_relu(inner))
    inside = [found for x in (inner.inputs() if follow else ()) for found in _projections_in(x, depth - 1)]
    # GELU adds a projection to its own cube.
    is_polynomial = len(inside) > 1 and all(same(found, inside[0]) for found in inside)
    return [term] if _is_projection(term) and not is_polynomial else inside


def _is_relu(term: Term) -> bool:
    """Only `jax.nn.relu` itself: a maximum with 0 has another gradient at 0."""
    if term.op != "custom_jvp_call":
        return False
    origin = term.node.params["call_jaxpr"].debug_info.func_src_info
    return origin.startswith("relu at ") and "jax/_src/nn" in origin


def _site(down: Node, side: int) -> Site | None:
    root = Term.whole(extended(down))
    if (last := algebra.matmul(root)) is None:
        return None
    product, weight = last.either_way()[side]
    whole = algebra.product(product, _is_projection)
    for raised, power in whole.factors:
        rest = whole.without(raised)
        if power != 1 or not _is_projection(raised):
            continue
        inside = [_projections_in(term) for term, _ in rest.factors]
        gated = next((term for terms in inside for term in terms), None)
        if gated is None or not all(inside) or same(gated, raised):
            continue
        if all(same(term, gated) for terms in inside for term in terms) and not all(
            _is_projection(t) for t, _ in rest.factors
        ):
            return _call(root, last, weight, gated, raised, rest)
    return None


def _activation(product: algebra.Product, gated: Term) -> tuple[str, float]:
    """The activation that the product is a multiple of, and that multiple."""
    (first, power), *others = product.factors
    if not others and power == 1 and _is_relu(relu := source(first)) and same(relu.inputs()[0], gated):
        return "relu", product.coefficient
    dtypes: list[Any] = []

    def evaluate(term: Term) -> Any:
        if (number := constant(term)) is not None:
            dtypes.append(narrowest(term))
            return float(number) + 0 * _POINTS
        if same(term, gated):
            return _POINTS
        inner = source(term)
        if inner.op not in constants.SMOOTH:
            return _POINTS * np.nan
        return constants.apply(inner.node, [evaluate(x) for x in inner.inputs()])

    with np.errstate(all="ignore"):
        curve = math.prod(evaluate(term) ** power for term, power in product.factors) + 0 * _POINTS
        slope = curve[-1] / _POINTS[-1]
        errors = {name: np.abs(curve / slope - known).max() for name, known in _SMOOTH.items()}
    name = min(errors, key=errors.__getitem__)
    # Its constants were rounded to the dtype that it computes in.
    if not errors[name] <= 1e-5 + max((float(jnp.finfo(dtype).eps) / 4 for dtype in dtypes), default=0):
        raise Miss("no kernel has its activation. Use jax.nn's silu, gelu or relu")
    return name, product.coefficient * float(slope)


def _projection(term: Term, hidden: Axes, features: Axes | None) -> _Projection | None:
    inner = source(term)
    for product, *bias in [inner.inputs(), inner.inputs()[::-1]] if inner.op == "add" else [[inner]]:
        found = algebra.matmul(product, features)
        if found is None or (bias and not depends(bias[0]) <= set(leaves(hidden))):
            continue
        for x, weight in found.either_way():
            own, of_x = depends(weight), depends(x)
            if own == set(leaves([*hidden, *found.axes])) and not of_x & set(leaves(hidden)):
                return _Projection(x, weight, bias[0] if bias else None, found)
    return None


def _call(
    root: Term, last: algebra.Matmul, down: Term, gated: Term, raised: Term, rest: algebra.Product
) -> Site:
    hidden, (activation, multiple) = last.axes, _activation(rest, gated)
    if rest.conditions:
        raise Miss("the gated product is masked or dropped out before the last matmul. Do that after it")
    gate = _projection(gated, hidden, None)
    up = gate and _projection(raised, hidden, gate.matmul.axes)
    if not gate or not up:
        raise Miss(
            "its gate and up projections are not each one matmul with one weight, as with adapters or experts"
        )
    if not same(gate.x, up.x):
        raise Miss("its gate and up projections have different inputs")
    features, of_weight, of_x = gate.matmul.axes, depends(down), depends(gate.x)
    if of_weight & of_x:
        raise Miss("its last weight differs from token to token, as with experts")
    out = [axis for axis in root.axes if axis in of_weight]
    tokens = [kept for axes in root.dimensions if (kept := [axis for axis in axes if axis not in of_weight])]
    matmuls = [gate.matmul.term.node, up.matmul.term.node, last.term.node]
    dtype = jnp.result_type(*(x.dtype for node in matmuls for x in node.inputs))
    if dtype == jnp.float16 and not 0.5 <= abs(multiple) <= 2:
        raise Miss("without the factor on its product, that could overflow float16. Use bfloat16")
    operands = {
        "x": operand(gate.x, *tokens, features),
        "gate": operand(gate.weight, features, hidden, deepest=True),
        "up": operand(up.weight, features, hidden, deepest=True),
        "down": operand(down, hidden, out, deepest=True),
    }
    operands |= {
        name: operand(one.bias, hidden) for name, one in (("gate_bias", gate), ("up_bias", up)) if one.bias
    }

    def compute(arrays: Any, quantize: str | None) -> list[jax.Array]:
        with precision_of(*matmuls):
            result = ops.gated_mlp(**arrays, activation=activation, quantize=quantize, dtype=dtype)
        result = result if math.isclose(multiple, 1, rel_tol=1e-7) else result * multiple
        return [restored(result, [*tokens, out], root)]

    return Site([root.node], operands, compute, matmuls[:2], always_gains=True)
