"""A `Term` is a value read at an index. Following it back shows the mathematics behind any layout."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from shunter.runtime.jaxpr import constants
from shunter.runtime.jaxpr.graph import Node
from shunter.runtime.jaxpr.indices import Axes, Axis, Index, flattened, leaves, size_of, unflattened

# A cast among these only rounds. One to FP8 or an integer is meant to change the value.
FLOATS = tuple(map(jnp.dtype, ("float16", "bfloat16", "float32", "float64")))
_FEW = 2**12  # The most elements that are worked out to see whether all are equal.
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "max": -math.inf}


class Term(NamedTuple):
    node: Node
    at: tuple[Index, ...]

    @classmethod
    def whole(cls, node: Node) -> "Term":
        return cls(node, tuple(Index.over([Axis(size)]) for size in node.shape))

    @property
    def op(self) -> str:
        return self.node.op

    @property
    def address(self) -> Index:
        return flattened(self.at, self.node.shape)

    @property
    def axes(self) -> list[Axis]:
        """In the order of the node's memory."""
        return [axis for index in self.at for axis in index.strides]

    @property
    def dimensions(self) -> list[list[Axis]]:
        """The axes of each dimension that has any."""
        return [list(index.strides) for index in self.at if index.steps]

    def inputs(self) -> list["Term"]:
        """The operands of an elementwise primitive."""
        return [
            Term(
                node,
                tuple(
                    index if size > 1 else Index() for size, index in zip(node.shape, self.at, strict=False)
                ),
            )
            for node in self.node.inputs
        ]

    def with_index(self, dimension: int, index: Index) -> "Term":
        return Term(self.node, (*self.at[:dimension], index, *self.at[dimension + 1 :]))

    def substituted(self, axes: Axes, by: Index) -> "Term":
        """With `by` in the place of `axes`, which no reshape may have cut."""

        def replaced(index: Index) -> Index:
            rest, new = index.without(axes), by.moved(0, index.stride_of(axes) or 0)
            return Index(rest.offset + new.offset, (*rest.steps, *(step for step in new.steps if step[1])))

        return Term(self.node, tuple(map(replaced, self.at)))


def chain(term: Term, far: bool = False) -> Iterator[Term]:
    """The term, then each that it only rearranges or rounds. `far` follows it into the scopes around."""
    inner: Term | None = term
    while inner is not None:
        yield inner
        outer = inner.node.outer
        inner = Term(outer, inner.at) if outer and far else _inside(inner)


def source(term: Term, far: bool = False) -> Term:
    known, key = term.node.sources, (term.at, far)
    if key not in known:
        *_, known[key] = chain(term, far)
    return known[key]


def same(first: Term, second: Term) -> bool:
    first, second = source(first), source(second)
    return first.node.identity is second.node.identity and all(map(Index.equals, first.at, second.at))


def depends(term: Term, depth: int = 6) -> set[Axis]:
    """The axes that it may vary along."""
    found: list[Axis] = []

    def visit(term: Term, depth: int) -> None:
        term = source(term, far=True)
        if depth and term.op in constants.ELEMENTWISE:
            for operand in term.inputs():
                visit(operand, depth - 1)
        elif term.op == "iota":
            found.extend(term.at[term.node.params["dimension"]].strides)
        else:
            found.extend(term.axes)

    visit(term, depth)
    return set(leaves(found))


def values(term: Term, axes: Axes, limit: int) -> np.ndarray | None:
    """A constant term, with a dimension for each leaf of `axes`. It must not vary along any other."""
    array, wanted = constants.value_of(term.node, limit), leaves(axes)
    if array is None:
        return None
    varying = [index if size > 1 else Index() for size, index in zip(array.shape, term.at, strict=True)]
    if any(axis not in wanted for index in varying for axis in index.strides):
        return None
    grids = dict(zip(wanted, np.indices([axis.size for axis in wanted], sparse=True), strict=True))
    picked = array[
        tuple(i.offset + sum(grids[a] * stride for a, stride in i.strides.items()) for i in varying)
    ]
    return np.broadcast_to(picked, [axis.size for axis in wanted])


