"""The forward and backward programs of a JAX function, for tensors of given shapes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.extend import core

from shunter.runtime import private_api
from shunter.runtime.host import values
from shunter.runtime.host.values import Shape
from shunter.runtime.kernel.primitive import is_float
from shunter.runtime.private_api.host_effects import UNORDERED
from shunter.runtime.torch_bridge import devices, narrowing, trees
from shunter.runtime.torch_bridge.tensors import TORCH_DTYPES, jax_dtype, torch_dtype

Arrays = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int, ...]
    dtype: Any
    needs_gradient: bool


class _Program:
    """A function of flat arrays, on tensors. DLPack cannot point at an empty array, so those never cross."""

    def __init__(
        self, function: Callable[..., Arrays], inputs: Sequence[Shape], outputs: Sequence[Shape], device: Any
    ) -> None:
        self._inputs, self._outputs, self._device = inputs, outputs, device
        self._has_empty = any(shape.size == 0 for shape in (*inputs, *outputs))

        @functools.wraps(function)
        def without_empty(*arrays: jax.Array) -> Arrays:
            given = iter(arrays)
            results = function(*(next(given) if s.size else jnp.zeros(s.shape, s.dtype) for s in inputs))
            return [result for result in results if result.size]

        full = ([shape for shape in side if shape.size] for side in (inputs, outputs))
        self._run = devices.runner_for(device).compile(without_empty, *full)

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        if not self._has_empty:
            return self._run(tensors)
        results = iter(self._run([tensor for tensor in tensors if tensor.numel()]))
        return [next(results) if s.size else empty(s, self._device) for s in self._outputs]


def empty(shape: Shape, device: Any) -> Any:
    return torch.empty(shape.shape, dtype=TORCH_DTYPES[shape.dtype], device=device)


def _to_saved(x: jax.Array) -> jax.Array:
    """A residual in a dtype that torch has."""
    wire = values.to_wire(x)
    return wire if wire.dtype in TORCH_DTYPES else jax.lax.bitcast_convert_type(wire, jnp.uint8)


def _from_saved(saved: jax.Array, dtype: Any) -> jax.Array:
    x = values.from_wire(saved, dtype)
    return x if x.dtype == dtype else jax.lax.bitcast_convert_type(x, dtype)


def _without_names(jaxpr: Any) -> list[Any]:
    """Its outputs, each as it was before any `checkpoint_name`, so that one value is not saved as two."""
    before: dict[int, Any] = {}
    for equation in jaxpr.eqns:
        if equation.primitive.name == "name":
            before[id(equation.outvars[0])] = before.get(id(equation.invars[0]), equation.invars[0])
    return [before.get(id(output), output) for output in jaxpr.outvars]


def _shapes(arrays: Sequence[Any]) -> list[Shape]:
    return [Shape(x.shape, x.dtype) for x in arrays]


class Plan:
    """`forward` returns the results and then the residuals that are neither an input nor a result.

    All of JAX's tracing happens here and now, since the backward pass runs on a thread with other settings.
    """

    def __init__(self, name: str, function: Callable[..., Any], inputs: Sequence[Input], device: Any) -> None:
        self.name, self.device, self._inputs = name, device, inputs
        x64 = jax.config.jax_enable_x64
        shapes = [Shape(x.shape, jax_dtype(x.dtype, x64, f"{x.name} of {name}")) for x in inputs]
        self._narrowed = [i for i, x in enumerate(inputs) if x.dtype != TORCH_DTYPES[shapes[i].dtype]]
        self.moving = [i for i, x in enumerate(inputs) if x.needs_gradient]
        self.structure: Any = None
        self.saved_outputs: list[int] = []
        self.gradients = [shapes[i] for i in self.moving]
        with jax.default_device(devices.runner_for(device).device), private_api.no_mesh():
            self._trace(function, shapes)

    def _trace(self, function: Callable[..., Any], shapes: list[Shape]) -> None:
        def flat(*arrays: jax.Array) -> Arrays:
            leaves, self.structure = trees.flatten(function(*arrays))
            return [jnp.asarray(leaf) for leaf in leaves]

        def with_pull_back(*arrays: jax.Array) -> tuple[Arrays, Any]:
            def of_moving(*moving: jax.Array) -> tuple[Arrays, list[Any]]:
                given = dict(zip(self.moving, moving, strict=True))
                results = flat(*(given.get(i, x) for i, x in enumerate(arrays)))
                return list(filter(is_float, results)), [None if is_float(x) else x for x in results]

            if not self.moving:
                return flat(*arrays), None
            floats, pull_back, others = jax.vjp(of_moving, *(arrays[i] for i in self.moving), has_aux=True)
            rest = iter(floats)
            return [next(rest) if x is None else x for x in others], pull_back

        traced, (results, pull_back) = jax.make_jaxpr(with_pull_back, return_shape=True)(*shapes)
        for number, result in enumerate(results):
            torch_dtype(result.dtype, f"Result {number} of {self.name}")
        self.result_count = count = len(results)
        self.floats = [i for i, result in enumerate(results) if is_float(result)]
        residuals, structure = jax.tree.flatten(pull_back)

        # NaN can stand in for what a bad int64 would give, unless that is an integer or goes to a callback.
        self._may_check_later = len(self.floats) == count and UNORDERED not in traced.effects
        flags = [Shape((), bool)] * len(self._narrowed) * self._may_check_later

        # Each residual is a number in the list of inputs, results and further residuals, or else a constant.
        outputs = _without_names(traced.jaxpr)
        variables = [*traced.jaxpr.invars, *outputs[:count]]
        constants = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))
        sources: list[Any] = []
        further: list[int] = []
        for position, variable in enumerate(outputs[count:], count):
            if isinstance(variable, core.Literal) or variable in constants:
                sources.append((variable.val if isinstance(variable, core.Literal) else constants[variable],))
                continue
            if not any(variable is known for known in variables):
                variables.append(variable)
                further.append(position)
            sources.append(next(i for i, known in enumerate(variables) if known is variable))

        def forward(*arrays: jax.Array) -> Arrays:
            everything = core.jaxpr_as_fun(traced)(*arrays[len(flags) :])
            results = narrowing.nan_unless(arrays[: len(flags)], everything[:count])
            return [*results, *(_to_saved(everything[position]) for position in further)]

        forward.__name__ = self.name
        saved = [jax.eval_shape(_to_saved, residuals[position - count]) for position in further]
        self.outputs = _shapes([*results, *saved])
        self._forward = _Program(forward, [*flags, *shapes], self.outputs, self.device)
        if not (self.moving and self.floats):
            self.moving = []
            return

        used = sorted({source for source in sources if isinstance(source, int)})
        self._used_inputs = [i for i in used if i < len(shapes)]
        self.saved_outputs = [i - len(shapes) for i in used if i >= len(shapes)]

        def backward(*arrays: jax.Array) -> Arrays:
            fits, arrays = arrays[: len(flags)], arrays[len(flags) :]
            given = dict(zip(used, arrays, strict=False))
            leaves = [
                _from_saved(given[source], shape.dtype) if isinstance(source, int) else jnp.asarray(source[0])
                for source, shape in zip(sources, residuals, strict=True)
            ]
            # torch's complex gradients are the conjugates of JAX's.
            gradients = jax.tree.unflatten(structure, leaves)([jnp.conj(x) for x in arrays[len(used) :]])
            return narrowing.nan_unless(fits, [jnp.conj(gradient) for gradient in gradients])

        backward.__name__ = f"{self.name}_backward"
        known = [*shapes, *self.outputs]
        needed = [*flags, *(known[i] for i in used), *(self.outputs[i] for i in self.floats)]
        self._backward = _Program(backward, needed, self.gradients, self.device)

    def forward(self, tensors: Sequence[Any]) -> list[Any]:
        narrowing.raise_for_earlier_calls()
        if not self._narrowed:
            return self._forward(tensors)
        later = self._may_check_later and narrowing.is_busy(self.device)
        tensors, flags = self._narrow(tensors)
        for i, fits in zip(self._narrowed, flags, strict=True):
            (narrowing.check_later if later else narrowing.check)(
                fits, f"{self._inputs[i].name} of {self.name}"
            )
        return self._forward([*flags * self._may_check_later, *tensors])

    def _narrow(self, tensors: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Also returns, for each int64 input, whether it fits."""
        tensors, flags = list(tensors), []
        for i in self._narrowed:
            tensors[i], fits = narrowing.narrow(tensors[i])
            flags.append(fits)
        return tensors, flags

    def to_save(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """Every input is among them, so that torch notices if one is changed in place."""
        return [*inputs, *(outputs[i] for i in self.saved_outputs)]

    def backward(self, saved: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        """From a cotangent for each of `floats` to a gradient for each of `moving`."""
        narrowing.raise_for_earlier_calls()
        saved, flags = self._narrow(saved)
        inputs = [*flags * self._may_check_later, *(saved[i] for i in self._used_inputs)]
        return self._backward([*inputs, *saved[len(self._inputs) :], *cotangents])
