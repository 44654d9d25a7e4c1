"""`shunter.check_backend`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shunter.runtime import options, private_api
from shunter.runtime.intercept.context import holding
from shunter.runtime.kernel import shard_code
from shunter.runtime.kernel.choice import Choice, attempt, choose
from shunter.runtime.kernel.comparison import relative_errors, with_gradients
from shunter.runtime.kernel.op import watcher
from shunter.runtime.kernel.primitive import Arrays, Function, is_float
from shunter.runtime.kernel.request import Request
from shunter.runtime.kernel.routes import on_mesh, on_one_device
from shunter.runtime.sharding.layout import InputSharding, named_spec
from shunter.runtime.sharding.rules import is_leading, spoken

_AXIS = "shards"


def check_backend(
    op: Callable[..., Any],
    implementation: str,
    /,
    *args: Any,
    tolerance: float | None = None,
    gradients: bool = True,
    **kwargs: Any,
) -> dict[str, float]:
    """Compares a backend with the op's reference on `op(*args, **kwargs)`: whole, and split each way.

    Each dimension that the rule lets be split is cut in two, or in as few parts as divide it. With too few
    devices for that, the parts run one after another. Gradients are for a random cotangent.

    Args:
        op: What `shunter.kernel` returned, or a function of `shunter.ops`.
        implementation: The backend's name.
        tolerance: The largest error, relative to the norm of the reference's array. By default 1e-4, or 2e-2
            if an operand or a result has fewer than 32 bits.
        gradients: Whether to compare them too.

    Returns:
        The largest error of each case that ran. A split that the backend refuses is left out.

    Raises:
        AssertionError: Names the array that differs, and the dimension whose split caused it.
    """
    errors: dict[str, float] = {}
    calls: list[tuple[Request, Arrays]] = []

    def note(request: Request, operands: Arrays) -> None:
        if request.implementation == implementation and private_api.is_eager():
            calls.append((request, operands))

    with jax.set_mesh(None), jax.default_matmul_precision("highest"), options.changed(axes=None):
        with holding(watcher, note):
            op(*args, implementation=implementation, **kwargs)
        if not calls:
            raise TypeError(f"{op!r} called no kernel with implementation={implementation!r}.")
        for request, operands in calls:
            for case, error in _check(request, operands, tolerance, gradients):
                errors[case] = max(error, errors.get(case, 0.0))
    return errors


def _check(
    request: Request, operands: Arrays, tolerance: float | None, gradients: bool
) -> Iterator[tuple[str, float]]:
    reference = next((backend for backend in request.backends if backend.is_reference), None)
    if reference is None:
        raise ValueError(f"{request.op} has no reference to compare its backends with.")
    if tolerance is None:
        shapes = [dims.shape for dims in (*request.operands, *request.results)]
        tolerance = 2e-2 if any(is_float(s) and s.dtype.itemsize < 4 for s in shapes) else 1e-4
    names = [f"result {i}" for i, shape in enumerate(request.result_slots) if shape is not None]
    names += [
        f"the gradient of operand {i}" for i, s in enumerate(request.shapes) if s is not None and is_float(s)
    ]
    operands = jax.device_get(operands)  # Free of any device, so that each case can place them.

    def outcome(function: Function) -> Any:
        run, cotangents = (
            with_gradients(function, operands) if gradients else (lambda _, *x: function(*x), [])
        )
        return jax.device_get(jax.jit(run)(jax.device_get(cotangents), *operands))

    expected = outcome(
        lambda *arrays: shard_code.forward(Choice(request, reference, request.unsplit), arrays)
    )
    for dim, function in _cases(request):
        errors = relative_errors(outcome(function), expected)
        for name, error in zip(names, errors, strict=False):
            if not error <= tolerance:
                who = f"{request.op}'s backend {request.implementation!r}"
                problem = f"{name} differs from the reference's by {error:.3g}, and {tolerance:g} is allowed"
                if dim is None:
                    raise AssertionError(f"With {who}, {problem}.")
                raise AssertionError(
                    f"With {who}, and dimension {spoken(dim)} split, {problem}. It is right on whole arrays, "
                    f"so the rule {request.rule.text!r} must not let that dimension be split."
                )
        yield "whole" if dim is None else f"split along {spoken(dim)}", max(errors, default=0.0)


def _cases(request: Request) -> Iterator[tuple[str | None, Function]]:
    whole = choose(request, request.unsplit)
    yield None, on_one_device(whole)
    devices, sizes = jax.local_devices(backend=request.hardware.platform), request.sizes()
    for dim in dict.fromkeys(dim for dims in request.operands for dim in dims.names):
        if not (is_leading(dim) or dim in request.rule.split | whole.own) or sizes[dim] < 2:
            continue
        parts = next(count for count in range(2, sizes[dim] + 1) if sizes[dim] % count == 0)
        specs = tuple(named_spec(dims, {dim: (_AXIS,)}) for dims in request.operands)
        choice = attempt(
            request, whole.backend, InputSharding(request.operands, specs, ((_AXIS, parts),), len(specs))
        )
        if isinstance(choice, str) or not choice.layout.axes:
            continue
        if parts <= len(devices):
            yield dim, on_mesh(choice, jax.sharding.Mesh(np.array(devices[:parts]), (_AXIS,)))
        elif not choice.sees_axes and parts <= 8:
            yield dim, functools.partial(_in_turn, choice, dim, parts)


def _in_turn(choice: Choice, dim: str, parts: int, *operands: jax.Array) -> Arrays:
    """What `parts` devices would do, on one."""
    request, run = choice.request, on_one_device(choice)

    def piece(names: Sequence[str], array: jax.Array, part: int) -> jax.Array:
        if dim not in names:
            return array
        size = array.shape[names.index(dim)]
        start = part * size // parts
        return jax.lax.slice_in_dim(array, start, start + -(-size // parts), axis=names.index(dim))

    pieces = [
        run(*(piece(dims.names, array, part) for dims, array in zip(request.operands, operands, strict=True)))
        for part in range(parts)
    ]
    return [
        jnp.concatenate(arrays, dims.names.index(dim))
        if dim in dims.names
        else functools.reduce(jnp.add, arrays)
        for dims, *arrays in zip(request.results, *pieces, strict=True)
    ]
