"""Applies a transformation of array functions to a function, a method, or Flax modules."""

import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Iterable
from typing import Any

import jax
from flax import linen, nnx

from shunter.runtime.intercept.calls import copied, intercepted, overridden
from shunter.runtime.intercept.context import holding
from shunter.runtime.intercept.lifting import Lifted, Transform
from shunter.runtime.intercept.paths import Globs, joined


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
        return overridden(cls, Lifted(transform, cls.__name__), wraps=True)
    if not callable(target):
        raise TypeError(f"Expected a function or a Flax module, but got {target!r}.")

    name = getattr(target, "__name__", None) or getattr(
        getattr(target, "func", cls), "__name__", cls.__name__
    )
    is_method = inspect.ismethod(target) and isinstance(target.__self__, nnx.Module | linen.Module)
    fn, bound = (target.__func__, (target.__self__,)) if is_method else (target, ())

    @functools.wraps(target, updated=("__dict__",) if inspect.isfunction(target) else ())
    def call(*args: Any, **kwargs: Any) -> Any:
        return Lifted(transform, name, len(bound))(fn, *bound, *args, **kwargs)

    return call


def _wrapped_nnx(model: nnx.Module, transform: Transform, globs: Globs | None) -> nnx.Module:
    model = copied(model)  # It shares the variables, so `place(where)(self.norm)(x)` updates `self.norm`.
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
            call = Lifted(transform, joined(path) or type(model).__name__)
            object.__setattr__(parts[path], "__class__", overridden(type(parts[path]), call, wraps=True))
    return model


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
        with holding(_seen, (*_seen.get(), (self, seen))):
            result = self(proceed, args, kwargs, context, ())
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
        lifted = Lifted(self.transform, joined(module.path) or type(module).__name__)
        with holding(_inside, _inside.get() | {key}):
            return lifted(lambda clone, /, *a, **kw: proceed.on(clone)(*a, **kw), module, *args, **kwargs)
