"""Makes one call through a transformation of array functions, with the effect of the plain call.

Arrays are traced, every other argument and result stays as it is, and a Flax module's state goes in and out.
"""

import collections
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import jax
from flax import linen, nnx

from shunter.runtime import private_api

_GAP = object()  # Where an array was.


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


@dataclasses.dataclass(frozen=True)
class Lifted:
    """`lifted(fn, *args, **kwargs)` calls `fn` through the transformation, on traced copies of the arguments.

    Tracing sorts the keys of a dict, so their order is put back. It also loses a change to a list or a dict
    that was passed in, so that is refused.
    """

    transform: Transform
    name: str
    bound: int = 1  # The first arguments, which `static_argnums` does not count: a module, or none.

    def __call__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        static, outlines = self._static_positions(len(args) - self.bound), []

        def lifted(*copied_args: Any, **copied_kwargs: Any) -> Any:
            given = _ordered_like((args, kwargs), (copied_args, copied_kwargs))
            tree: Any
            before, tree = jax.tree.flatten(given, is_leaf=is_node)
            result = fn(*given[0], **given[1])
            outline = jax.tree.map(lambda _: _GAP, result, is_leaf=is_node)  # It holds no tracer.
            outlines.append(_ordered_like(result, outline))
            after, new_tree = jax.tree.flatten(given, is_leaf=is_node)
            if tree != new_tree or not all(map(operator.is_, before, after)):
                raise ValueError(
                    f"{self.name} changes a list, a dict or another tree that it was given, and its caller "
                    "would not see that. Change a copy and return it, or keep what changes in a module's "
                    "variable."
                )
            return self.transform.finish(result)

        def on_variables(pure: Callable[..., Any], variables: Any, args: Any, kwargs: Any) -> Any:
            return _call_on_arrays(self, pure, (variables, *args), kwargs, static)

        if not (args and isinstance(args[0], linen.Module) and args[0].scope is not None):
            result = _call_on_arrays(self, lifted, args, kwargs, static)
        elif args[0].is_initializing():
            result = lifted(*args, **kwargs)
        else:
            result = private_api.call_linen_lifted(on_variables, lifted, *args, **kwargs)
        return _ordered_like(outlines[-1], result)

    def _static_positions(self, count: int) -> set[int]:
        positions = self.transform.static_argnums
        if not all(-count <= position < count for position in positions):
            raise ValueError(
                f"`static_argnums` is {positions}, but the call has {count} positional arguments. "
                "A module itself is not counted, and an argument that is not an array is static already."
            )
        return {self.bound + position % count for position in positions}


def _ordered_like(model: Any, tree: Any) -> Any:
    """`tree`, with the keys of each dict in the order that they have in `model`."""

    def is_dict(value: Any) -> bool:
        return type(value) in (dict, collections.defaultdict)

    def ordered(old: Any, new: Any) -> Any:
        if is_dict(old):
            new = new.copy()
            for key in old:
                new[key] = _ordered_like(old[key], new.pop(key))
        return new

    return jax.tree.map(ordered, model, tree, is_leaf=lambda value: is_dict(value) or is_node(value))


def is_node(value: Any) -> bool:
    """Whether NNX keeps its identity, as it does a module's or a variable's."""
    return isinstance(value, nnx.Pytree | nnx.Variable)


@dataclasses.dataclass
class _Arrays:
    """The arrays of a tree, and what is needed to build it again around others."""

    leaves: list[Any]
    tree: Any

    @property
    def values(self) -> list[Any]:
        return [leaf for leaf in self.leaves if isinstance(leaf, jax.Array)]

    def emptied(self) -> "_Arrays":
        """Without its arrays, which as tracers must not outlive their trace."""
        return _Arrays([_GAP if isinstance(x, jax.Array) else x for x in self.leaves], self.tree)

    def rebuilt(self, arrays: Iterator[Any]) -> Any:
        return self.tree.unflatten([next(arrays) if x is _GAP else x for x in self.emptied().leaves])


def _call_on_arrays(
    lifted: Lifted, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], static: set[int]
) -> Any:
    traced = [None if position in static else arg for position, arg in enumerate(args)], list(kwargs.values())
    tree: Any
    leaves, tree = jax.tree.flatten(traced, is_leaf=is_node)
    nodes = [leaf for leaf in leaves if is_node(leaf)]
    graph, state = nnx.split(nodes, graph=True)
    inputs = _Arrays(*jax.tree.flatten(([None if is_node(leaf) else leaf for leaf in leaves], state)))
    results: list[Any] = []

    def flat(*arrays: Any) -> list[Any]:
        plain, state = inputs.rebuilt(iter(arrays))
        before = {path: jax.tree.leaves(value) for path, value in nnx.to_flat_state(state)}
        copies = nnx.merge(graph, state)
        remaining = iter(copies)
        positional, keywords = tree.unflatten(
            [next(remaining) if is_node(leaf) else new for leaf, new in zip(leaves, plain, strict=True)]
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
        outputs = _Arrays(*jax.tree.flatten((result, list(changed.values()))))
        results[:] = outputs.emptied(), list(changed), final_graph
        return outputs.values

    bare = set(map(id, jax.tree.leaves(traced, lambda x: is_node(x) or isinstance(x, Mapping))))
    activations = [id(x) in bare for x in inputs.values]
    arrays = lifted.transform(flat, inputs.values, name=lifted.name, activations=activations)
    outputs, paths, final_graph = results
    result, values = outputs.rebuilt(iter(arrays))
    _write_back(nodes, dict(nnx.to_flat_state(state)), dict(zip(paths, values, strict=True)))
    if final_graph != graph and final_graph != nnx.graphdef(nodes, graph=True):
        raise ValueError(
            f"{lifted.name} changes a module in a way that cannot be traced: it sets a Python attribute or "
            "adds a submodule. Keep what changes in an nnx.Variable, or make the change before the call."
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
