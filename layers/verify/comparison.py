"""Compares two functions' results and gradients at one point, inside whatever trace is running.

A layer is compared where the stock model calls it, on the inputs that it gets there. So one layer's error
does not reach the next, and a layer under `scan`, `vmap` or `remat` is compared like any other.

What counts as equal: each array may be off, in relative norm, by the tolerance of the narrowest dtype
that the stock function computes in, or by a few times its own rounding noise if that is more. The noise
is measured, by running the stock function again with its parameters moved by one rounding error.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from shunter.layers.swap.rules import comparing
from shunter.layers.verify.report import Check
from shunter.runtime.intercept import interceptors
from shunter.runtime.jaxpr import walking

type Function = Callable[[Any, Any], Any]  # Of the parameters and the inputs.

# The spacing of the numbers near 1, and the tolerance.
_PRECISIONS = {
    "float32": (1e-6, 1e-4),
    "tensorfloat32": (2.0**-10, 5e-3),
    "float16": (2.0**-10, 5e-3),
    "bfloat16": (2.0**-7, 2e-2),
}
_FLOAT32_MATMULS = {"gpu": "tensorfloat32", "tpu": "bfloat16"}
_FP8_TOLERANCE = 0.2  # Gradients pass through two mantissa bits.
_NOISE_MARGIN = 4.0
_LEAST_MASK = 9984.0  # What bfloat16 makes of 1e4.
_STATE = "the variable "


@dataclasses.dataclass(frozen=True)
class WithState:
    """What a `Function` returns if the variables that it leaves behind are to be compared too."""

    result: Any
    state: dict[str, Any]


def compare(
    check: Check,
    stock: Function,
    swapped: Function,
    parameters: dict[str, Any],
    inputs: Any,
    *,
    quantized: bool,
    tolerance: float | None,
) -> jax.Array:
    """Returns a flag that is always true. If the program uses it, the differences are added to `check`.

    `parameters` is flat, and `inputs` is any tree.
    """
    leaves, structure = jax.tree.flatten(inputs)
    varied = {f"input {i}": leaf for i, leaf in enumerate(filter(is_float, leaves))}

    def of_floats(function: Function) -> Callable[[Any, Any], dict[str, jax.Array]]:
        def run(parameters: Any, varied: dict[str, Any]) -> dict[str, jax.Array]:
            floats = (varied[f"input {i}"] for i in range(len(varied)))
            result = function(
                parameters,
                jax.tree.unflatten(structure, (next(floats) if is_float(x) else x for x in leaves)),
            )
            result, state = (result.result, result.state) if isinstance(result, WithState) else (result, {})
            arrays = _named("result", result)
            for name, value in state.items():
                for at, x in _named(_STATE + name, value).items():
                    arrays[at] = jnp.where(jnp.isnan(x), 0, x) if is_float(x) else x  # NaN may mean unset.
            return arrays

        return run

    with comparing(True):  # The layer's parts must start no comparisons of their own.
        plain, fused = jax.jit(of_floats(stock)), jax.jit(of_floats(swapped))
        traced = plain.trace(parameters, varied)
        if mismatch := _mismatch(traced.out_info, fused.eval_shape(parameters, varied)):
            check.fail(mismatch)
            return jnp.array(True)
        spacing, fitting = _precision(traced.jaxpr.jaxpr)
        measure = _with_gradients
        try:
            expected = measure(plain, parameters, varied)
        except ValueError as error:
            if "while_loop" not in str(error):  # JAX has no gradient of one, so there is none to compare.
                raise
            measure = _without_gradients
            expected = measure(plain, parameters, varied)
        nudged = measure(plain, _nudged(parameters, spacing), varied)
        actual = measure(fused, parameters, varied)
    if tolerance is None:
        tolerance = _FP8_TOLERANCE if quantized else fitting
    values, gradients = zip(actual, expected, nudged, strict=True)
    errors: list[dict[str, jax.Array]] = [{}, _errors(*gradients, tolerance)]
    # The results are one group, and so are each module's variables, so that none sets the scale for another.
    groups = collections.defaultdict(list)
    for name in values[0]:
        groups[name.rpartition("/")[0] if name.startswith(_STATE) else None].append(name)
    for names in groups.values():
        errors[0] |= _errors(*({name: run[name] for name in names} for run in values), tolerance)

    def record(values: Any, gradients: Any) -> np.bool_:
        check.add(values, gradients)
        return np.True_

    # Linen's `scan` refuses a body that has an effect, so the callback has to pass for a pure one.
    flag = jax.ShapeDtypeStruct((), bool)
    return jax.pure_callback(record, flag, *jax.lax.stop_gradient(errors), vmap_method="sequential")


def is_due() -> bool:
    """Whether a layer that is called now is to be compared by itself.

    An interceptor would take the matmuls of the backward pass for the model's. The whole model's gradient is
    taken outside it, and covers the layers that run under it.
    """
    return not comparing.value and not interceptors.reason()


def after(flag: jax.Array, result: Any) -> Any:
    """`result`, made to depend on the flag that `compare` returned."""
    return jax.tree.map(lambda x: jnp.where(flag, x, jnp.zeros_like(x)) if _is_number(x) else x, result)


def run_compiled(run: Callable[[Any, Any], Any], variables: Any, inputs: Any) -> None:
    """Runs `run(variables, inputs)` as one program, and waits for the comparisons in it.

    Inputs that are not arrays, such as `train=False`, stay Python values.
    """
    leaves, structure = jax.tree.flatten(inputs)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)}

    @jax.jit
    def program(variables: Any, arrays: dict[int, jax.Array]) -> list[jax.Array]:
        given = (arrays.get(i, leaf) for i, leaf in enumerate(leaves))
        result = run(variables, jax.tree.unflatten(structure, given))
        return list(filter(_is_number, jax.tree.leaves(result)))

    jax.block_until_ready(program(variables, arrays))


def _named(prefix: str, tree: Any) -> dict[str, jax.Array]:
    named = jax.tree.leaves_with_path(tree)
    return {prefix + jax.tree_util.keystr(path): x for path, x in named if _is_number(x)}


def _is_number(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and not jnp.issubdtype(x.dtype, jax.dtypes.extended)


def is_float(x: Any) -> bool:
    return _is_number(x) and jnp.issubdtype(x.dtype, jnp.floating)


def _mismatch(expected: dict[str, Any], actual: dict[str, Any]) -> str | None:
    def describe(x: Any) -> str:
        return "missing" if x is None else f"{x.dtype.name}{list(x.shape)}"

    for name in sorted(expected | actual):
        if (found := describe(actual.get(name))) != (wanted := describe(expected.get(name))):
            return f"{name} is {found}, and should be {wanted}"
    return None


def _precision(jaxpr: jax.extend.core.Jaxpr) -> tuple[float, float]:
    values = [*jaxpr.invars, *(x for equation in walking.equations(jaxpr) for x in equation.outvars)]
    dtypes = (str(getattr(x.aval, "dtype", "")) for x in values)
    names = {*dtypes, _FLOAT32_MATMULS.get(jax.default_backend(), "float32")}
    return max(precision for name, precision in _PRECISIONS.items() if name in names)


def _noise(like: jax.Array, seed: int) -> jax.Array:
    """Values in [-1, 1) that look random. A hash compiles far faster than `jax.random` does."""
    axes = (jax.lax.broadcasted_iota(jnp.uint32, like.shape, axis) for axis in range(like.ndim))
    bits = functools.reduce(_mix, axes, _mix(jnp.uint32(seed), jnp.uint32(1)))
    return (bits >> 8).astype(jnp.float32) / 2**23 - 1


def _mix(bits: jax.Array, index: jax.Array) -> jax.Array:
    bits = (bits + index) * np.uint32(0x9E3779B1)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x85EBCA6B)
    return bits ^ (bits >> 13)


@jax.jit(static_argnums=1)
def _nudged(parameters: dict[str, jax.Array], spacing: float) -> dict[str, jax.Array]:
    return {
        name: (x * (1 + _noise(x, -seed % 2**32) * spacing / 2)).astype(x.dtype)
        for seed, (name, x) in enumerate(parameters.items(), 1)
    }


@jax.jit
def _cotangents(results: dict[str, jax.Array]) -> dict[str, jax.Array]:
    # Adding to the result's zeros gives a cotangent the sharding and varying axes that it has to have.
    return {
        name: jnp.zeros_like(x) + _noise(x, seed).astype(x.dtype)
        for seed, (name, x) in enumerate(results.items())
    }


def _with_gradients(function: Any, parameters: Any, varied: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    def differentiable(parameters: Any, varied: Any) -> tuple[Any, Any]:
        results = function(parameters, varied)
        return {
            name: x for name, x in results.items() if is_float(x) and not name.startswith(_STATE)
        }, results

    floats, pull_back, results = jax.vjp(differentiable, parameters, varied, has_aux=True)
    of_parameters, of_inputs = pull_back(_cotangents(floats))
    return results, of_parameters | of_inputs


def _without_gradients(function: Any, parameters: Any, varied: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    return function(parameters, varied), {}


@jax.jit
def _errors(actual: Any, expected: Any, nudged: Any, tolerance: float) -> dict[str, jax.Array]:
    """For each array, its error and the error that is allowed."""

    def size(x: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.sum(jnp.square(jnp.abs(x))) / max(x.size, 1))

    def distance(x: jax.Array, y: jax.Array) -> jax.Array:
        return size(jnp.where(x == y, 0, x - y))  # Infinities may be equal. NaN never is.

    def unmasked(name: str) -> jax.Array:
        """Masked logits would swamp the scale."""
        x = expected[name]
        is_constant = (x == actual[name]) & (x == nudged[name])
        return jnp.where(jnp.abs(x) < jnp.where(is_constant, _LEAST_MASK, 1e18), x, 0)

    errors = {}
    for name, wanted in expected.items():
        if not jnp.issubdtype(wanted.dtype, jnp.inexact):  # An index that is near the right one is no better.
            wrong, noise = (jnp.sum(run[name] != wanted) / max(wanted.size, 1) for run in (actual, nudged))
            errors[name] = jnp.stack([wrong, jnp.fmax(tolerance, _NOISE_MARGIN * noise)])
    actual, expected, nudged = (
        {name: x * jnp.float32(1) for name, x in run.items() if name not in errors}
        for run in (actual, expected, nudged)
    )
    sizes = {name: size(unmasked(name)) for name in expected}
    largest = functools.reduce(jnp.maximum, sizes.values(), jnp.float32(np.finfo(np.float32).tiny))
    for name, wanted in expected.items():
        noise = distance(nudged[name], wanted)
        # An array that is zero but for rounding, such as a key bias's gradient, has no scale of its own.
        is_rounding = sizes[name] <= jnp.fmax(2 * _NOISE_MARGIN * noise, 1e-7 * largest)
        scale = jnp.where(is_rounding, largest, sizes[name])
        allowed = jnp.fmax(tolerance, _NOISE_MARGIN * noise / scale)
        errors[name] = jnp.stack([distance(actual[name], wanted) / scale, allowed])
    return errors
