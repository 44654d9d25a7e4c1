"""Works out, in NumPy, the values that depend on constants alone.

A value keeps size 1 along each dimension that it does not vary over, so a broadcast or an iota costs nothing.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from shunter.runtime.jaxpr.graph import Node


def _divide(a: Any, b: Any) -> Any:
    return a / b if jnp.issubdtype(a.dtype, jnp.inexact) else (a - np.fmod(a, b)) // b


COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
# Analytic wherever they are defined.
SMOOTH: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "neg": np.negative,
    "square": np.square, "exp": np.exp, "log": np.log, "tanh": np.tanh, "sin": np.sin, "cos": np.cos,
    "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "pow": np.power, "logistic": scipy.special.expit,
    "erf": scipy.special.erf, "erfc": scipy.special.erfc, "integer_pow": np.power,
}  # fmt: skip
ELEMENTWISE: dict[str, Callable[..., Any]] = SMOOTH | COMPARISONS | {
    "max": np.maximum, "min": np.minimum, "abs": np.abs, "sign": np.sign, "rem": np.fmod, "floor": np.floor,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "convert_element_type": np.asarray, "real": np.real, "imag": np.imag,
}  # fmt: skip
# They change where a value lies or what JAX knows of it, and not the value.
LABELS = ("copy", "name", "sharding_constraint", "reshard", "pvary")


def apply(node: Node, operands: Sequence[Any]) -> np.ndarray:
    """The elementwise primitive that makes `node`, on other operands and with no rounding to its dtype."""
    exponent = [node.params["y"]] if node.op == "integer_pow" else []
    with np.errstate(all="ignore"):
        return np.asarray(ELEMENTWISE[node.op](*operands, *exponent))


def rounded(node: Node, operands: Sequence[Any]) -> np.ndarray:
    with np.errstate(all="ignore"):
        return apply(node, operands).astype(node.dtype)


def value_of(node: Node, limit: int) -> np.ndarray | None:
    """None unless the node is constant, and nothing on the way to it has over `limit` elements."""
    if not node.identity.static:
        return None
    known = node.identity.known
    if limit not in known:
        known[limit] = value_of(node.outer, limit) if node.outer else _computed(node, limit)
    return known[limit]


def _computed(node: Node, limit: int) -> np.ndarray | None:
    params, fits = node.params, math.prod(node.shape) <= limit
    if node.step is None:
        plain = fits and not jnp.issubdtype(node.dtype, jax.dtypes.extended)
        return np.asarray(node.value, node.dtype) if plain else None
    if node.op == "iota":
        at = params["dimension"]
        steps = np.arange(node.shape[at]).astype(node.dtype) if node.shape[at] <= limit else None
        return (
            steps
            if steps is None
            else np.expand_dims(steps, tuple(d for d in range(len(node.shape)) if d != at))
        )
    if node.op not in (*ELEMENTWISE, *LABELS, *_LAYOUTS, "concatenate", "stop_gradient"):
        return None
    inputs: list[Any] = [value_of(source, limit) for source in node.inputs]
    if any(x is None for x in inputs):
        return None
    if node.op in (*LABELS, "stop_gradient"):
        return inputs[0]
    if node.op in ELEMENTWISE:
        shape = np.broadcast_shapes((1,) * len(node.shape), *(x.shape for x in inputs))
        return rounded(node, inputs).reshape(shape) if math.prod(shape) <= limit else None
    if inputs[0].size == 1 and node.op != "concatenate":
        return inputs[0].reshape((1,) * len(node.shape))
    if node.op in ("reshape", "tile", "concatenate"):
        if not fits:
            return None
        inputs = [np.broadcast_to(x, source.shape) for x, source in zip(inputs, node.inputs, strict=True)]
    if node.op == "concatenate":
        return np.concatenate(inputs, params["dimension"])
    return _LAYOUTS[node.op](inputs[0], **params)


def _broadcast(x: np.ndarray, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Any:
    return np.expand_dims(x, tuple(d for d in range(len(shape)) if d not in broadcast_dimensions))


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    ranges = zip(x.shape, start_indices, limit_indices, strides or [1] * x.ndim, strict=True)
    return x[tuple(slice(None) if size == 1 else slice(*range_) for size, *range_ in ranges)]


_LAYOUTS: dict[str, Callable[..., np.ndarray]] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "reshape": lambda x, *, new_sizes, dimensions, **_: (
        x.transpose(dimensions) if dimensions else x
    ).reshape(new_sizes),
    "tile": lambda x, *, reps: np.tile(x, reps),
    "squeeze": lambda x, *, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
}
