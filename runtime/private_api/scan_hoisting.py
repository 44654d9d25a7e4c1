"""Under `grad`, JAX lifts out of a `scan` what never changes. It lifts effects too, and drops some.

So while it does that, each equation with our effect is sealed in a primitive that always stays in the loop.
"""

import inspect
import traceback
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from shunter.runtime.private_api.patching import patch

_sealed_p = core.Primitive("shunter_sealed")
_sealed_p.multiple_results = True


def _types(*_: Any, equation: core.JaxprEqn) -> tuple[list[Any], core.Effects]:
    return [result.aval for result in equation.outvars], equation.effects


def _stay(trace: Any, *tracers: Any, equation: core.JaxprEqn) -> Any:
    # Even with no operand, it then depends on something that is unknown.
    unknown = [trace.instantiate_const(x) for x in (*tracers, trace.new_const(False))]
    return trace.default_process_primitive(_sealed_p, unknown, {"equation": equation})


_sealed_p.def_effectful_abstract_eval(_types)
partial_eval.custom_partial_eval_rules[_sealed_p] = _stay


def _is_split_soundly(equation: core.JaxprEqn) -> bool:
    """These are entered, so that what they compute beside the effect is still lifted, and saved only once."""
    is_call = "call_jaxpr" in equation.params and equation.primitive in partial_eval.custom_partial_eval_rules
    return is_call or equation.primitive.name in ("jit", "scan")


def _rewritten(value: Any, effect: core.Effect, change: Callable[[core.JaxprEqn], core.JaxprEqn]) -> Any:
    """If `value` is a jaxpr, changes each of its equations that has the effect."""

    def one(equation: core.JaxprEqn) -> core.JaxprEqn:
        if effect not in equation.effects:
            return equation
        if not _is_split_soundly(equation):
            return change(equation)
        return equation.replace(params={k: _rewritten(v, effect, change) for k, v in equation.params.items()})

    if not isinstance(value, core.Jaxpr) or effect not in value.effects:
        return value
    return value.replace(eqns=[one(equation) for equation in value.eqns])


def _seal(equation: core.JaxprEqn) -> core.JaxprEqn:
    from jax._src.effects import JaxprInputEffect

    # An effect on a Ref names a variable of this jaxpr. JAX keeps such an equation in its loop anyway.
    if equation.primitive is _sealed_p or any(isinstance(e, JaxprInputEffect) for e in equation.effects):
        return equation
    return equation.replace(primitive=_sealed_p, params={"equation": equation})


def _unseal(equation: core.JaxprEqn) -> core.JaxprEqn:
    if equation.primitive is not _sealed_p:
        return equation
    original = equation.params["equation"]
    invars = equation.invars[: len(original.invars)]
    return equation.replace(primitive=original.primitive, params=original.params, invars=invars)


def _asked_by_scan() -> bool:
    """Whether the nearest function of JAX's on the stack is the one that splits a `scan` for `remat`."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    asker = next((f for f in frames if f.f_globals.get("__name__", "").startswith("jax.")), None)
    return asker is not None and asker.f_code.co_name == "_scan_partial_eval_custom"


def keep_in_loops(effect: core.Effect) -> None:
    """An equation with `effect` then runs at every step of its `scan`."""
    from jax._src.interpreters import partial_eval as splitting
    from jax._src.lax.control_flow import loops

    if jax.__version_info__ >= (0, 12, 2):  # It lifts nothing.
        return

    def while_sealed(lift: Any, jaxpr: core.Jaxpr, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        results = lift(_rewritten(jaxpr, effect, _seal), *args, **kwargs)
        return tuple(_rewritten(result, effect, _unseal) for result in results)

    patch(loops, "_scan_known_hoisting", reads=("jaxpr_known",))(while_sealed)

    @patch(splitting, "partial_eval_jaxpr_nounits", reads=("jaxpr",))
    def under_remat(split: Any, *args: Any, **kwargs: Any) -> Any:
        if _asked_by_scan():
            return while_sealed(split, *args, **kwargs)
        return split(*args, **kwargs)
