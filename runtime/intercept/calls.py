"""Changes what calling a Flax module does, and keeps its parameters, their paths and its class's name.

There are two kinds of change. One may replace the call, as `swap` does; the other wraps it, as `place` and
`remat` do, and says `wraps=True`. Wrappers always end up outside, so neither kind loses the other.
"""

import contextlib
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import linen, nnx

from shunter.runtime import private_api
from shunter.runtime.intercept.lifting import is_node

type Override = Callable[..., Any]
type Interceptor = Callable[..., Any]

_OVERRIDES: weakref.WeakKeyDictionary[type, tuple[type, tuple[tuple[Override, bool], ...]]] = (
    weakref.WeakKeyDictionary()
)


def overridden(cls: type, call: Override, *, wraps: bool = False) -> type:
    """A subclass of the NNX class `cls` whose `__call__` is `call(inner, module, *args, **kwargs)`.

    `inner(module, *args, **kwargs)` is what it was before. Equal arguments give the same class, so that
    `jit` finds its earlier traces.
    """
    base, calls = _OVERRIDES.get(cls, (cls, ()))
    return _nnx_subclass(base, tuple(sorted((*calls, (call, wraps)), key=lambda entry: entry[1])))


def has_override(cls: type, call: Override) -> bool:
    return any(each is call for each, _ in _OVERRIDES.get(cls, (cls, ()))[1])


def original_class(cls: type) -> type:
    """The class that `overridden` started from, or `cls` itself."""
    return _OVERRIDES.get(cls, (cls, ()))[0]


def rebased(cls: type, base: type) -> type:
    """`base` with the overrides that `cls` has."""
    calls = _OVERRIDES.get(cls, (cls, ()))[1]
    return _nnx_subclass(base, calls) if calls else base


@functools.cache
def _nnx_subclass(base: type, calls: tuple[tuple[Override, bool], ...]) -> type:
    chain: Callable[..., Any] = base.__call__
    for call, _ in calls:
        chain = functools.partial(call, chain)

    @functools.wraps(base.__call__)
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return chain(self, *args, **kwargs)

    subclass = _same_name_subclass(base, {"__call__": __call__}, pytree=jax.tree_util.is_tree_node(base))
    _OVERRIDES[subclass] = base, calls
    return subclass


def _same_name_subclass(base: type, methods: dict[str, Any], *before: type, **options: Any) -> type:
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base)(base.__name__, (*before, base), methods | names, **options)


def copied[M: nnx.Module | linen.Module](model: M) -> M:
    """A copy whose modules can be given other classes. What `model` shares with anything, it shares too."""
    if isinstance(model, linen.Module):
        # A rewound scope has the same variables and random streams, and lets their names be declared again.
        clone: Any = model.clone(parent=model.scope and model.scope.rewound())
        private_api.share_identity(clone, model)
        return clone
    copy = nnx.clone(model, variables=False, graph=True)
    pairs = list(zip(nnx.iter_graph(copy, graph=True), nnx.iter_graph(model, graph=True), strict=True))
    # Sharing their variables is not enough: `nnx.split_rngs` would split a key once for each copy.
    streams = {id(new): old for (_, new), (_, old) in pairs if isinstance(old, nnx.Rngs | nnx.RngStream)}
    for (_, node), _ in pairs:
        for name, value in vars(node).items() if isinstance(node, nnx.Pytree) else ():
            if any(id(leaf) in streams for leaf in jax.tree.leaves(value, is_node)):
                vars(node)[name] = jax.tree.map(lambda x: streams.get(id(x), x), value, is_leaf=is_node)
    return copy


@dataclasses.dataclass(frozen=True)
class _Active:
    interceptor: Interceptor
    wraps: bool
    root: tuple[str, ...]


# Part of jit's cache key, so that a trace made under other interceptors is not reused.
_active = jax.make_user_context(())


