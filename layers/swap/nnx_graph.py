"""Swaps an NNX model: in a copy of its graph, each module that is chosen gets another class."""

import functools
import itertools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from flax import nnx

from shunter.layers.modules.nnx import TWINS, SwappedClass
from shunter.layers.swap.plan import QUANTIZABLE, Plan, QuantizedRule, Rule, kind_of, quantized
from shunter.runtime import module_calls
from shunter.runtime.module_paths import joined
from shunter.runtime.records import report_fallback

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
    swapped = nnx.clone(model, graph=True)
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
        module.quantize = plan.quantize  # type: ignore[attr-defined]


# Classes are cached because they are part of a model's tree structure, and so of `jit`'s key.
@functools.cache
def _fused_class(cls: type, twin: type) -> type:
    fused = TWINS[twin] if cls is twin else _subclass(cls, (cls, TWINS[twin]), {})
    _STOCK[fused] = cls
    return fused


@functools.cache
def _ruled_class(cls: type, rule: Rule) -> type:
    def __call__(self: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
        return rule(self, *args, **kwargs)

    subclass = _subclass(cls, (cls,), {"__call__": __call__})
    _RULED[subclass] = cls, rule
    return subclass


def _subclass(cls: type, bases: tuple[type, ...], methods: dict[str, Any]) -> type:
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    metaclass = SwappedClass if issubclass(SwappedClass, type(cls)) else type
    return metaclass(cls.__name__, bases, names | methods, pytree=jax.tree_util.is_tree_node(cls))
