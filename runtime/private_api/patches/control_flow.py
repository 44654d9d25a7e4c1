"""Rules of `remat` and `vmap` for control flow that holds our effect. Any other goes to JAX's own rule."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.extend.core.primitives import cond_p, while_p
from jax.interpreters import batching, partial_eval

from shunter.runtime.jaxpr import walking
from shunter.runtime.private_api.host_effects import UNORDERED
from shunter.runtime.private_api.patches.installing import Change, around
from shunter.runtime.private_api.patches.probes import probe, probe_p

_RUNS_FOR_EVERY_ENTRY = (
    "Under vmap, a {what} whose condition differs between entries runs its body for all of them, and this "
    "one holds a tap or a host call with effects. Move that out, pass it the condition, and test it there. "
    "For a torch function that has no state, give `from_torch` pure=True."
)


def in_one_pass(_: Any, unknown: Sequence[bool], at_hand: Sequence[bool], eqn: Any) -> tuple[Any, ...]:
    """A rule for `remat`: runs the equation in the first pass alone, unless it has to wait for the second."""
    later = any(unknown)
    flags = [later] * len(eqn.outvars)
    if not later:
        return eqn, None, flags, flags, []
    saved = [x for x, has in zip(eqn.invars, at_hand, strict=True) if isinstance(x, core.Var) and not has]
    return None, eqn, flags, flags, saved


def run_while_once() -> Iterator[Change]:
    def split(stock: Any, policy: Any, unknown: Sequence[bool], at_hand: Sequence[bool], eqn: Any) -> Any:
        is_ours = UNORDERED in eqn.effects and not any(unknown)
        if is_ours and any(isinstance(x.aval, jax.ref.AbstractRef) for x in eqn.invars):
            raise ValueError(
                "Under remat, a while_loop that uses a Ref has to run twice, and this one holds a tap or a "
                "host call with effects, which may run only once. Move that out, or use a scan."
            )
        return (in_one_pass if is_ours else stock)(policy, unknown, at_hand, eqn)

    yield partial_eval.partial_eval_jaxpr_custom_rules, while_p, around(split)


def _loop(count: Any) -> Any:
    return jax.lax.while_loop(lambda i: i < count, lambda i: probe(i) + 1, 0.0)


def while_runs_once() -> bool:
    jaxpr = jax.make_jaxpr(jax.grad(jax.checkpoint(lambda x: x * _loop(2.0))))(1.0)
    return sum(equation.primitive is probe_p for equation in walking.equations(jaxpr)) == 1


def refuse_mapped_conditions() -> Iterator[Change]:
    def cond(stock: Any, axis: Any, args: Any, dims: Sequence[int | None], **params: Any) -> Any:
        is_mapped = dims[0] is not None and "branches_platforms" not in params
        if is_mapped and any(UNORDERED in branch.effects for branch in params["branches"]):
            raise ValueError(_RUNS_FOR_EVERY_ENTRY.format(what="cond"))
        return stock(axis, args, dims, **params)

    def loop(stock: Any, axis: Any, args: Any, dims: Sequence[int | None], **params: Any) -> Any:
        is_ours = UNORDERED in params["cond_jaxpr"].effects | params["body_jaxpr"].effects
        if is_ours and _has_mapped_condition(axis, dims, **params):
            raise ValueError(_RUNS_FOR_EVERY_ENTRY.format(what="while_loop"))
        return stock(axis, args, dims, **params)

    yield batching.fancy_primitive_batchers, cond_p, around(cond)
    yield batching.fancy_primitive_batchers, while_p, around(loop)


def _has_mapped_condition(
    axis: Any, dims: Sequence[int | None], *, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, **_: Any
) -> bool:
    """Whether the entries of a `vmap` may leave a `while` at different times, given its operands' `dims`."""
    from jax._src.interpreters.batching import batch_jaxpr

    mapped, start = [dim is not None for dim in dims], len(dims) - len(body_jaxpr.out_avals)
    carry, before = mapped[start:], None
    while carry != before:
        before, after = carry, batch_jaxpr(body_jaxpr, axis, mapped[cond_nconsts:start] + carry, False)[1]
        carry = list(map(operator.or_, before, after))
    return batch_jaxpr(cond_jaxpr, axis, mapped[:cond_nconsts] + carry, False)[1][0]


def mapped_conditions_are_refused() -> bool:
    def is_refused(fn: Callable[..., Any]) -> bool:
        try:
            jax.make_jaxpr(jax.vmap(fn))(jax.ShapeDtypeStruct((2,), "float32"))
        except ValueError as error:
            return "runs its body for all" in str(error)
        return False

    return is_refused(_loop) and is_refused(lambda x: jax.lax.cond(x > 0, probe, probe, x))
