"""Applies a transformation of array functions to a function, a method, or Flax modules.

Arrays are traced, every other argument and result stays as it is, and a module's state goes in and out.
"""

import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import jax
from flax import linen, nnx

from shunter.runtime import private_api
from shunter.runtime.module_calls import intercepted, overridden
from shunter.runtime.module_paths import Globs, joined


class Transform(Protocol):
    """It must be hashable, so that equal requests give equal classes."""

    @property
    def static_argnums(self) -> tuple[int, ...]: ...

    def finish(self, result: Any) -> Any:
        """Applied to the wrapped function's own result, while it is being traced."""

    def __call__(
        self, fn: Callable[..., list[Any]], arrays: list[Any], *, name: str, activations: list[bool]
    ) -> Sequence[Any]:
        """Returns `fn(*arrays)`. `activations` is false for the arrays of modules and mappings."""


def wrapped(target: Any, transform: Transform, only: str | Iterable[str] | None) -> Any:
    globs = None if only is None else Globs(only)
    cls = target if isinstance(target, type) else type(target)
    if issubclass(cls, linen.Module):
        return intercepted(target, _LinenCalls(transform, globs), wraps=True)
    if isinstance(target, nnx.Module):
        return _wrapped_nnx(target, transform, globs)
    if globs is not None:
        raise TypeError(f"`only` chooses among the submodules of a Flax module, but {target!r} is not one.")
    if issubclass(cls, nnx.Module):
        return overridden(cls, _NnxCall(transform, cls.__name__), wraps=True)
    if not callable(target):
        raise TypeError(f"Expected a function or a Flax module, but got {target!r}.")

    name = getattr(target, "__name__", None) or getattr(
        getattr(target, "func", cls), "__name__", cls.__name__
    )
    is_method = inspect.ismethod(target) and isinstance(target.__self__, nnx.Module | linen.Module)
    fn, bound = (target.__func__, (target.__self__,)) if is_method else (target, ())

    @functools.wraps(target, updated=("__dict__",) if inspect.isfunction(target) else ())
    def call(*args: Any, **kwargs: Any) -> Any:
        static = _static_positions(transform, len(args), first=len(bound))
        args = (*bound, *args)
        if args and isinstance(args[0], linen.Module) and args[0].scope is not None:
            return _call_linen(transform, name, fn, args, kwargs, static)
        return _call(transform, name, _finishing(transform, fn), args, kwargs, static)

    return call


