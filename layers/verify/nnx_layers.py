"""Compares two NNX models, by running a copy of the stock one that has a probe on each swapped layer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from shunter.layers.swap.nnx_graph import is_quantized, modules
from shunter.layers.verify.comparison import Function, WithState, after, compare, is_due, run_compiled
from shunter.layers.verify.report import Checks
from shunter.runtime.intercept import calls as module_calls
from shunter.runtime.intercept.paths import joined

_PROBE = "_shunter_probe"


@dataclasses.dataclass(frozen=True, eq=False)
class _Probe:
    """A layer's two forms, without their variables: under `scan` or `vmap` a call has only a slice."""

    path: str
    stock: nnx.GraphDef
    swapped: nnx.GraphDef
    variables: frozenset[tuple[Any, ...]]
    quantized: bool
    tolerance: float | None
    checks: Checks

    def run(self, module: nnx.Module, method: str, inputs: Any, call: Callable[..., Any]) -> Any:
        """Compares the two forms on `inputs`, and then goes on with `call`."""
        # An earlier call may have sown variables for which the graphs have no place.
        state = {path: x for path, x in _variables(module).items() if path in self.variables}
        trained = {joined(path): path for path, x in state.items() if _is_trained(x)}

        def function(graph: nnx.GraphDef) -> Function:
            def run(parameters: dict[str, jax.Array], inputs: Any) -> Any:
                given = {path: state[path].replace(parameters[name]) for name, path in trained.items()}
                merged = nnx.merge(graph, nnx.from_flat_state(state | given), copy=True)
                result = getattr(merged, method)(*inputs[0], **inputs[1])
                kept = {path: x for path, x in _variables(merged).items() if _is_state(x)}
                return WithState(result, {joined(path): x.get_value() for path, x in kept.items()})

            return run

        check = self.checks.begin(self.path, module)
        parameters = {name: state[path][...] for name, path in trained.items()}
        functions = function(self.stock), function(self.swapped)
        flag = compare(
            check, *functions, parameters, inputs, quantized=self.quantized, tolerance=self.tolerance
        )
        result = call(*inputs[0], **inputs[1])
        self.checks.finish(check)
        return after(flag, result)


def _variables(module: nnx.Module) -> dict[tuple[Any, ...], Any]:
    return dict(nnx.to_flat_state(nnx.state(module, graph=True)))


def _is_trained(variable: Any) -> bool:
    return isinstance(variable, nnx.Param) and jnp.issubdtype(getattr(variable, "dtype", int), jnp.floating)


def _is_state(variable: Any) -> bool:
    """What a call may write, such as a cache or a batch norm's statistics."""
    return isinstance(variable, nnx.Variable) and not isinstance(variable, nnx.Param | nnx.RngState)


def _probed(call: Callable[..., Any], module: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not is_due():
        return call(module, *args, **kwargs)
    probe: _Probe = getattr(module, _PROBE)
    return probe.run(module, "__call__", (args, kwargs), functools.partial(call, module))


def _without_attention_dropout(model: nnx.Module) -> nnx.Module:
    model = nnx.clone(model, graph=True)
    for _, module in modules(model):
        if isinstance(module, nnx.MultiHeadAttention):
            module.dropout_rate = 0.0
    return model


def _check_variables(stock: nnx.Module, swapped: nnx.Module, checks: Checks) -> None:
    """Both forms of a layer are run on the stock model's variables, so the swapped one's are read here."""
    expected, actual = _variables(stock), _variables(swapped)
    if odd := sorted(map(joined, expected.keys() ^ actual.keys())):
        raise ValueError(
            f"Only one of the two models has the variable {odd[0]}, so they cannot be compared. "
            "Pass a model and what `swap` made of it, before either is called."
        )
    owners = dict(modules(stock))
    for path, variable in expected.items():
        if _holds_weights(variable) and not _equal(variable.get_value(), actual[path].get_value()):
            check = checks.begin(joined(path[:-1]), owners.get(path[:-1]))
            check.fail(f"the two models have different values of {path[-1]}")
            checks.finish(check)


def _holds_weights(variable: Any) -> bool:
    """Parameters, and floats beside them, such as a batch norm's statistics. Keys and counters may differ."""
    floats = isinstance(variable, nnx.Variable) and jnp.issubdtype(
        getattr(variable, "dtype", int), jnp.floating
    )
    return floats or isinstance(variable, nnx.Param)


def _equal(first: Any, second: Any) -> bool:
    return first is second or bool(jnp.array_equal(first, second))


def verify(
    stock: nnx.Module, swapped: nnx.Module, args: Any, kwargs: dict[str, Any], tolerance: float | None
) -> Checks:
    checks, method = Checks(), kwargs.pop("method", "__call__")
    _check_variables(stock, swapped, checks)
    stock, swapped = _without_attention_dropout(stock), _without_attention_dropout(swapped)
    others = dict(modules(swapped))

    def probe_of(path: tuple[Any, ...], module: nnx.Module) -> _Probe:
        other = others[path]
        quantized = any(is_quantized(part) for _, part in modules(other))
        graphs = nnx.graphdef(module, graph=True), nnx.graphdef(other, graph=True)
        return _Probe(joined(path), *graphs, frozenset(_variables(module)), quantized, tolerance, checks)

    whole = probe_of((), stock)
    probes = [
        (module, probe_of(path, module))
        for path, module in modules(stock)
        if path and path in others and _changed(module, others[path])
    ]
    for module, probe in probes:
        setattr(module, _PROBE, probe)
        object.__setattr__(module, "__class__", module_calls.overridden(type(module), _probed, wraps=True))
    graph, state = nnx.split(stock, graph=True)

    def run(state: Any, inputs: Any) -> Any:
        model = nnx.merge(graph, state, copy=True)
        return whole.run(model, method, inputs, getattr(model, method))

    run_compiled(run, state, (args, kwargs))
    return checks


def _changed(module: nnx.Module, other: nnx.Module) -> bool:
    return type(module) is not type(other) or is_quantized(module) != is_quantized(other)
