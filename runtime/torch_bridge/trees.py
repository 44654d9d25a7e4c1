"""Flattens trees as JAX does, but keeps each dict's order, on which torch code may rely."""

from typing import Any

import jax


class _InOrder(dict[Any, Any]):
    """Stands in for a dict while it is flattened, and is built again as a plain one."""


def _in_order(tree: Any) -> Any:
    def marked(node: Any) -> Any:
        return _InOrder(zip(node, map(_in_order, node.values()), strict=True)) if _is_dict(node) else node

    return jax.tree.map(marked, tree, is_leaf=_is_dict)


def _is_dict(node: Any) -> bool:
    return type(node) is dict


def _as_plain_dict(keys: Any, values: Any) -> Any:
    return dict(zip(keys, values, strict=True))


def flatten(tree: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(_in_order(tree))


def paths(structure: Any) -> list[Any]:
    tree = structure.unflatten(range(structure.num_leaves))
    return [path for path, _ in jax.tree.leaves_with_path(_in_order(tree))]


jax.tree_util.register_pytree_with_keys(
    _InOrder,
    lambda node: ([(jax.tree_util.DictKey(key), value) for key, value in node.items()], tuple(node)),
    _as_plain_dict,
    lambda node: (node.values(), tuple(node)),
)
