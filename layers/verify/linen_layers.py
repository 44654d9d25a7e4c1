"""Compares two Linen models, by running the stock one and intercepting the calls that `swap` changes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.core
import jax
import jax.numpy as jnp
from flax import linen, traverse_util

from shunter.layers.modules.linen import changed
from shunter.layers.swap import linen_calls
from shunter.layers.swap.linen_calls import Path, Swap
from shunter.layers.verify.comparison import Function, after, compare, comparing, run_compiled
from shunter.layers.verify.report import Checks
from shunter.runtime import module_calls
from shunter.runtime.module_paths import joined


def verify(
    stock: linen.Module, swapped: linen.Module, args: Any, kwargs: dict[str, Any], tolerance: float | None
) -> Checks:
    checks, swap = Checks(), linen_calls.swap_of(swapped)
    quantized = any(plan.quantize for plan in swap.plans)
    variables, *inputs = linen_calls.with_variables(stock, args, kwargs)

    def probe(call: Any, args: Any, kwargs: Any, context: Any, path: Path) -> Any:
        module = context.module
        if comparing.value or not path or not linen_calls.is_own_call(context):
            return call(*args, **kwargs)
        if not (verdict := swap.verdict(module, path)).changes:
            return call(*args, **kwargs)
        check = checks.begin(joined(path), module)
        layer = _Layer(module)
        functions = layer.function(None), layer.function(_Within(swap, path))
        has_parts = any("/" in name for name in _floats(module.variables))
        in_fp8 = verdict.quantize is not None or (quantized and has_parts)
        flag = compare(
            check,
            *functions,
            _floats(module.variables),
            (args, kwargs),
            quantized=in_fp8,
            tolerance=tolerance,
        )
        result = call(*args, **kwargs)
        checks.finish(check)
        return after(flag, result)

    def run(variables: Any, inputs: Any) -> Any:
        def whole(model: linen.Module) -> Function:
            model = _without_attention_dropout(model)
            return lambda given, inputs: model.apply(_replaced(variables, given), *inputs[0], **inputs[1])

        check = checks.begin("", stock)
        flag = compare(
            check,
            whole(stock),
            whole(swapped),
            _floats(variables),
            inputs,
            quantized=quantized,
            tolerance=tolerance,
        )
        result = whole(module_calls.intercepted(stock, probe, wraps=True))({}, inputs)
        checks.finish(check)
        return flag, result

    run_compiled(run, variables, (inputs, kwargs))
    return checks


def _floats(variables: Any) -> dict[str, jax.Array]:
    """The parameters by path, out of their metadata boxes."""
    flat = traverse_util.flatten_dict(linen.meta.unbox(variables.get("params", {})))
    return {
        joined(path): x for path, x in flat.items() if jnp.issubdtype(getattr(x, "dtype", int), jnp.floating)
    }


def _replaced(variables: Any, parameters: dict[str, jax.Array], prefix: str = "") -> dict[str, Any]:
    """A copy of the variables, which a call may then change, with `parameters` in their places."""
    flat = traverse_util.flatten_dict(variables)
    for path, x in flat.items():
        if path[0] == "params" and (name := prefix + joined(path[1:])) in parameters:
            flat[path] = linen.meta.replace_boxed(x, parameters[name])
    return traverse_util.unflatten_dict(flat)


def _no_dropout(call: Any, args: Any, kwargs: Any, context: Any, path: Path) -> Any:
    if not isinstance(context.module, linen.MultiHeadDotProductAttention):
        return call(*args, **kwargs)
    with changed(context.module, dropout_rate=0.0):
        return call(*args, **kwargs)


def _without_attention_dropout(model: linen.Module) -> linen.Module:
    return module_calls.intercepted(model, _no_dropout, wraps=True)


@dataclasses.dataclass(frozen=True)
class _Within:
    """Applies a model's swap to one of its layers, which is being run by itself."""

    swap: Swap
    root: Path

    def __call__(self, call: Any, args: Any, kwargs: Any, context: Any, path: Path) -> Any:
        return self.swap(call, args, kwargs, context, self.root + path)


def _is_module(x: Any) -> bool:
    return isinstance(x, linen.Module)


@dataclasses.dataclass(frozen=True)
class _Layer:
    """A call of a bound module as a pure function, which leaves the running model's variables alone.

    Modules that it was given, as fields or as arguments, are bound to copies of their variables too.
    """

    module: linen.Module

    def function(self, interceptor: Callable[..., Any] | None) -> Function:
        def run(parameters: dict[str, jax.Array], inputs: Any) -> Any:
            rebind = functools.partial(self._rebind, parameters)
            module = rebind(self.module)
            args, kwargs = jax.tree.map(rebind, inputs, is_leaf=_is_module)
            if interceptor is None:
                return module(*args, **kwargs)
            with module_calls.intercepting_inside(module, interceptor):
                return module(*args, **kwargs)

        return run

    def _rebind(self, parameters: dict[str, jax.Array], module: Any) -> Any:
        if not _is_module(module) or module.scope is None:
            return module
        depth = len(self.module.path)
        inside = module.path[:depth] == self.module.path
        prefix = "".join(f"{name}/" for name in module.path[depth:])
        variables = _replaced(module.variables, parameters if inside else {}, prefix)
        rngs = {name: jax.random.key(i) for i, name in enumerate(module.scope.rngs)}
        fields = {
            field.name: jax.tree.map(functools.partial(self._rebind, parameters), value, is_leaf=_is_module)
            for field in dataclasses.fields(module)
            if field.init and field.name != "parent"
            if any(map(_is_module, jax.tree.leaves(value := getattr(module, field.name), is_leaf=_is_module)))
        }
        return module.clone(
            parent=flax.core.bind(variables, rngs=rngs, mutable=module.scope.mutable), **fields
        )