def constant(term: Term) -> Any:
    """The number that it is everywhere, as a NumPy scalar, or else None."""
    if not term.node.identity.static or (array := constants.value_of(term.node, _FEW)) is None:
        return None
    if array.size > 1:
        axes = [
            a for size, index in zip(array.shape, term.at, strict=True) if size > 1 for a in index.strides
        ]
        array = values(term, axes, _FEW)
    if array is None or not array.size or jnp.iscomplexobj(array):
        return None
    return array.flat[0] if array.size == 1 or (array == array.flat[0]).all() else None


def _inside(term: Term) -> Term | None:
    node, at, params = term.node, term.at, term.node.params
    match node.op:
        case "sharding_constraint":
            for index, mesh_axes in zip(
                at, [*getattr(params["sharding"], "spec", ()), *[None] * len(at)], strict=False
            ):
                for axis in list(index.strides)[:1]:
                    axis.constraints.append((node, mesh_axes))
        case "convert_element_type":
            old, new = node.inputs[0].dtype, node.dtype
            widens = (
                jnp.issubdtype(old, jnp.integer)
                and jnp.issubdtype(new, jnp.integer)
                and np.can_cast(old, new)
            )
            if not (old == new or widens or (old in FLOATS and new in FLOATS)):
                return None
        case "transpose":
            at = tuple(at[params["permutation"].index(d)] for d in range(len(at)))
        case "broadcast_in_dim":
            kept = zip(node.inputs[0].shape, params["broadcast_dimensions"], strict=True)
            at = tuple(at[d] if size > 1 else Index() for size, d in kept)
        case "reshape" | "squeeze":
            if (node.op == "reshape" and params["dimensions"]) or 0 in node.shape:
                return None
            reshaped = unflattened(term.address, node.inputs[0].shape)
            return None if reshaped is None else Term(node.inputs[0], reshaped)
        case "slice":
            at = tuple(map(Index.moved, at, params["start_indices"], params["strides"] or [1] * len(at)))
        case "dynamic_slice":
            starts = [constant(Term(start, ())) for start in node.inputs[1:]]
            room = [whole - size for whole, size in zip(node.inputs[0].shape, node.shape, strict=True)]
            if any(start is None and most for start, most in zip(starts, room, strict=True)):
                return None
            at = tuple(
                i.moved(min(max(int(s or 0), 0), most)) for i, s, most in zip(at, starts, room, strict=True)
            )
        case "split" | "unstack":
            assert node.step is not None
            number, d = node.step.outputs.index(node), params["axis"]
            if node.op == "split":
                at = term.with_index(d, at[d].moved(int(sum(params["sizes"][:number])))).at
            else:
                at = (*at[:d], Index(number), *at[d:])
        case "rev":
            if any(at[d].steps for d in params["dimensions"]):
                return None
            at = tuple(
                i.moved(node.shape[d] - 1, -1) if d in params["dimensions"] else i for d, i in enumerate(at)
            )
        case "stack":
            d = params["axis"]
            return None if at[d].steps else Term(node.inputs[at[d].offset], (*at[:d], *at[d + 1 :]))
        case "concatenate":
            d, start = params["dimension"], 0
            for piece in node.inputs:
                if start <= at[d].offset and at[d].last < start + piece.shape[d]:
                    return Term(piece, term.with_index(d, at[d].moved(-start)).at)
                start += piece.shape[d]
            return None
        case "tile":
            repeats = zip(at, params["reps"], node.inputs[0].shape, strict=True)
            parts = [unflattened(index, (count, size)) for index, count, size in repeats]
            if not all(parts):
                return None
            at = tuple(part[1] for part in parts if part)
        case "gather":
            picked = gathered(term)
            return picked[0] if picked and not picked[1] else None
        case "scatter":
            return _scattered(term)
        case "select_n":
            which, *cases = term.inputs()
            return None if (chosen := constant(which)) is None else cases[int(chosen)]
        case op if op in _NEUTRAL:
            first, second = term.inputs()
            if constant(second) == _NEUTRAL[op]:
                return first
            return second if op in ("add", "mul", "max") and constant(first) == _NEUTRAL[op] else None
        case op if op not in constants.LABELS:
            return None
    return Term(node.inputs[0], at)


