"""Calls a chosen backend on flat lists of shards, and checks what it returns."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shunter.runtime.kernel.backend import XLA
from shunter.runtime.kernel.choice import Choice, attempt
from shunter.runtime.kernel.primitive import Arrays, is_float, over_floats
from shunter.runtime.kernel.request import describe, flatten, shape_of, spread
from shunter.runtime.sharding.rules import Dims, RuleError, spoken


def forward(choice: Choice, operands: Arrays) -> Arrays:
    results = choice.backend.code.forward(*spread(operands, choice.request.shapes), **choice.keywords())
    return _checked_results(choice, "forward", results)


def forward_saving(choice: Choice, operands: Arrays) -> tuple[Arrays, Any]:
    """The results and the residuals."""
    if choice.backend.code.vjp is None:
        return forward(choice, operands), None
    pair = choice.backend.code.vjp[0](*spread(operands, choice.request.shapes), **choice.keywords())
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{_who(choice, 'fwd')} must return a pair: (results, residuals).")
    return _checked_results(choice, "fwd", pair[0]), pair[1]


def backward(choice: Choice, residuals: Any, cotangents: Arrays) -> Arrays:
    """From a cotangent for each float result to a gradient for each float operand."""
    request, given = choice.request, iter(cotangents)
    assert choice.backend.code.vjp is not None
    every = [
        next(given) if is_float(dims.shape) else np.zeros(choice.layout.shard(dims).shape, jax.dtypes.float0)
        for dims in request.results
    ]
    gradients = choice.backend.code.vjp[1](residuals, request.pack(every), **choice.keywords())
    if not isinstance(gradients, tuple | list) or len(gradients) != len(request.shapes):
        raise TypeError(
            f"{_who(choice, 'bwd')} must return a tuple with a gradient, or None, for each of the "
            f"{len(request.shapes)} operands."
        )
    checked = []
    for number, dims in enumerate(spread(request.operands, request.shapes)):
        if dims is None or not is_float(dims.shape):
            continue
        gradient, shard = gradients[number], choice.layout.shard(dims)
        if gradient is None:
            gradient = jnp.zeros(shard.shape, shard.dtype)
        _check_shape(choice, "bwd", f"the gradient of operand {number}", gradient, dims)
        checked.append(gradient.astype(shard.dtype))
    return checked


def backward_afresh(choice: Choice, operands: Arrays, cotangents: Arrays) -> Arrays:
    """The backward pass with no residuals to start from."""
    if choice.backend.code.vjp is None:
        choice = plain_twin(choice)
    if choice.backend.code.vjp is not None:
        return backward(choice, forward_saving(choice, operands)[1], cotangents)
    function, floats = over_floats(lambda *args: forward(choice, args), operands)
    return jax.vjp(function, *floats)[1](list(cotangents))


def plain_twin(choice: Choice) -> Choice:
    """The "xla" backend on the same shards."""
    request = choice.request
    if choice.backend.name == XLA and not choice.error:
        return choice
    for backend in reversed(request.backends):
        twin = attempt(request, backend, choice.input_sharding) if backend.name == XLA else None
        if isinstance(twin, Choice) and twin.layout.axes == choice.layout.axes:
            return twin
    raise NotImplementedError(
        f"{request.op} has no gradient: its backend {choice.backend.name!r} has no vjp, and the op has no "
        "reference. Register the backend with vjp=(fwd, bwd), or use jax.lax.stop_gradient on the operands."
    )


def _who(choice: Choice, function: str) -> str:
    return f"The {function} of {choice.request.op}'s backend {choice.backend.name!r}"


def _checked_results(choice: Choice, function: str, results: Any) -> Sequence[jax.Array]:
    request = choice.request
    leaves, slots = flatten(results)[0], request.result_slots
    if [leaf is None for leaf in leaves] != [slot is None for slot in slots]:
        found = ", ".join(describe(leaf if leaf is None else shape_of(leaf)) for leaf in leaves)
        wanted = ", ".join(map(describe, slots))
        raise RuleError(f"{_who(choice, function)} returned ({found}), and the op returns ({wanted}).")
    for number, (leaf, dims) in enumerate(zip(leaves, spread(request.results, slots), strict=True)):
        if dims is None:
            continue
        _check_shape(choice, function, f"result {number}", leaf, dims)
        if leaf.dtype != dims.shape.dtype:
            raise TypeError(
                f"{_who(choice, function)} gave result {number} the dtype {leaf.dtype}, and the op's is "
                f"{dims.shape.dtype}. Cast it."
            )
    return [leaf for leaf in leaves if leaf is not None]


def _check_shape(choice: Choice, function: str, what: str, array: jax.Array, dims: Dims) -> None:
    wanted = choice.layout.shard(dims).shape
    if array.shape == wanted:
        return
    if array.ndim != len(wanted):
        problem = f"it must have the dimensions ({', '.join(map(spoken, dims.names))}), of sizes {wanted}"
    else:
        dim, size = next((d, w) for d, w, n in zip(dims.names, wanted, array.shape, strict=True) if w != n)
        problem = f"dimension {spoken(dim)} must be {size}"
    hint = " A backend sees one shard: take sizes from its operands." if choice.layout.axes else ""
    raise RuleError(f"{_who(choice, function)} gave {what} the shape {array.shape}, but {problem}.{hint}")
