"""What a call promises to return, and the check of what it did return."""

import collections
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shunter.runtime.host import values
from shunter.runtime.host.values import Shape


def promised(result_shapes: Any, who: str) -> tuple[Any, tuple[Shape, ...]]:
    """The structure and the leaves of `result_shapes`."""
    leaves, structure = jax.tree.flatten(result_shapes)
    for leaf in leaves:
        if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
            raise TypeError(
                f"result_shapes of {who} holds {leaf!r}. Give a jax.ShapeDtypeStruct for each result."
            )
        if not values.is_key(leaf.dtype) and jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
            raise ValueError(f"result_shapes of {who} asks for {leaf.dtype}, which needs jax_enable_x64.")
    return structure, tuple(Shape(leaf.shape, leaf.dtype) for leaf in leaves)


def check_structure(who: str, found: Any, wanted: Any) -> None:
    """Raises unless the leaves pair up. A list or a tuple may stand for anything whose order is declared."""
    if found == wanted:
        return
    names = [[path for path in _paths(s) if path.strip("[]0123456789")] for s in (found, wanted)]
    # JAX sorts a dict's keys, so their order is not the one in which they were written.
    has_keys = (_has_a_dict(found) or _has_a_dict(wanted)) and wanted.num_leaves > 1
    if found.num_leaves != wanted.num_leaves or ((all(names) or has_keys) and names[0] != names[1]):
        raise ValueError(f"{who} returned {found}, and result_shapes is {wanted}. Make them alike.")


@dataclasses.dataclass
class Results:
    who: str
    structure: Any
    shapes: tuple[Shape, ...]

    def __post_init__(self) -> None:
        self.wires = [values.wire_shape(shape) for shape in self.shapes]
        self._on_host = [
            (w.shape, values.host_dtype(s.dtype)) for w, s in zip(self.wires, self.shapes, strict=True)
        ]
        self._narrows = not jax.config.jax_enable_x64

    def empty(self) -> list[np.ndarray]:
        return [np.empty(shape, dtype) for shape, dtype in self._on_host]

    def spoilt(self) -> list[np.ndarray]:
        """Stand-ins for the results of a call that failed and cannot stop."""
        return [
            np.full(shape, np.nan if jnp.issubdtype(d, jnp.inexact) else 0, d) for shape, d in self._on_host
        ]

    def checked(self, returned: Any) -> list[np.ndarray]:
        """C-contiguous wires."""
        leaves, structure = jax.tree.flatten(returned)
        check_structure(self.who, structure, self.structure)
        for i, (leaf, (shape, dtype)) in enumerate(zip(leaves, self._on_host, strict=True)):
            if not (type(leaf) is np.ndarray and leaf.shape == shape and leaf.dtype == dtype):
                leaf = self._converted(i, leaf)
            leaves[i] = leaf if leaf.flags.c_contiguous else np.ascontiguousarray(leaf)
        return leaves

    def _converted(self, number: int, leaf: Any) -> np.ndarray:
        wanted = self.shapes[number]
        is_key = isinstance(leaf, jax.Array) and values.is_key(leaf.dtype)
        found = leaf if is_key else np.asarray(leaf)
        dtype = _NARROWED.get(found.dtype, found.dtype) if self._narrows else found.dtype
        name = f"result{_paths(self.structure)[number]}"
        if found.shape != wanted.shape or dtype != wanted.dtype:
            raise (ValueError if found.shape != wanted.shape else TypeError)(
                f"{self.who} returned {values.describe(found)} as its {name}, and result_shapes promises "
                f"{values.describe(wanted)}."
            )
        if is_key:
            return np.asarray(jax.random.key_data(found))
        narrow = found.astype(dtype, copy=False)
        if narrow is not found and dtype.kind in "iu" and not np.array_equal(narrow, found):
            raise OverflowError(
                f"{self.who} returned {found.dtype} values as its {name} that {dtype} cannot hold."
            )
        return narrow


_NARROWED = {
    np.dtype(wide): np.dtype(narrow)
    for wide, narrow in (("f8", "f4"), ("i8", "i4"), ("u8", "u4"), ("c16", "c8"))
}


def _has_a_dict(structure: Any) -> bool:
    kind, _ = structure.node_data() or (None, None)
    return kind in (dict, collections.defaultdict) or any(map(_has_a_dict, structure.children()))


def _paths(structure: Any) -> list[str]:
    tree = structure.unflatten(range(structure.num_leaves))
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