def _scattered(term: Term) -> Term | None:
    """What `x.at[..., start:stop:step].set(new)` holds, if the term is all in `new` or all in `x`."""
    (old, indices, new), numbers = term.node.inputs, term.node.params["dimension_numbers"]
    if len(numbers.scatter_dims_to_operand_dims) != 1 or numbers.operand_batching_dims:
        return None
    (d,), rows = numbers.scatter_dims_to_operand_dims, [Axis(size) for size in indices.shape[:-1]]
    # A strided slice has an index for each row. Any other has one, for a window of rows.
    is_plain = numbers.inserted_window_dims == (d,) * len(rows) and len(rows) <= 1
    places = as_index(Term(indices, (*(Index.over([row]) for row in rows), Index()))) if is_plain else None
    if places is None or places.offset < 0:
        return None
    along = next((e for e in range(len(new.shape)) if e not in numbers.update_window_dims), d)
    count, step, index = new.shape[along], (places.stride_of(rows) or 0) if rows else 1, term.at[d]
    others = [size for e, size in enumerate(new.shape) if e != along]
    if not step or others != [size for e, size in enumerate(old.shape) if e != d]:
        return None
    if (last := places.offset + step * (count - 1)) >= old.shape[d]:
        return None
    in_step = all(stride % step == 0 for stride in index.strides.values())
    if (
        index.last < places.offset
        or index.offset > last
        or (in_step and (index.offset - places.offset) % step)
    ):
        return Term(old, term.at)
    if not in_step or index.offset < places.offset or index.last > last:
        return None
    at = [*term.at[:d], *term.at[d + 1 :]]
    steps = tuple((axis, stride // step) for axis, stride in index.strides.items())
    at.insert(along, Index((index.offset - places.offset) // step, steps))
    return Term(new, tuple(at))


def gathered(term: Term, as_data: int | None = None) -> tuple[Term, dict[int, Term]] | None:
    """What a gather reads, and the indices of those dimensions that data chooses. They are left at 0.

    The indices of the dimension `as_data` count as data even if they are constants.
    """
    (operand, indices), numbers = term.node.inputs, term.node.params["dimension_numbers"]
    batch = [index for d, index in enumerate(term.at) if d not in numbers.offset_dims]
    sliced = (
        d
        for d in range(len(operand.shape))
        if d not in (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    )
    at = dict(zip(sliced, (term.at[d] for d in numbers.offset_dims), strict=True))
    at |= {
        d: batch[b]
        for d, b in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    }
    by_data = {}
    for column, d in enumerate(numbers.start_index_map):
        start, within = Term(indices, (*batch, Index(column))), at.get(d, Index())
        index = None if d == as_data else as_index(start)
        if (
            index is not None
            and index.offset >= 0
            and index.last + term.node.params["slice_sizes"][d] <= operand.shape[d]
        ):
            at[d] = Index(index.offset + within.offset, index.steps + within.steps)
        elif term.node.params["slice_sizes"][d] == 1:
            by_data[d] = start
        else:
            return None
    return Term(operand, tuple(at.get(d, Index()) for d in range(len(operand.shape)))), by_data


def as_index(term: Term) -> Index | None:
    """An integer term as an index, if it is a constant that counts evenly upwards."""
    term = source(term, far=True)
    axes = [axis for axis in term.axes if axis in depends(term)] if term.node.identity.static else []
    found = values(term, axes, 2**22) if size_of(axes) <= 2**22 else None
    if found is None:
        return None
    first = int(found.flat[0])
    strides = [int(found[tuple(int(d == e) for e in range(len(axes)))]) - first for d in range(len(axes))]
    grids: Any = np.indices(found.shape, sparse=True)
    counted = first + sum(grid * stride for grid, stride in zip(grids, strides, strict=True))
    if min(strides, default=0) < 0 or not (found == counted).all():
        return None
    return Index(first, tuple(step for step in zip(axes, strides, strict=True) if step[1]))


def over_dimensions(axes: Axes, sizes: Sequence[int]) -> tuple[Index, ...] | None:
    """Indices for dimensions of these sizes, which `axes` count through exactly once."""
    return unflattened(Index.over(axes), sizes) if size_of(axes) == math.prod(sizes) > 0 else None
