"""The insides of Flax's transformations."""

import functools
import inspect
from typing import Any


def call_linen_lifted(transform: Any, fn: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `fn(module, *args, **kwargs)` as `transform(pure, variables, args, kwargs)`.

    `pure(variables, *args, **kwargs)` returns `fn`'s result and the Linen module's mutable variables.
    """
    from flax.core import lift
    from flax.linen import transforms

    def on_scopes(core_fn: Any, scopes: Any, /, *args: Any, **kwargs: Any) -> Any:
        def packed(make_scopes: Any, repack: Any, *variables: Any) -> Any:
            def pure(variables: Any, /, *args: Any, **kwargs: Any) -> Any:
                scopes = make_scopes(*variables)
                return core_fn(scopes, *args, **kwargs), repack(scopes)

            return transform(pure, variables, args, kwargs)

        return lift.pack(packed, (True,), (True,), (True,))(scopes)

    return transforms.decorator_lift_transform(lambda core_fn: functools.partial(on_scopes, core_fn), fn)(
        module, *args, **kwargs
    )


def later_interceptors(next_fun: Any, context: Any) -> list[Any]:
    """Those that lie between a Linen interceptor and the method, from the outermost."""
    if next_fun is context.orig_method:
        return []
    held = inspect.getclosurevars(next_fun).nonlocals
    return [held["interceptor"], *later_interceptors(held["fun"], context)]


def linen_interceptors() -> list[Any]:
    """Those that `linen.intercept_methods` has in place on this thread."""
    from flax.linen import module

    return list(module._global_interceptor_stack)


def share_identity(copy: Any, module: Any) -> None:
    """Makes Linen take two modules for one, so that a model which is given both ties their variables."""
    object.__setattr__(copy, "_id", module._id)


def jax_stage_of(stage: Any) -> Any:
    """The `jax.stages` object inside one of `nnx.jit`'s. Anything else comes back as it is."""
    return getattr(stage, "_inner_obj", stage) if type(stage).__module__.startswith("flax.") else stage
