"""The JAX function that `from_torch` returns."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from shunter.runtime.host import calls
from shunter.runtime.host.results import promised
from shunter.runtime.host.values import Shape, as_array
from shunter.runtime.kernel.primitive import is_float, vary_alike
from shunter.runtime.torch_bridge import saving, trees
from shunter.runtime.torch_bridge.passes import Passes
from shunter.runtime.torch_bridge.tapes import Tapes
from shunter.runtime.torch_bridge.tensors import torch_dtype

Arrays = Sequence[jax.Array]

_MOST_ORDINALS = 64  # A rank's GPUs keep the ordinals that they have in their machine.


def _backward_rule(rule: str | None, arrays: Arrays, results: Sequence[Shape], *ticket: str) -> str | None:
    if rule is None:
        return None
    operands, outputs = (side.split(",") for side in rule.split("->"))
    cotangents = [term for term, result in zip(outputs, results, strict=True) if is_float(result)]
    gradients = [term for term, array in zip(operands, arrays, strict=True) if is_float(array)]
    return f"{','.join([*operands, *cotangents, *ticket])} -> {','.join(gradients)}"


def _like(gradient: jax.Array, array: jax.Array) -> jax.Array:
    sharding = jax.typeof(array).sharding
    return jax.reshard(gradient, sharding) if sharding.mesh.explicit_axes else gradient


def _differentiable(
    passes: Passes, results: Sequence[Shape], rule: str | None, split: str, pure: bool
) -> Callable[..., Arrays]:
    forward = _Named(passes.name, passes.forward)
    backward = _Named(f"{passes.name}.backward", passes.backward_anew if pure else passes.backward)

    def fill(fn: Any, shapes: Any, operands: Arrays, rule: str | None, **state: Any) -> Arrays:
        fields = {} if pure else {"effects": "ordered", "tells_execution": True, **state}
        return calls.run("fill", fn, list(shapes), (operands, {}), rule, split, on_device=True, **fields)

    def run(*arrays: jax.Array) -> Arrays:
        return fill(forward, results, arrays, rule, deciding=len(arrays))

    def run_and_save(*arrays: jax.Array) -> tuple[Arrays, Any]:
        if pure:
            return run(*arrays), (arrays, None)
        shapes = [*results, Shape((passes.slots * jax.process_count() or 1,), np.int32)]
        *values, ticket = fill(
            forward, shapes, arrays, rule and f"{rule}, _", deciding=len(arrays), last_is_optional=True
        )
        if not isinstance(ticket, jax.core.Tracer):
            for number in np.asarray(ticket.addressable_data(0))[passes.own_slots].tolist():
                passes.tapes.hold(number, ticket)
        # The compiler might split arguments that were computed again in another way.
        return values, (tuple(map(saving.saved, arrays)) if rule else arrays, ticket)

    def pull_back(saved: Any, cotangents: Arrays) -> tuple[Any, ...]:
        arrays, ticket = saved
        floats = [x for x, result in zip(cotangents, results, strict=True) if is_float(result)]
        operands = [*arrays, *floats] if pure else [*(arrays if rule else ()), *floats, ticket]
        both = _backward_rule(rule, arrays, results, *([] if pure else ["_"]))
        # A device has the graphs of its own shards, so the arguments alone split both passes.
        gradients = iter(fill(backward, filter(is_float, arrays), operands, both, deciding=len(arrays)))
        return tuple(_like(next(gradients), x) if is_float(x) else None for x in arrays)

    function = jax.custom_vjp(run)
    function.defvjp(run_and_save, pull_back)
    return function


def wrap(
    fn: Callable[..., Any], result_shapes: Any, rule: str | None, split: str, pure: bool
) -> Callable[..., Any]:
    name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
    who, tapes = f"from_torch({name})", Tapes()

    @functools.lru_cache(maxsize=64)
    def differentiable(
        arguments: Any, static: Any, structure: Any, results: tuple[Shape, ...]
    ) -> Callable[..., Arrays]:
        slots = max(_MOST_ORDINALS, jax.local_device_count()) if rule else 0
        passes = Passes(fn, name, arguments, static, structure, tapes, slots, jax.process_index())
        return _differentiable(passes, results, rule, split, pure)

    def bridged(*args: Any, **kwargs: Any) -> Any:
        leaves, arguments = trees.flatten((args, kwargs))
        is_array = [isinstance(leaf, jax.Array | np.ndarray | np.generic) for leaf in leaves]
        arrays = [as_array(leaf, who) for leaf, array in zip(leaves, is_array, strict=True) if array]
        static: Any = tuple((i, leaf, type(leaf)) for i, leaf in enumerate(leaves) if not is_array[i])
        shapes = result_shapes
        if callable(shapes):
            given = iter(Shape(x.shape, x.dtype) for x in arrays)
            args, kwargs = jax.tree.unflatten(
                arguments, [next(given) if a else x for x, a in zip(leaves, is_array, strict=True)]
            )
            shapes = shapes(*args, **kwargs)
        structure, results = promised(shapes, who)
        for x in list[Any]([*arrays, *results]):
            torch_dtype(x.dtype, f"An array of {who}")
        return structure.unflatten(differentiable(arguments, static, structure, results)(*vary_alike(arrays)))

    bridged.__name__ = bridged.__qualname__ = name
    return bridged


class _Named:
    """Gives a pass the name that `explain` and errors show."""

    def __init__(self, name: str, function: Callable[..., None]) -> None:
        self.__qualname__, self._function = name, function

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._function(*args, **kwargs)
