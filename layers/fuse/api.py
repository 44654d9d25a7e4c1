"""`shunter.fuse`."""

import dataclasses
import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from flax import linen, nnx
from jax.extend.core import Jaxpr

from shunter.layers.fuse.plan import OPS, Plan, plan
from shunter.runtime import records
from shunter.runtime.intercept import interceptors
from shunter.runtime.intercept.wrapping import wrapped
from shunter.runtime.jaxpr import interpreter
from shunter.runtime.jaxpr.graph import Graph, Node
from shunter.runtime.jaxpr.rewrite import Replacement, Rewriter

# `verify` puts its own function here, to choose what stands in for each site.
replacing: Any = jax.make_user_context(None)

fused_classes: weakref.WeakSet[type] = weakref.WeakSet()
_calls = itertools.count()


def fuse[T](
    fn: T,
    *,
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] | None = None,
    quantize: str | None = None,
) -> T:
    """Returns `fn` with its attention, norms, RoPE, gated MLPs and loss on fused kernels.

    It traces `fn`, finds those computations however they are written, and calls the ops in their place. What
    it cannot show to be equal stays as it is, and `shunter.explain` says why. Fuse the loss function, before
    `jax.grad`: the output head and its loss can only be fused together.

    Args:
        fn: A function of arrays, trees and Flax modules; or an NNX, Linen or Equinox module.
        only: The ops to look for: "attention", "rms_norm", "layer_norm", "rotary", "gated_mlp",
            "linear_cross_entropy", "grouped_matmul" and "linear". By default all.
        skip: Ops to leave out.
        quantize: "fp8" runs the gated MLPs, the head and every other large matmul with a weight in FP8.

    Example:
        >>> import jax, jax.numpy as jnp, shunter
        >>> def norm(x):
        ...     return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
        >>> shunter.explain(fuse(norm), jnp.ones((2, 8))).summary()
        'rms_norm=xla'
    """
    if quantize not in (None, "fp8"):
        raise ValueError(f"quantize is {quantize!r}. Pass 'fp8', or None to keep the function's own dtypes.")
    ops = set(OPS if only is None else _ops("only", only)) - set(_ops("skip", skip or ()))
    transform = Fuse(frozenset(ops if quantize else ops - {"linear"}), quantize)
    is_flax = isinstance(fn, type | nnx.Module | linen.Module)
    if callable(fn) and not is_flax and not jax.tree_util.all_leaves([fn]):
        # A module that is a tree of its weights must stay one, so that they can be trained.
        return FusedTree(fn, transform)  # type: ignore[return-value]
    fused = wrapped(fn, transform, None)
    if is_flax:
        fused_classes.add(fused if isinstance(fused, type) else type(fused))
    return fused


def _ops(argument: str, names: str | Iterable[str]) -> list[str]:
    names = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in names if name not in OPS]:
        raise ValueError(f"{argument}= names {unknown[0]!r}, which is no op. Choose from {', '.join(OPS)}.")
    return names


@functools.cache
def _calling(transform: "Fuse") -> Callable[..., Any]:
    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return module(*args, **kwargs)

    return wrapped(call, transform, None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FusedTree:
    """A module that is a tree, as Equinox's are. It has the module's leaves and attributes."""

    module: Any
    transform: "Fuse" = dataclasses.field(metadata={"static": True})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _calling(self.transform)(self.module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "module" or name.startswith("__"):  # Copying asks before the fields are set.
            raise AttributeError(name)
        return getattr(self.module, name)


@dataclasses.dataclass(frozen=True)
class Fuse:
    ops: frozenset[str]
    quantize: str | None
    static_argnums: tuple[int, ...] = ()

    def finish(self, result: Any) -> Any:
        return result

    def __call__(
        self, fn: Callable[..., list[Any]], arrays: list[Any], *, name: str, **_: Any
    ) -> Sequence[Any]:
        if reason := interceptors.reason():
            records.report_fallback(f"{name} is not fused: {reason}. Fuse the function that calls the model.")
            return fn(*arrays)
        if any(jax.export.is_symbolic_dim(size) for x in arrays for size in jax.typeof(x).shape):
            records.report_fallback(
                f"{name} is not fused: its shapes are symbolic. Export it at fixed shapes."
            )
            return fn(*arrays)
        jaxpr, seals = jax.make_jaxpr(fn)(*arrays), _Seals()
        graph = Graph(jaxpr, seals)
        found = plan(graph, self.ops, self.quantize)
        advice = _advice(name, found, seals) if replacing.value is None else ""
        if advice:
            warnings.warn(advice, records.FallbackWarning, stacklevel=2)
        with records.mark(records.Fusions(tuple(found.rows), advice, next(_calls))):
            return self._run(graph, found, arrays) if found.sites else interpreter.evaluate(jaxpr, arrays)

    def _run(self, graph: Graph, found: Plan, arrays: Sequence[Any]) -> list[Any]:
        choose = replacing.value or Plan.replacements
        replacements: list[Replacement] = choose(found)
        return Rewriter(replacements, self._of_rule).run(graph, arrays)

    def _of_rule(self, jaxpr: Jaxpr, primals: int) -> Callable[..., list[Any]]:
        """An op on tangents could not be transposed, so whatever they reach stays as it is."""
        graph = Graph(jaxpr, _Seals())
        fixed: set[Node] = set(graph.top.parameters[primals:])
        scopes = [graph.top]
        while scopes:
            for step in scopes.pop().steps:
                if fixed.intersection(step.inputs):
                    fixed.update(step.outputs, (node for body in step.bodies for node in body.parameters))
                scopes += step.bodies
        found = plan(graph, self.ops, self.quantize, fixed)
        return lambda *arrays: self._run(graph, found, arrays)


class _Seals:
    """Says which equations to leave alone: those of our own ops, and those that a gradient has made."""

    def __init__(self) -> None:
        self.met_ops = self.met_gradient = False

    def __call__(self, names: Any) -> bool:
        scopes = [(type(entry).__name__, entry.name) for entry in names.stack]
        is_op = any(name.startswith("shunter.site") for _, name in scopes)
        is_gradient = ("Transform", "jvp") in scopes or ("Transform", "transpose") in scopes
        self.met_ops, self.met_gradient = self.met_ops or is_op, self.met_gradient or is_gradient
        return is_op or is_gradient


def _advice(name: str, found: Plan, seals: _Seals) -> str:
    if seals.met_ops:
        return ""
    if seals.met_gradient:
        return (
            f"{name} takes a gradient, and fuse leaves what is already differentiated as it is. Fuse the "
            "loss function itself: jax.value_and_grad(shunter.fuse(loss_fn))."
        )
    if found.sites:
        return ""
    if found.rows:
        first = found.rows[0]
        return f"Nothing in {name} is fused. Of the {first.op} at {first.source}: {first.reason}"
    return (
        f"fuse found no attention, norm, RoPE, gated MLP or loss in {name}. Give it the function that runs "
        "the whole model and its loss. It does not look inside a custom_vjp."
    )
