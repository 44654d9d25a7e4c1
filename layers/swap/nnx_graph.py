"""Swaps an NNX model: in a copy of its graph, each module that is chosen gets another class."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from flax import nnx

from shunter.layers.modules.nnx import TWINS, SwappedClass
from shunter.layers.swap import rules
from shunter.layers.swap.plan import (
    QUANTIZABLE,
    Plan,
    QuantizedRule,
    Rule,
    is_adapter,
    kind_of,
    name_of,
    quantized,
)
from shunter.runtime.intercept import calls as module_calls
from shunter.runtime.intercept.lifting import is_node
from shunter.runtime.intercept.paths import joined
from shunter.runtime.records import report_fallback, stock_path

# For each class that a rule has taken over: the class that it had, and the rule.
_RULED: weakref.WeakKeyDictionary[type, tuple[type, Rule]] = weakref.WeakKeyDictionary()
# For each class that is served by an op: the class that it stands in for.
_STOCK = weakref.WeakKeyDictionary({ours: twin for twin, ours in TWINS.items()})


def modules(model: nnx.Module) -> Iterator[tuple[tuple[Any, ...], nnx.Module]]:
    """Each module once, under the first path that leads to it, and after the modules inside it."""
    return ((path, node) for path, node in nnx.iter_graph(model, graph=True) if isinstance(node, nnx.Module))


def rule_of(module: nnx.Module) -> Rule | None:
    ruled = _RULED.get(module_calls.original_class(type(module)))
    return ruled and ruled[1]


def is_quantized(module: nnx.Module) -> bool:
    if rule := rule_of(module):
        return isinstance(rule, QuantizedRule)
    kind = kind_of(module, module_calls.original_class(type(module)))
    return kind.ours and getattr(module, "quantize", None) is not None


def swap[M: nnx.Module](model: M, plan: Plan) -> M:
    swapped = module_calls.copied(model)
    found = list(modules(swapped))
    paths = {id(module): [path] for path, module in found}
    if plan.only is not None or plan.skip is not None:
        for path, module in _under_every_path(swapped, (), frozenset()):
            paths.setdefault(id(module), []).append(path)
    plan.require_matches(itertools.chain.from_iterable(paths.values()))
    for path, module in found:
        if plan.selects(*paths[id(module)]):
            _swap_in_place(path, module, plan)
    return swapped


def _under_every_path(
    node: Any, path: tuple[Any, ...], above: frozenset[int]
) -> Iterator[tuple[tuple[Any, ...], nnx.Module]]:
    """Flax's own walks give a module that is shared only once."""
    if id(node) in above:
        return
    if isinstance(node, nnx.Module):
        yield path, node
        children: Any = vars(node).items()
    elif isinstance(node, Mapping):
        children = node.items()
    else:
        children = enumerate(node) if type(node) in (list, tuple) else ()
    for key, child in children:
        yield from _under_every_path(child, (*path, key), above | {id(node)})


def _swap_in_place(path: tuple[Any, ...], module: nnx.Module, plan: Plan) -> None:
    dressed = type(module)
    cls = module_calls.original_class(dressed)
    plain, earlier_rule = _RULED.get(cls, (cls, None))
    kind = kind_of(module, plain)
    if rule := plan.rule_for(plain) or plan.rule_for(_STOCK.get(plain, plain)) or earlier_rule:
        cls = _ruled_class(plain, quantized(rule, plan.quantize))
    elif kind.obstacle:
        report_fallback(
            f"swap left {joined(path) or 'the model'} ({cls.__name__}) alone: {kind.obstacle}. "
            "Give it a rule, or name it in `skip`."
        )
        return
    elif kind.swappable:
        cls = _fused_class(cls, kind.base)
    # Wrappers such as `remat` stay round the new class.
    object.__setattr__(module, "__class__", module_calls.rebased(dressed, cls))
    if plan.quantize and kind.op in QUANTIZABLE and not rule:
        nnx.Module.__setattr__(module, "quantize", plan.quantize)  # Its class may be a frozen dataclass.


# Classes are cached because they are part of a model's tree structure, and so of `jit`'s key.
@functools.cache
def _fused_class(cls: type, twin: type) -> type:
    fused = TWINS[twin] if cls is twin else _subclass(cls, (cls, TWINS[twin]), {})
    _STOCK[fused] = cls
    return fused


@functools.cache
def _ruled_class(cls: type, rule: Rule) -> type:
    def __call__(self: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
        reason = rules.fallback_reason(rule, self)
        if reason := reason or rules.check(rule, self, _RuledCall(rule, cls, self, (args, kwargs))):
            with stock_path(name_of(rule), reason):
                return cls.__call__(self, *args, **kwargs)
        return rule(self, *args, **kwargs)

    subclass = _subclass(cls, (cls,), {"__call__": __call__})
    _RULED[subclass] = cls, rule
    return subclass


def _subclass(cls: type, bases: tuple[type, ...], methods: dict[str, Any]) -> type:
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    metaclass = SwappedClass if issubclass(SwappedClass, type(cls)) else type
    return metaclass(cls.__name__, bases, names | methods, pytree=jax.tree_util.is_tree_node(cls))


class _RuledCall:
    """A `rules.Call`."""

    def __init__(self, rule: Rule, cls: type, module: nnx.Module, inputs: Any) -> None:
        self.rule, self.cls, self.module = rule, cls, module
        self.tree: Any
        self.leaves, self.tree = jax.tree.flatten(inputs, is_leaf=is_node)
        nodes = [module, *filter(is_node, self.leaves)]
        self.graph, state = nnx.split(nodes, graph=True)
        self.state = dict(nnx.to_flat_state(state))
        others = [None if is_node(leaf) else leaf for leaf in self.leaves]
        self.form = self.graph, list(self.state.values()), self.tree.unflatten(others)

    @property
    def may_have_adapters(self) -> bool:
        return any(_adapters(self.module))

    def parameters(self) -> dict[str, Any]:
        values = {
            _name(path): x.get_raw_value() for path, x in self.state.items() if isinstance(x, nnx.Param)
        }
        return {name: value for name, value in values.items() if rules.is_array(value)}

    def run(self, parameters: dict[str, Any], *, by_rule: bool) -> Any:
        module, *nodes = copies = nnx.merge(self.graph, nnx.from_flat_state(self.state), copy=True)
        for path, variable in nnx.to_flat_state(nnx.state(copies, nnx.Param, graph=True)):
            variable.set_raw_value(parameters.get(_name(path), variable.get_raw_value()))
        for path, part in _adapters(module):
            noting = module_calls.overridden(type(part), _Noting(joined(path)), wraps=True)
            object.__setattr__(part, "__class__", noting)
        args, kwargs = self.tree.unflatten(
            nodes.pop(0) if is_node(leaf) else rules.private_copy(leaf) for leaf in self.leaves
        )
        return (self.rule if by_rule else self.cls.__call__)(module, *args, **kwargs)


def _name(path: tuple[Any, ...]) -> str:
    return joined(path[1:]) + (f" of its module argument {path[0]}" if path[0] else "")


def _adapters(module: nnx.Module) -> list[tuple[tuple[Any, ...], nnx.Module]]:
    """A part that has a rule of its own is known to whoever wrote the rules."""
    parts = ((path, part) for path, part in modules(module) if path and not rule_of(part))
    return [(path, part) for path, part in parts if is_adapter(part, module_calls.original_class(type(part)))]


@dataclasses.dataclass(frozen=True)
class _Noting:
    path: str

    def __call__(self, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        rules.note_adapter(self.path)
        return call(*args, **kwargs)
