"""Builds a tree again around restored leaves, and keeps what `jax.tree.unflatten` would lose."""

import collections
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from shunter.launch.checkpoints import leaves
from shunter.launch.distributed import ranks
from shunter.launch.errors import UsageError


def rebuilt(like: Any, values: dict[str, Any], where: Path) -> Any:
    """`like` around `values`, which are in its leaves' order, with its NNX ties and its dicts' order."""
    names, taken = iter(values), []
    made: dict[int, tuple[Any, Any, list[str]]] = {}
    tied: set[tuple[str, str]] = set()

    def build(node: Any) -> Any:
        children, structure = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
        if children and children[0] is node:
            taken.append(next(names))
            return values[taken[-1]]
        start = len(taken)
        new = jax.tree.unflatten(structure, [build(child) for child in children])
        if type(node) in (dict, collections.defaultdict):
            for key in node:
                new[key] = new.pop(key)
        if isinstance(node, nnx.Pytree | nnx.Variable):
            # The node is held, so that no other can take its id.
            _, new, first = made.setdefault(id(node), (node, new, taken[start:]))
            tied.update(pair for pair in zip(first, taken[start:], strict=True) if pair[0] != pair[1])
        return new

    tree = build(like)
    if tied:
        differing = (f"{a} and {b}" for a, b in sorted(tied) if not _equal(values[a], values[b]))
        if pair := ranks.first_problem(next(differing, None)):
            raise UsageError(
                f"{where} does not fit the tree: {pair} are tied here, and differ there. "
                "Restore into a model without that tie."
            )
    return tree


def _equal(first: Any, second: Any) -> bool:
    """Whether this rank's shards of two values with one layout have the same bits."""

    def shards(value: Any) -> list[Any]:
        if not isinstance(value, jax.Array):
            return [value]
        return [shard.data for shard in leaves.as_numbers(value).addressable_shards if shard.replica_id == 0]

    if not hasattr(first, "dtype"):
        return repr(first) == repr(second)
    pairs = zip(shards(first), shards(second), strict=True)
    return all(np.asarray(ours).tobytes() == np.asarray(theirs).tobytes() for ours, theirs in pairs)
