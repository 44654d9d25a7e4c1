"""Compares two Linen models, by running the stock one and intercepting the calls that `swap` changes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import linen

from shunter.layers.modules.linen import changed
from shunter.layers.swap import linen_calls
from shunter.layers.swap.linen_calls import Path, Swap
from shunter.layers.swap.linen_copies import floats, rebound, replaced
from shunter.layers.verify.comparison import Function, after, compare, is_due, run_compiled
from shunter.layers.verify.report import Checks
from shunter.runtime.intercept import calls as module_calls
from shunter.runtime.intercept.paths import joined


def verify(
    stock: linen.Module, swapped: linen.Module, args: Any, kwargs: dict[str, Any], tolerance: float | None
) -> Checks:
    checks, swap = Checks(), linen_calls.swap_of(swapped)
    quantized = any(plan.quantize for plan in swap.plans)
    variables, *inputs = linen_calls.with_variables(stock, args, kwargs)

    def probe(call: Any, args: Any, kwargs: Any, context: Any, path: Path) -> Any:
        module = context.module
        if not is_due() or not path or not linen_calls.is_own_call(context):
            return call(*args, **kwargs)
        if not (decision := swap.decision(module, path)).changes:
            return call(*args, **kwargs)
        check = checks.begin(joined(path), module)
        functions = _alone(module, None), _alone(module, _Within(swap, path))
        has_parts = any("/" in name for name in floats(module.variables))
        in_fp8 = decision.quantize is not None or (quantized and has_parts)
        flag = compare(
            check,
            *functions,
            floats(module.variables),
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
            return lambda given, inputs: model.apply(replaced(variables, given), *inputs[0], **inputs[1])

        check = checks.begin("", stock)
        flag = compare(
            check,
            whole(stock),
            whole(swapped),
            floats(variables),
            inputs,
            quantized=quantized,
            tolerance=tolerance,
        )
        result = whole(module_calls.intercepted(stock, probe, wraps=True))({}, inputs)
        checks.finish(check)
        return flag, result

    run_compiled(run, variables, (inputs, kwargs))
    return checks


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


def _alone(module: linen.Module, interceptor: Callable[..., Any] | None) -> Function:
    """A call of a bound module as a pure function, which leaves the running model's variables alone."""

    def run(parameters: dict[str, jax.Array], inputs: Any) -> Any:
        by_whole_path = {joined((*module.path, name)): x for name, x in parameters.items()}
        copy, (args, kwargs) = rebound((module, inputs), by_whole_path)
        if interceptor is None:
            return copy(*args, **kwargs)
        with module_calls.intercepting_inside(copy, interceptor):
            return copy(*args, **kwargs)

    return run
