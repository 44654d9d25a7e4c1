"""`verify` for a function and its fused form: each site on the inputs that it gets, and then the whole."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from shunter.layers.fuse.api import fuse, replacing
from shunter.layers.fuse.plan import Plan, Planned
from shunter.layers.verify import comparison
from shunter.layers.verify.report import Check, Checks
from shunter.runtime.jaxpr.rewrite import Replacement, evaluate
from shunter.runtime.jaxpr.terms import source


def verify(plain: Any, fused: Any, args: Any, kwargs: Any, tolerance: float | None) -> Checks:
    checks, quantized = Checks(), list[str | None]()

    def compared(found: Plan) -> list[Replacement]:
        quantized.extend(site.quantize for site in found.sites)
        sites = map(dataclasses.replace, found.sites)  # Laid out again, so that each ends at the others.
        return [*_no_dropout(found), *(_compared(site, checks, tolerance) for site in sites)]

    def with_ops(found: Plan) -> list[Replacement]:
        return [*_no_dropout(found), *(site.replacement(dropout=False) for site in found.sites)]

    # Modules are split from their arrays, so that neither changes and every run starts from the same state.
    layout: Any
    parts, layout = jax.tree.flatten((plain, fused, args, kwargs), is_leaf=_is_node)
    graph, state = nnx.split(list(filter(_is_node, parts)), graph=True)
    others = layout.unflatten(None if _is_node(part) else part for part in parts)
    # By identity, since the two forms of a module hold the same weights.
    named = {
        id(x): (name, x)
        for name, x in _floats(state=state, model=others[:2], args=others[2], kwargs=others[3])
    }
    floats = dict(named.values())

    def run(side: int, choose: Callable[[Plan], list[Replacement]], floats: dict[str, Any], _: Any) -> Any:
        def given(x: Any) -> Any:
            return floats[named[id(x)][0]] if id(x) in named else x

        nodes = iter(nnx.merge(graph, jax.tree.map(given, state), copy=True))
        *functions, its_args, its_kwargs = layout.unflatten(
            next(nodes) if _is_node(x) else given(x) for x in parts
        )
        function = functions[side].apply if isinstance(functions[side], linen.Module) else functions[side]
        with replacing(choose):
            return (function if side else fuse(function))(*its_args, **its_kwargs)

    def everything(floats: dict[str, Any], _: Any) -> Any:
        by_site = run(1, compared, floats, None)
        stock, ours = functools.partial(run, 0, _no_dropout), functools.partial(run, 1, with_ops)
        whole = Check("", getattr(plain, "__name__", type(plain).__name__))
        flag = comparison.compare(
            whole, stock, ours, floats, (), quantized=any(quantized), tolerance=tolerance
        )
        checks.finish(whole)
        return by_site, flag

    comparison.run_compiled(everything, floats, ())
    return checks


def _is_node(value: Any) -> bool:
    return isinstance(value, nnx.Module | nnx.Pytree | nnx.Variable)


def _floats(**trees: Any) -> list[tuple[str, Any]]:
    leaves = jax.tree.leaves_with_path(trees)
    return [
        (jax.tree_util.keystr(path, simple=True, separator="/"), x)
        for path, x in leaves
        if comparison.is_float(x)
    ]


def _no_dropout(found: Plan) -> list[Replacement]:
    """The op draws other bits, so both sides keep every weight."""
    kept = dict.fromkeys(site.site.dropout.node for site in found.sites if site.site.dropout)
    return [
        Replacement([node], [], lambda node=node: [jnp.ones(node.shape, bool)], node.step)
        for node in kept
        if node.step
    ]


def _without_nans(results: list[jax.Array]) -> list[jax.Array]:
    """A site may give NaNs that later code masks. Those that reach the end fail the whole function."""
    return [jnp.where(jnp.isnan(x), 0, x) for x in results]


def _compared(site: Planned, checks: Checks, tolerance: float | None) -> Replacement:
    """Gives the plain code's results, so that one site's error does not reach the next."""
    earlier = sum(path.startswith(f"{site.op} at {site.source} ") for path in checks)
    check = Check(f"{site.op} at {site.source} (call {earlier + 1})", site.op)
    checks.finish(check)
    halved = [source(operand.term).node.identity for operand in site.site.halved]
    names = {
        x: f"operand {number}" for number, x in enumerate(site.sources) if not x.static and x not in halved
    }

    def run(*arrays: Any) -> list[jax.Array]:
        given = dict(zip(site.edge, arrays, strict=True))
        varied = {
            names[node.identity]: x
            for node, x in given.items()
            if node.identity in names and comparison.is_float(x)
        }

        def values(varied: dict[str, Any]) -> dict[Any, Any]:
            return {
                node: varied.get(names[node.identity], x) if node.identity in names else x
                for node, x in given.items()
            }

        def stock(varied: dict[str, Any], _: Any) -> Any:
            return _without_nans(evaluate(site.site.outputs, values(varied)))

        def ours(varied: dict[str, Any], _: Any) -> Any:
            return _without_nans(site.from_edge(values(varied), dropout=False))

        flag = comparison.compare(
            check, stock, ours, varied, (), quantized=bool(site.quantize), tolerance=tolerance
        )
        return comparison.after(flag, evaluate(site.site.outputs, given))

    return Replacement(site.site.outputs, site.edge, run, site.replacement().like)