def intercepted(module: Any, interceptor: Interceptor, *, wraps: bool = False) -> Any:
    """A copy of the Linen module (or class) that sends its method calls, and its submodules', through
    `interceptor(next_fun, args, kwargs, context, path)`.

    The first four are as in `linen.intercept_methods`; `path` is relative to `module`. A wrapper that lifts
    the call goes on with its clone of the module by `next_fun.on(clone)(*args, **kwargs)`.
    """
    if isinstance(module, type):
        return _linen_subclass(module, interceptor, wraps)
    copy = copied(module)
    original: type = type(module)
    object.__setattr__(copy, "__class__", _linen_subclass(original, interceptor, wraps))
    return copy


def intercepting_inside(
    module: linen.Module, interceptor: Interceptor
) -> contextlib.AbstractContextManager[None]:
    """Like `intercepted`, for a block of a bound module's own code. Earlier interceptors go first."""
    return _activated(_Active(interceptor, False, module.path))


@functools.cache
def _linen_subclass(base: type, interceptor: Interceptor, wraps: bool) -> type:
    def intercepting(method: Callable[..., Any], binds: bool) -> Callable[..., Any]:
        @functools.wraps(method)
        def run(self: linen.Module, /, *args: Any, **kwargs: Any) -> Any:
            root = () if binds or self.scope is None else self.path
            with _activated(_Active(interceptor, wraps, root)):
                return method(self, *args, **kwargs)

        return linen.nowrap(run)

    fields = {field.name for field in dataclasses.fields(base)}
    methods = {
        name: intercepting(method, binds=False)
        for name, method in inspect.getmembers_static(base, inspect.isfunction)
        if name == "__call__" or not (name.startswith("_") or name in fields or hasattr(linen.Module, name))
    }
    # `apply(..., method=Model.encode)` passes the overrides above by.
    methods |= {name: intercepting(getattr(base, name), binds=True) for name in ("apply", "init_with_output")}

    class Unchanged:
        """Linen would make the subclass a dataclass anew, and so undo what decorators did to the class."""

        def __init_subclass__(cls, **options: Any) -> None:
            if Unchanged not in cls.__bases__:
                super().__init_subclass__(**options)

    return _same_name_subclass(base, methods, Unchanged)


def watched_by_another() -> str | None:
    """Why a Linen module's parts have to be called, and not just their variables read, if they have."""
    others = any(interceptor is not _dispatch for interceptor in private_api.linen_interceptors())
    return "linen.intercept_methods may change what its parts do" if others else None


@contextlib.contextmanager
def _activated(entry: _Active) -> Iterator[None]:
    active = _active.value
    if entry in active:
        yield
        return
    with (
        _active((*active, entry)),
        contextlib.nullcontext() if active else linen.intercept_methods(_dispatch),
    ):
        yield


@dataclasses.dataclass(frozen=True)
class _Chain:
    """The interceptors that have yet to see a call, and then the method itself."""

    pending: tuple[_Active, ...]
    context: Any
    method: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.pending:
            return self.method(*args, **kwargs)
        first, rest = self.pending[0], dataclasses.replace(self, pending=self.pending[1:])
        return first.interceptor(
            rest, args, kwargs, self.context, self.context.module.path[len(first.root) :]
        )

    def ahead(self) -> list[tuple[Interceptor, tuple[str, ...]]]:
        """The interceptors that have yet to see the call, each with the path that it would be given."""
        return [(entry.interceptor, self.context.module.path[len(entry.root) :]) for entry in self.pending]

    def on(self, module: linen.Module) -> "_Chain":
        method = functools.partial(self.context.orig_method.func, module)
        return _Chain(
            self.pending, dataclasses.replace(self.context, module=module, orig_method=method), method
        )


def _dispatch(
    next_fun: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], context: Any
) -> Any:
    if context.module.scope is None:
        return next_fun(*args, **kwargs)
    path = context.module.path
    above = [entry for entry in _active.value if path[: len(entry.root)] == entry.root]
    call: Callable[..., Any] = _Chain(
        tuple(sorted(above, key=lambda entry: not entry.wraps)), context, context.orig_method
    )
    # Ours may replace the method, so those that the model itself has set, as for LoRA, must go before them.
    for interceptor in reversed(private_api.later_interceptors(next_fun, context)):
        call = functools.partial(_intercept, interceptor, call, context)
    return call(*args, **kwargs)


def _intercept(
    interceptor: Interceptor, call: Callable[..., Any], context: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return interceptor(call, args, kwargs, context)
