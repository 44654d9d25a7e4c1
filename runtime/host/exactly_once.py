"""Keeps JAX's transformations from changing how often a site with an effect runs.

Left alone, `remat` would repeat one, `vmap` would run one in a branch that was not taken, and under `grad` a
`scan` would run one once or never. The rules of JAX's that are wrapped here change only for our effects.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.extend.core.primitives import cond_p, while_p
from jax.interpreters import batching, mlir, partial_eval

from shunter.runtime import private_api
from shunter.runtime.host.site import UNORDERED, effect_p

Rule = Callable[..., Any]

_RUNS_FOR_EVERY_ENTRY = (
    "Under vmap, a {what} whose condition differs between entries runs its body for all of them, and this "
    "one holds a tap or a host call with effects. Move that out, pass it the condition, and test it there. "
    "For a torch function that has no state, give `from_torch` pure=True."
)


def _holds_an_effect(params: Mapping[str, Any]) -> bool:
    return any(UNORDERED in jaxpr.effects for jaxpr in core.jaxprs_in_params(params))


def _in_one_pass(_: Any, unknown: Sequence[bool], at_hand: Sequence[bool], eqn: Any) -> tuple[Any, ...]:
    """For `remat`: runs it in the first pass alone, unless it has to wait for the second."""
    later = any(unknown)
    flags = [later] * len(eqn.outvars)
    if not later:
        return eqn, None, flags, flags, []
    saved = [x for x, has in zip(eqn.invars, at_hand, strict=True) if isinstance(x, core.Var) and not has]
    return None, eqn, flags, flags, saved


def _loop_in_one_pass(otherwise: Rule) -> Rule:
    def rule(policy: Any, unknown: Sequence[bool], at_hand: Sequence[bool], eqn: Any) -> Any:
        is_ours = UNORDERED in eqn.effects and not any(unknown)
        if is_ours and any(isinstance(x.aval, jax.ref.AbstractRef) for x in eqn.invars):
            raise ValueError(
                "Under remat, a while_loop that uses a Ref has to run twice, and this one holds a tap or a "
                "host call with effects, which may run only once. Move that out, or use a scan."
            )
        return (_in_one_pass if is_ours else otherwise)(policy, unknown, at_hand, eqn)

    return rule


def _refusing_mapped_branches(otherwise: Rule) -> Rule:
    def rule(axis: Any, args: Any, dims: Sequence[int | None], **params: Any) -> Any:
        if dims[0] is not None and "branches_platforms" not in params and _holds_an_effect(params):
            raise ValueError(_RUNS_FOR_EVERY_ENTRY.format(what="cond"))
        return otherwise(axis, args, dims, **params)

    return rule


def _refusing_mapped_loops(otherwise: Rule) -> Rule:
    def rule(axis: Any, args: Any, dims: Sequence[int | None], **params: Any) -> Any:
        if _holds_an_effect(params) and private_api.has_mapped_condition(axis, dims, **params):
            raise ValueError(_RUNS_FOR_EVERY_ENTRY.format(what="while_loop"))
        return otherwise(axis, args, dims, **params)

    return rule


def saved(array: jax.Array) -> jax.Array:
    """The array itself, which `remat` then keeps and does not compute again."""
    return _saved_p.bind(array)[0]


_saved_p = core.Primitive("shunter_saved")
_saved_p.multiple_results = True
_saved_p.def_impl(lambda array: [array])
_saved_p.def_abstract_eval(lambda array: [array])
mlir.register_lowering(_saved_p, lambda _, array: [array])
batching.primitive_batchers[_saved_p] = lambda arrays, dims: (_saved_p.bind(*arrays), dims)

_for_remat, _for_vmap = partial_eval.partial_eval_jaxpr_custom_rules, batching.fancy_primitive_batchers
_for_remat[effect_p] = _for_remat[_saved_p] = _in_one_pass
_for_remat[while_p] = _loop_in_one_pass(_for_remat[while_p])
_for_vmap[cond_p] = _refusing_mapped_branches(_for_vmap[cond_p])
_for_vmap[while_p] = _refusing_mapped_loops(_for_vmap[while_p])
private_api.never_recompute(effect_p)
private_api.never_recompute(_saved_p)
private_api.keep_in_loops(UNORDERED)
