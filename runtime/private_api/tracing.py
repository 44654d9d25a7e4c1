"""The trace under way, and the jaxprs that it makes."""

from collections.abc import Callable, Sequence
from typing import Any

from jax._src import core, util
from jax._src.interpreters import pxla


def is_eager() -> bool:
    return core.trace_state_clean()


def cache_by_trace_context[F: Callable[..., Any]](function: F) -> F:
    """Caches by the arguments and by every setting that `jax.jit` keys on. `jax.clear_caches` empties it."""
    return util.cache()(function)


def eager_trace_that_maps(convert: Any) -> Any:
    """For `set_current_trace`: runs each primitive at once, on `convert(operand)` for each operand."""

    class Mapping(core.EvalTrace):
        def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
            with core.set_current_trace(core.eval_trace):
                return core.eval_trace.process_primitive(primitive, [convert(x) for x in args], params)

    return Mapping()


def depths(values: Sequence[Any]) -> list[int]:
    """For each value under `jax.jit`, the longest chain of equations that leads to it. Otherwise 0."""
    found: dict[int, int] = {id(None): 0}
    makers = [getattr(value, "parent", None) if isinstance(value, core.Tracer) else None for value in values]
    waiting: list[Any] = list(makers)
    while waiting:
        if id(equation := waiting[-1]) in found:
            waiting.pop()
        elif unknown := [x.parent for x in equation.in_tracers if id(x.parent) not in found]:
            waiting += unknown
        else:
            found[id(equation)] = 1 + max((found[id(x.parent)] for x in equation.in_tracers), default=0)
    return [found[id(maker)] for maker in makers]


def without_refs(jaxpr: Any) -> Any:
    """Turns the refs that `jaxpr` makes with `jax.new_ref` into arrays, as `jax.jit` does to lower it."""
    has_refs = core.internal_mutable_array_effect in jaxpr.effects
    return pxla._discharge_internal_refs(jaxpr) if has_refs else jaxpr


def without_named_axes(jaxpr: Any) -> Any:
    """Drops the effects by which JAX notes the mesh axes that collectives use."""
    return jaxpr.replace(
        effects=frozenset(e for e in jaxpr.effects if not isinstance(e, core.NamedAxisEffect))
    )
