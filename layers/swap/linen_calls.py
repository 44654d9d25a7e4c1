"""Swaps a Linen model. Its submodules exist only while it runs, so their calls are intercepted."""

import contextlib
import contextvars
import dataclasses
import inspect
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
from flax import linen, traverse_util

from shunter.layers.modules import linen as our_linen
from shunter.layers.swap import linen_copies, rules
from shunter.layers.swap.plan import (
    QUANTIZABLE,
    Kind,
    Plan,
    QuantizedRule,
    Rule,
    call_of,
    is_adapter,
    kind_of,
    name_of,
    quantized,
)
from shunter.runtime.intercept import calls as module_calls
from shunter.runtime.intercept.context import holding
from shunter.runtime.intercept.paths import joined
from shunter.runtime.records import module_scope, stock_path

type Path = tuple[str, ...]

_SWAPS: weakref.WeakKeyDictionary[type, "Swap"] = weakref.WeakKeyDictionary()
# The module whose rule is running. If the rule calls the class's own method, that must not loop.
_in_rule = contextvars.ContextVar[tuple[type, Path] | None]("in_rule", default=None)
# The module whose rule is being checked.
_on_trial = contextvars.ContextVar[tuple[type, Path] | None]("on_trial", default=None)
_paths_seen: contextvars.ContextVar[set[Path] | None] = contextvars.ContextVar("paths_seen", default=None)


def swap[M: linen.Module](model: M, plan: Plan) -> M:
    earlier = swap_of(model).plans
    if plan in earlier:
        return module_calls.copied(model)
    interceptor = Swap((*earlier, plan))
    swapped = module_calls.intercepted(model, interceptor)
    _SWAPS[type(swapped)] = interceptor
    return swapped


def swap_of(model: linen.Module) -> "Swap":
    """What has been done to the model so far."""
    return next((_SWAPS[cls] for cls in type(model).__mro__ if cls in _SWAPS), Swap(()))


def is_own_call(context: Any) -> bool:
    """Whether this is the module's `__call__`, and neither another method nor a `super().__call__`."""
    return inspect.unwrap(context.orig_method.func) is inspect.unwrap(call_of(type(context.module)) or object)


