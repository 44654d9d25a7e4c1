"""Copies of bound Linen modules, which can be called without changing the running model's variables."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import flax.core
import jax
import jax.numpy as jnp
from flax import linen, traverse_util

from shunter.runtime.intercept.paths import joined


def is_module(x: Any) -> bool:
    return isinstance(x, linen.Module)


def settings(module: linen.Module) -> dict[str, Any]:
    fields = (field.name for field in dataclasses.fields(module) if field.init)
    return {name: getattr(module, name) for name in fields if name not in ("parent", "name")}


def bound_in(tree: Any) -> Iterator[linen.Module]:
    """The bound modules in a tree, and those that they were given as fields."""
    for leaf in jax.tree.leaves(tree, is_module):
        if is_module(leaf) and leaf.scope is not None:
            yield leaf
            yield from bound_in(settings(leaf))


def floats(variables: Any, path: tuple[str, ...] = ()) -> dict[str, jax.Array]:
    """The parameters of the module at `path`, by their own paths, and out of their metadata boxes."""
    flat = traverse_util.flatten_dict(linen.meta.unbox(variables.get("params", {})))
    return {
        joined(path + at): x
        for at, x in flat.items()
        if jnp.issubdtype(getattr(x, "dtype", int), jnp.floating)
    }


def replaced(variables: Any, parameters: dict[str, jax.Array], path: tuple[str, ...] = ()) -> dict[str, Any]:
    """A copy of the variables, which a call may then change, with `parameters` in their places."""
    flat = traverse_util.flatten_dict(variables)
    for at, x in flat.items():
        if at[0] == "params" and (name := joined(path + at[1:])) in parameters:
            flat[at] = linen.meta.replace_boxed(x, parameters[name])
    return traverse_util.unflatten_dict(flat)


def rebound(tree: Any, parameters: dict[str, jax.Array]) -> Any:
    """`tree`, with each module of `bound_in` bound to a copy of its variables, at the path that it had."""

    def copy(module: Any) -> Any:
        if not is_module(module) or (old := module.scope) is None:
            return module
        variables = replaced(module.variables, parameters, module.path)
        rngs = {name: jax.random.key(i) for i, name in enumerate(old.rngs)}
        scope = flax.core.Scope(variables, rngs, mutable=old.mutable, path=module.path, flags=old.flags)
        given = {name: value for name, value in settings(module).items() if any(bound_in(value))}
        return module.clone(parent=scope, **rebound(given, parameters))

    return jax.tree.map(copy, tree, is_leaf=is_module)
