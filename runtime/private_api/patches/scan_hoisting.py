"""Under `grad`, JAX lifts out of a `scan` what never changes. It lifts effects too, and drops some.

So while it does that, each equation with our effect is sealed in a primitive that always stays in the loop.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core
from jax.extend.core.primitives import scan_p
from jax.interpreters import partial_eval

from shunter.runtime.jaxpr import walking
from shunter.runtime.private_api.host_effects import UNORDERED
from shunter.runtime.private_api.patches.control_flow import in_one_pass
from shunter.runtime.private_api.patches.installing import Change, around
from shunter.runtime.private_api.patches.probes import probe, probe_p

type Rewrite = Callable[[core.JaxprEqn], core.JaxprEqn]

_sealed_p = core.Primitive("shunter_sealed")
_sealed_p.multiple_results = True


def _types(*_: Any, equation: core.JaxprEqn) -> tuple[list[Any], core.Effects]:
    return [result.aval for result in equation.outvars], equation.effects


def _stay(trace: Any, *tracers: Any, equation: core.JaxprEqn) -> Any:
    # Even with no operand, it then depends on something that is unknown.
    unknown = [trace.instantiate_const(x) for x in (*tracers, trace.new_const(False))]
    return trace.default_process_primitive(_sealed_p, unknown, {"equation": equation})


def _split_then_seal(policy: Any, unknown: Any, at_hand: Any, sealed: core.JaxprEqn) -> tuple[Any, ...]:
    """`remat` splits a scan's body into its two passes, and then lifts out of the first."""
    equation = _unsealed(sealed)
    split = partial_eval.partial_eval_jaxpr_custom_rules.get(equation.primitive, in_one_pass)
    first_pass, *rest = split(policy, unknown, at_hand, equation)
    return first_pass and _sealed(first_pass), *rest


_sealed_p.def_effectful_abstract_eval(_types)
partial_eval.custom_partial_eval_rules[_sealed_p] = _stay
partial_eval.partial_eval_jaxpr_custom_rules[_sealed_p] = _split_then_seal


def _each(rewrite: Rewrite, jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Rewrites the equations that have our effect."""
    if UNORDERED not in jaxpr.effects:
        return jaxpr
    return jaxpr.replace(eqns=[rewrite(eqn) if UNORDERED in eqn.effects else eqn for eqn in jaxpr.eqns])


def _inside(rewrite: Rewrite, equation: core.JaxprEqn) -> core.JaxprEqn:
    return equation.replace(params=walking.map_bodies(functools.partial(_each, rewrite), equation.params))


def _sealed_whole(equation: core.JaxprEqn) -> core.JaxprEqn:
    return equation.replace(primitive=_sealed_p, params={"equation": equation})


def _sealed(equation: core.JaxprEqn) -> core.JaxprEqn:
    from jax._src.effects import JaxprInputEffect

    # JAX splits these soundly, so what they compute beside the effect is still lifted, and saved only once.
    is_call = "call_jaxpr" in equation.params and equation.primitive in partial_eval.custom_partial_eval_rules
    if is_call or equation.primitive.name in ("jit", "scan"):
        return _inside(_sealed, equation)
    # An effect on a Ref names a variable of this jaxpr. JAX keeps such an equation in its loop anyway.
    uses_a_ref = any(isinstance(effect, JaxprInputEffect) for effect in equation.effects)
    if uses_a_ref or equation.primitive is _sealed_p or UNORDERED not in equation.effects:
        return equation
    return _sealed_whole(equation)


def _unsealed(equation: core.JaxprEqn) -> core.JaxprEqn:
    if equation.primitive is not _sealed_p:
        return _inside(_unsealed, equation)
    original = equation.params["equation"]
    invars = equation.invars[: len(original.invars)]
    return equation.replace(primitive=original.primitive, params=original.params, invars=invars)


def keep_effects_in_scans() -> Iterator[Change]:
    from jax._src.lax.control_flow import loops

    def under_grad(lift: Any, body: core.Jaxpr, *args: Any) -> tuple[Any, ...]:
        body, *rest = lift(_each(_sealed, body), *args)
        return _each(_unsealed, body), *rest

    def under_remat(split: Any, policy: Any, unknown: Any, at_hand: Any, scan: core.JaxprEqn) -> Any:
        if UNORDERED not in scan.effects:
            return split(policy, unknown, at_hand, scan)
        first_pass, *rest = split(policy, unknown, at_hand, _inside(_sealed_whole, scan))
        return _unsealed(first_pass), *rest

    yield loops, "_scan_known_hoisting", around(under_grad)
    yield partial_eval.partial_eval_jaxpr_custom_rules, scan_p, around(under_remat)


def effects_stay_in_scans() -> bool:
    def loop(x: Any) -> Any:
        return jax.lax.scan(lambda x, _: (probe(x) * x, None), x, length=2)[0]

    def stays(loss: Callable[..., Any]) -> bool:
        equations = list(walking.equations(jax.make_jaxpr(jax.grad(loss))(1.0)))
        in_scans = (inner for e in equations if e.primitive is scan_p for inner in e.params["jaxpr"].eqns)
        return all(sum(e.primitive is probe_p for e in found) == 1 for found in (equations, in_scans))

    return stays(loop) and stays(jax.checkpoint(loop))
