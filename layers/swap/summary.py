"""`shunter.swap_summary`: what was swapped, what was not, and why."""

import collections
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import jax
from flax import linen, nnx

from shunter.layers.swap import linen_calls, nnx_graph, rules
from shunter.layers.swap.api import module_api
from shunter.layers.swap.plan import Kind, Rule, fallback_reason, kind_of, name_of
from shunter.layers.swap.tables import table
from shunter.runtime.intercept import calls as module_calls
from shunter.runtime.intercept import interceptors
from shunter.runtime.intercept.paths import joined
from shunter.runtime.options import options

_CONTAINERS = (nnx.List, nnx.Dict, nnx.Sequential, linen.Sequential)
_UNKNOWN = "no op or rule for this class"
_PLAIN_MATMUL = "without FP8, XLA's matmul serves it"


@dataclasses.dataclass(frozen=True)
class Entry:
    """One module. `served_by` names its op or rule. If it has neither, `reason` says why."""

    path: str
    module: str
    served_by: str | None
    reason: str | None = None


@dataclasses.dataclass(frozen=True)
class Summary:
    """Prints as a table, in which layers that differ only in their number share a line."""

    entries: tuple[Entry, ...]

    @property
    def swapped(self) -> tuple[Entry, ...]:
        return tuple(entry for entry in self.entries if entry.served_by)

    @property
    def left(self) -> tuple[Entry, ...]:
        return tuple(entry for entry in self.entries if not entry.served_by)

    def __repr__(self) -> str:
        groups = collections.defaultdict(list)
        for entry in (*self.swapped, *self.left):
            groups[dataclasses.replace(entry, path=re.sub(r"(?<=[/_])\d+\b", "*", entry.path))].append(entry)
        rows = (
            (
                (shared.path if len(members) > 1 else members[0].path) or "(the model)",
                str(len(members)),
                shared.module,
                shared.served_by or f"left: {shared.reason}",
            )
            for shared, members in groups.items()
        )
        count = f"{len(self.swapped)} of {len(self.entries)} modules are swapped."
        if classes := dict.fromkeys(entry.module for entry in self.left if entry.reason == _UNKNOWN):
            count += f"\nshunter.fuse looks inside {', '.join(classes)} too, and needs no rule."
        return f"{table(('path', 'count', 'class', 'served by'), rows)}\n{count}"


def swap_summary(model: nnx.Module | linen.Module, /, *args: Any, **kwargs: Any) -> Summary:
    """Lists the modules of a swapped model, each with the op or rule that serves it, or why none does.

    `shunter.explain` goes further: it shows each call's backend, and the calls that take Flax's path.

    Args:
        model: What `swap` returned.
        *args: For a Linen model, which has no submodules until it runs, the arguments of `apply`. The
            variables may be left out. The model is traced, and nothing is computed.
    """
    module_api(model, "swap_summary")
    if isinstance(model, nnx.Module):
        return Summary(tuple(_nnx_entries(model)))
    if not args and not kwargs:
        raise TypeError(
            "A Linen module has no submodules until it runs. Pass its inputs too: swap_summary(model, x)."
        )
    return Summary(tuple(_linen_entries(model, args, kwargs)))


def _nnx_entries(model: nnx.Module) -> Iterator[Entry]:
    entries: dict[tuple[Any, ...], Entry] = {}
    for path, module in nnx_graph.modules(model):
        kind, rule = kind_of(module, module_calls.original_class(type(module))), nnx_graph.rule_of(module)
        reason = rules.fallback_reason(rule, module) if rule else _reason(module, kind, kind.ours)
        if rule or kind.op or not isinstance(module, _CONTAINERS):
            entries[path] = _entry(path, module, kind, rule, reason)
    for path, entry in entries.items():
        owner = entries.get(path[:-1]) if path else None
        if owner and owner.served_by == "ops.gated_mlp":
            entry = dataclasses.replace(entry, served_by=owner.served_by, reason=None)
        elif owner and entry.reason == _PLAIN_MATMUL and (owner.served_by or "").startswith("rule "):
            entry = dataclasses.replace(
                entry, reason=f"{entry.reason}, unless the {owner.served_by} reads it"
            )
        yield entry


def _linen_entries(model: linen.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Entry]:
    entries = dict[Entry, None]()

    def watch(call: Any, args: Any, kwargs: Any, context: Any, path: tuple[str, ...]) -> Any:
        if linen_calls.is_own_call(context):
            decision = linen_calls.Swap(()).decision(context.module, path, call.ahead())
            module, kind, rule = context.module, decision.kind, decision.rule
            if rule:
                reason = linen_calls.rule_fallback_reason(rule, module)
            else:
                reason = _reason(module, kind, decision.changes or kind.ours, decision.quantize)
            if rule or kind.op or not isinstance(module, _CONTAINERS):
                entries[_entry(path, module, kind, rule, reason)] = None
        return call(*args, **kwargs)

    watched = module_calls.intercepted(model, watch, wraps=True)
    with options(strict=False):
        jax.eval_shape(lambda: watched.apply(*linen_calls.with_variables(model, args, kwargs), **kwargs))
    return iter(entries)


def _reason(module: Any, kind: Kind, served: bool, quantize: str | None = None) -> str | None:
    """Why a module that has no rule runs no kernel of ours."""
    if kind.op is None:
        return _UNKNOWN
    if not served:
        return kind.obstacle or "not selected"
    if reason := interceptors.reason() or fallback_reason(module, kind.op):
        return reason
    in_fp8 = quantize or (kind.ours and getattr(module, "quantize", None))
    return _PLAIN_MATMUL if kind.op == "linear" and not in_fp8 else None


def _entry(path: tuple[Any, ...], module: Any, kind: Kind, rule: Rule | None, reason: str | None) -> Entry:
    server = f"rule {name_of(rule)}" if rule else f"ops.{kind.op}"
    return Entry(joined(path), type(module).__name__, None if reason else server, reason)