def with_variables(model: linen.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Returns `args` as `apply` takes them. If the variables are not the first, it makes them from a seed."""
    if args and isinstance(args[0], Mapping) and (not args[0] or "params" in args[0]):
        return args
    rngs = kwargs.get("rngs", {})
    rngs = {"params": jax.random.key(0), **rngs} if isinstance(rngs, Mapping) else rngs
    options = {name: value for name, value in kwargs.items() if name not in ("rngs", "mutable")}
    return jax.jit(lambda: model.init(rngs, *args, **options))(), *args


@dataclasses.dataclass(frozen=True)
class Decision:
    kind: Kind
    selected: bool
    rule: Rule | None
    quantize: str | None

    @property
    def changes(self) -> bool:
        to_quantize = self.kind.ours and self.quantize is not None
        return self.selected and (self.rule is not None or self.kind.swappable or to_quantize)


@dataclasses.dataclass(frozen=True)
class Swap:
    """The interceptor. Where the plans of several swaps differ, the later one wins."""

    plans: tuple[Plan, ...]

    def decision(self, module: linen.Module, path: Path, ahead: Iterable[tuple[Any, Path]] = ()) -> Decision:
        """`ahead` has the interceptors inside this one. Swaps among them were made earlier, of parts."""
        kind = kind_of(module, type(module))
        plans = [
            plan
            for swap, at in ((self, path), *ahead)
            if isinstance(swap, Swap)
            for plan in reversed(swap.plans)
            if _selects(plan, module, kind, at)
        ]
        rule = next(filter(None, (plan.rule_for(type(module)) for plan in plans)), None)
        quantize = next(filter(None, (plan.quantize for plan in plans)), None)
        rule = rule and quantized(rule, quantize)
        takes_it = isinstance(rule, QuantizedRule) if rule else kind.op in QUANTIZABLE
        return Decision(kind, bool(plans), rule, quantize if takes_it else None)

    def __call__(
        self, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any], context: Any, path: Path
    ) -> Any:
        with self._checking_globs(context, path):
            if not is_own_call(context) or _in_rule.get() == _which(context.module):
                return call(*args, **kwargs)
            decision = self.decision(context.module, path, call.ahead())
            if decision.rule is None and is_adapter(context.module, type(context.module)):
                rules.note_adapter(joined(path))
            if decision.changes:
                with module_scope(joined(path)):
                    return _serve(decision, context.module, context.orig_method, args, kwargs)
            if decision.selected and decision.kind.op and decision.kind.obstacle:
                reason = f"{decision.kind.obstacle}. Give {type(context.module).__name__} a rule, or skip it"
                with module_scope(joined(path)), stock_path(decision.kind.op, reason):
                    return call(*args, **kwargs)
            return call(*args, **kwargs)

    @contextlib.contextmanager
    def _checking_globs(self, context: Any, path: Path) -> Iterator[None]:
        """Checks the globs when the model's outermost call ends, by which time its parts are known."""
        seen, model = _paths_seen.get(), context.module
        if seen is not None:
            seen.add(path)
        # Another method may initialise just one part of the model, and a glob may be for another.
        partial = context.method_name != "__call__" and model.is_initializing()
        if seen is not None or path or partial or context.method_name == "setup":
            yield
            return
        seen = set()
        with holding(_paths_seen, seen):
            yield
        for collection in model.variables.values():
            seen.update(leaf[:-1] for leaf in traverse_util.flatten_dict(collection))
        for plan in self.plans:
            plan.require_matches(seen | {()})


def _selects(plan: Plan, module: linen.Module, kind: Kind, path: Path) -> bool:
    if kind.op != "gated_mlp" or not plan.quantize or plan.rule_for(type(module)):
        return plan.selects(path)
    parts = [plan.selects((*path, name)) for name in ("gate", "up", "down")]
    if any(parts) != all(parts):
        raise ValueError(
            f"`only` or `skip` picks some of the kernels of {joined(path) or 'the model'}, a GatedMLP, "
            "which quantizes all three or none. Name the GatedMLP itself."
        )
    return all(parts)


def _serve(decision: Decision, module: linen.Module, stock: Any, args: Any, kwargs: Any) -> Any:
    if decision.rule is not None:
        if module.is_initializing():  # So a rule has only to read the parameters, and cannot change them.
            return stock(*args, **kwargs)
        if _on_trial.get() != _which(module):
            call = _RuledCall(module, (args, kwargs))
            if reason := rule_fallback_reason(decision.rule, module) or rules.check(
                decision.rule, module, call
            ):
                with holding(_in_rule, _which(module)), stock_path(name_of(decision.rule), reason):
                    return stock(*args, **kwargs)
        with holding(_in_rule, _which(module)):
            return decision.rule(module, *args, **kwargs)
    if decision.kind.ours:
        with our_linen.changed(module, quantize=decision.quantize):
            return stock(*args, **kwargs)
    match decision.kind.op:
        case "attention":
            return our_linen.serve_attention(module, stock, *args, **kwargs)
        case "linear":
            return our_linen.serve_dense(module, stock, *args, **kwargs, quantize=decision.quantize)
        case op:
            return our_linen.serve_norm(str(op), module, stock, *args, **kwargs)


def rule_fallback_reason(rule: Rule, module: linen.Module) -> str | None:
    watched = module_calls.watched_by_another() if _has_parts(module) else None
    return watched or rules.fallback_reason(rule, module)


def _has_parts(module: linen.Module) -> bool:
    nested = any(isinstance(value, Mapping) for value in module.variables.get("params", {}).values())
    return nested or any(linen_copies.bound_in(linen_copies.settings(module)))


def _which(module: linen.Module) -> tuple[type, Path]:
    """The same for the copies of a module that Linen's transformations make."""
    return type(module), module.path


@dataclasses.dataclass(frozen=True)
class _RuledCall:
    """A `rules.Call`."""

    module: linen.Module
    inputs: Any

    @property
    def form(self) -> Any:
        def of(leaf: Any) -> Any:
            if not linen_copies.is_module(leaf):
                return leaf
            settings = jax.tree.map(of, linen_copies.settings(leaf), is_leaf=linen_copies.is_module)
            return type(leaf), settings, None if leaf.scope is None else leaf.variables

        return jax.tree.map(of, (self.module, self.inputs), is_leaf=linen_copies.is_module)

    @property
    def may_have_adapters(self) -> bool:
        return _has_parts(self.module)  # They are made only when the class's own code runs.

    def parameters(self) -> dict[str, Any]:
        modules = linen_copies.bound_in((self.module, self.inputs))
        return {name: x for m in modules for name, x in linen_copies.floats(m.variables, m.path).items()}

    def run(self, parameters: dict[str, Any], *, by_rule: bool) -> Any:
        module, (args, kwargs) = jax.tree.map(
            lambda leaf: leaf if linen_copies.is_module(leaf) else rules.private_copy(leaf),
            linen_copies.rebound((self.module, self.inputs), parameters),
            is_leaf=linen_copies.is_module,
        )
        with holding(_on_trial if by_rule else _in_rule, _which(module)):
            return module(*args, **kwargs)