def _finishing(transform: Transform, fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: transform.finish(fn(*args, **kwargs))


def _static_positions(transform: Transform, count: int, first: int) -> set[int]:
    if not all(-count <= position < count for position in transform.static_argnums):
        raise ValueError(
            f"`static_argnums` is {transform.static_argnums}, but the call has {count} positional arguments. "
            "A module itself is not counted, and an argument that is not an array is static already."
        )
    return {first + position % count for position in transform.static_argnums}


def _is_node(value: Any) -> bool:
    return isinstance(value, nnx.Module | nnx.Pytree | nnx.Variable)


@dataclasses.dataclass
class _Arrays:
    """The arrays of a tree, and what is needed to build it again around others."""

    leaves: list[Any]
    tree: Any

    @property
    def values(self) -> list[Any]:
        return [leaf for leaf in self.leaves if isinstance(leaf, jax.Array)]

    def rebuilt(self, arrays: Iterator[Any]) -> Any:
        return self.tree.unflatten([next(arrays) if isinstance(x, jax.Array) else x for x in self.leaves])


def _call(
    transform: Transform,
    name: str,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    static: set[int],
) -> Any:
    traced = [None if position in static else arg for position, arg in enumerate(args)], kwargs
    # By position, since flattening would sort the keywords.
    tree: Any
    leaves, tree = jax.tree.flatten((traced[0], list(kwargs.values())), is_leaf=_is_node)
    nodes = [leaf for leaf in leaves if _is_node(leaf)]
    graph, state = nnx.split(nodes, graph=True)
    inputs = _Arrays(*jax.tree.flatten(([None if _is_node(leaf) else leaf for leaf in leaves], state)))
    results: list[Any] = []

    def flat(*arrays: Any) -> list[Any]:
        plain, state = inputs.rebuilt(iter(arrays))
        before = {path: jax.tree.leaves(value) for path, value in nnx.to_flat_state(state)}
        copies = nnx.merge(graph, state)
        remaining = iter(copies)
        positional, keywords = tree.unflatten(
            [next(remaining) if _is_node(leaf) else new for leaf, new in zip(leaves, plain, strict=True)]
        )
        positional = [
            args[position] if position in static else arg for position, arg in enumerate(positional)
        ]
        result = fn(*positional, **dict(zip(kwargs, keywords, strict=True)))
        final_graph, after = nnx.split(copies, graph=True)
        changed = {
            path: value
            for path, value in nnx.to_flat_state(after)
            if path not in before or list(map(id, jax.tree.leaves(value))) != list(map(id, before[path]))
        }
        results[:] = _Arrays(*jax.tree.flatten((result, list(changed.values())))), list(changed), final_graph
        return results[0].values

    bare = jax.tree.leaves(
        (traced[0], list(kwargs.values())), lambda x: _is_node(x) or isinstance(x, Mapping)
    )
    bare_ids = set(map(id, bare))
    arrays = transform(flat, inputs.values, name=name, activations=[id(x) in bare_ids for x in inputs.values])
    outputs, paths, final_graph = results
    result, values = outputs.rebuilt(iter(arrays))
    _write_back(nodes, dict(nnx.to_flat_state(state)), dict(zip(paths, values, strict=True)))
    if final_graph != graph and final_graph != nnx.graphdef(nodes, graph=True):
        raise ValueError(
            f"{name} changes a module in a way that cannot be traced: it sets a Python attribute or adds a "
            "submodule. Keep what changes in an nnx.Variable, or make the change before the call."
        )
    return result


def _write_back(nodes: list[Any], old: dict[Any, Any], changed: dict[Any, Any]) -> None:
    added = {}
    for path, value in changed.items():
        if isinstance(old.get(path), nnx.Variable):
            # Unlike `nnx.update`, this refuses a variable that belongs to an outer trace.
            old[path].set_raw_value(value.get_raw_value())
        else:
            added[path] = value
    if added:
        nnx.update(nodes, nnx.from_flat_state(added))


@dataclasses.dataclass(frozen=True)
class _NnxCall:
    transform: Transform
    name: str

    def __call__(self, inner: Callable[..., Any], module: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
        static = _static_positions(self.transform, len(args), first=1)
        return _call(
            self.transform, self.name, _finishing(self.transform, inner), (module, *args), kwargs, static
        )


def _wrapped_nnx(model: nnx.Module, transform: Transform, globs: Globs | None) -> nnx.Module:
    # The variables are shared, so that `place(where)(self.norm)(x)` updates `self.norm`.
    model = nnx.clone(model, variables=False, graph=True)
    parts = {path: module for path, module in nnx.iter_modules(model, graph=True) if callable(module)}
    if globs is None:
        if not callable(model):
            raise TypeError(
                f"{type(model).__name__} has no __call__. Wrap a method, or choose parts by `only`."
            )
        chosen: set[Any] = {()}
    else:
        globs.require_matches(parts)
        chosen = {path for path in parts if globs.matches(path)}
    for path in chosen:
        if not any(path[:length] in chosen for length in range(len(path))):
            call = _NnxCall(transform, joined(path) or type(model).__name__)
            object.__setattr__(parts[path], "__class__", overridden(type(parts[path]), call, wraps=True))
    return model


def _call_linen(
    transform: Transform,
    name: str,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    static: set[int],
) -> Any:
    if args[0].is_initializing():
        return transform.finish(fn(*args, **kwargs))

    def lifted(module: linen.Module, /, *args: Any, **kwargs: Any) -> Any:
        return transform.finish(fn(module, *args, **kwargs))

    def on_variables(pure: Callable[..., Any], variables: Any, args: Any, kwargs: Any) -> Any:
        return _call(transform, name, pure, (variables, *args), kwargs, static)

    return private_api.call_linen_lifted(on_variables, lifted, *args, **kwargs)


# The interceptors that are inside a call that they wrap, and the paths that each has seen.
_inside: contextvars.ContextVar[frozenset[Any]] = contextvars.ContextVar("inside", default=frozenset())
_seen: contextvars.ContextVar[tuple[tuple[Any, set[Any]], ...]] = contextvars.ContextVar("seen", default=())


@dataclasses.dataclass(frozen=True)
class _LinenCalls:
    transform: Transform
    globs: Globs | None

    def __call__(self, proceed: Any, args: Any, kwargs: Any, context: Any, path: tuple[str, ...]) -> Any:
        if context.method_name != "__call__":
            return proceed(*args, **kwargs)
        if self.globs is None:
            return proceed(*args, **kwargs) if path else self._wrap(proceed, args, kwargs, context, path)

        seen = dict(_seen.get()).get(self)
        if seen is None and not path:
            return self._checking_globs(self.globs, proceed, args, kwargs, context)
        if seen is not None:
            seen.add(path)
        if self.globs.matches(path):
            return self._wrap(proceed, args, kwargs, context, path)
        return proceed(*args, **kwargs)

    def _checking_globs(self, globs: Globs, proceed: Any, args: Any, kwargs: Any, context: Any) -> Any:
        """A Linen module's parts are known only once it has run."""
        seen: set[Any] = set()
        token = _seen.set((*_seen.get(), (self, seen)))
        try:
            result = self(proceed, args, kwargs, context, ())
        finally:
            _seen.reset(token)
        # A part that this call skipped, or found in jit's cache, still shows in the variables.
        for keys, _ in jax.tree.leaves_with_path(list(context.module.variables.values())):
            names = [key.key for key in keys[1:] if isinstance(key, jax.tree_util.DictKey)]
            seen.update(tuple(names[:length]) for length in range(len(names)))
        globs.require_matches(seen)
        return result

    def _wrap(self, proceed: Any, args: Any, kwargs: Any, context: Any, path: tuple[str, ...]) -> Any:
        module = context.module
        key = self, module.path[: len(module.path) - len(path)]
        if key in _inside.get():
            return proceed(*args, **kwargs)
        token = _inside.set(_inside.get() | {key})
        try:
            return _call_linen(
                self.transform,
                joined(module.path) or type(module).__name__,
                lambda clone, /, *args, **kwargs: proceed.on(clone)(*args, **kwargs),
                (module, *args),
                kwargs,
                _static_positions(self.transform, len(args), first=1),
            )
        finally:
            _inside.reset(token)
