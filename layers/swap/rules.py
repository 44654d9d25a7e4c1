"""Checks, before a rule runs, that it leaves out nothing that its class's own `__call__` would use.

A rule often reads its parts' kernels and does not call the parts, so it misses an adapter that is put there
later. To see that, the rule is traced on a copy of its module, once for each form of module and inputs.
"""

import contextlib
import contextvars
import copy
import dataclasses
from collections.abc import Iterable
from typing import Any, Protocol

import jax
import numpy as np
from flax import nnx
from jax.interpreters import partial_eval

from shunter.layers.swap.plan import Rule, name_of
from shunter.runtime.intercept import interceptors
from shunter.runtime.intercept.context import holding
from shunter.runtime.options import options

# True while `verify` compares a layer. It measures what an unused parameter does, so that is then no error.
comparing = jax.make_user_context(False)

_called = contextvars.ContextVar[set[str] | None]("called", default=None)


class Call(Protocol):
    """One call of a module that has a rule, which can be run again on copies."""

    @property
    def form(self) -> Any:
        """A tree of the module's settings and variables, and the inputs."""

    @property
    def may_have_adapters(self) -> bool: ...

    def parameters(self) -> dict[str, Any]:
        """By path. Those of the modules among the inputs are included."""

    def run(self, parameters: dict[str, Any], *, by_rule: bool) -> Any: ...


@dataclasses.dataclass(frozen=True)
class _Use:
    parameters: frozenset[str] = frozenset()
    adapters: frozenset[str] = frozenset()  # The linear layers that do more than apply their kernels.


_left_out: dict[tuple[Rule, int], _Use] = {}


def fallback_reason(rule: Rule, module: Any) -> str | None:
    """Why the class's own `__call__` has to run, as far as is known without the call's inputs."""
    own_reason = getattr(getattr(rule, "func", rule), "fallback_reason", None)
    return interceptors.reason() or (own_reason(module) if own_reason else None)


def check(rule: Rule, module: Any, call: Call) -> str | None:
    """Returns why the class's own `__call__` has to run, or raises if the rule leaves a parameter unused."""
    key = rule, _fingerprint(call.form)
    if key not in _left_out:
        if (found := _compare(call)) is None:
            return None  # Not kept, since the cause may pass, as `strict` does.
        _left_out[key] = found
    unused, skipped = sorted(_left_out[key].parameters), sorted(_left_out[key].adapters)
    if unused and not comparing.value:
        cls, names = type(module).__name__, ", ".join(unused[:4]) + ", ..." * (len(unused) > 4)
        raise ValueError(
            f"The rule {name_of(rule)} leaves parameters of {cls} unused: {names}. They would not change the "
            "result, nor be trained. Use them in the rule, call the part that holds them, or hand such a "
            f"module back to {cls}.__call__."
        )
    return (
        f"the rule does not call {skipped[0]}, which has a matmul of its own"
        if skipped and not unused
        else None
    )


def note_adapter(path: str) -> None:
    """To be called when a linear layer runs that does more than apply its kernel."""
    if (called := _called.get()) is not None:
        called.add(path)


def private_copy(value: Any) -> Any:
    """An input such as a cache may be changed by the call, and a trial must leave no mark on it."""
    with contextlib.suppress(TypeError):  # Some values, such as a mesh, cannot be copied, nor changed.
        return value if is_array(value) else copy.deepcopy(value)
    return value


def _compare(call: Call) -> _Use | None:
    parameters = call.parameters()
    by_rule = _use(call, parameters, by_rule=True) if parameters else _Use()
    if by_rule is None:
        return None
    if by_rule.parameters == set(parameters) and not call.may_have_adapters:
        return _Use()
    # The class may not need a parameter for this call either, as with a head that another method uses.
    with options(strict=False):
        by_class = _use(call, parameters, by_rule=False) or _Use(frozenset(parameters))
    return _Use(by_class.parameters - by_rule.parameters, by_class.adapters - by_rule.adapters)


def _use(call: Call, parameters: dict[str, Any], *, by_rule: bool) -> _Use | None:
    """What the results depend on, or `None` if the call cannot be traced by itself."""

    def results(*arrays: Any) -> list[Any]:
        result = call.run(dict(zip(parameters, arrays, strict=True)), by_rule=by_rule)
        return [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)]

    try:
        with holding(_called, called := set[str]()):
            jaxpr = jax.make_jaxpr(results)(*parameters.values()).jaxpr
    except Exception:  # It may need values, or state outside the module. A mistake recurs in the real call.
        return None
    used: Iterable[bool] = partial_eval.dce_jaxpr(jaxpr, True)[1]
    names = frozenset(name for name, is_used in zip(parameters, used, strict=True) if is_used)
    return _Use(names, frozenset(called)) if jaxpr.outvars else None  # It may return them in an object.


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def _fingerprint(tree: Any) -> int:
    """A number, so that the cache keeps nothing of the caller's alive."""

    def of(value: Any) -> int:
        try:
            return hash((value.shape, value.dtype) if is_array(value) else value)
        except TypeError:
            return hash(repr(value))

    # The hash of a tree's structure leaves out its keys and static values.
    leaves, structure = jax.tree.flatten_with_path(tree, lambda node: isinstance(node, nnx.GraphDef))
    return hash((structure, *((path, of(leaf)) for path, leaf in leaves)))
