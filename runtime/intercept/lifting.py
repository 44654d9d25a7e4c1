"""Makes one call through a transformation of array functions, with the effect of the plain call.

Arrays are traced, every other argument and result stays as it is, and an NNX module's state goes in and out.
"""

import collections
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import jax
from flax import nnx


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


def faithfully(
    through: Callable[[Callable[..., Any]], Any],
    transform: Transform,
    name: str,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """Returns `through(fn)`, which calls `fn` on a traced copy of the arguments.

    Tracing sorts the keys of a dict, so their order is put back. It also loses a change to a list or a dict
    that was passed in, so that is refused.
    """
    results = []

    def on_copies(*copied_args: Any, **copied_kwargs: Any) -> Any:
        given = _ordered_like((tuple(args), kwargs), (copied_args, copied_kwargs))
        tree: Any
        before, tree = jax.tree.flatten(given, is_leaf=_is_node)
        results.append(fn(*given[0], **given[1]))
        after, new_tree = jax.tree.flatten(given, is_leaf=_is_node)
        if tree != new_tree or not all(map(operator.is_, before, after)):
            raise ValueError(
                f"{name} changes a list, a dict or another tree that it was given, and its caller would not "
                "see that. Change a copy and return it, or keep what changes in a module's variable."
            )
        return transform.finish(results[-1])

    result = through(on_copies)
    return _ordered_like(results[-1], result)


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

    return jax.tree.map(ordered, model, tree, is_leaf=lambda value: is_dict(value) or _is_node(value))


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


def call_on_arrays(
    transform: Transform,
    name: str,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    static: set[int],
) -> Any:
    traced = [None if position in static else arg for position, arg in enumerate(args)], kwargs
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
