"""Brings the array behind a term to the layout that an op takes, and the op's result back."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from shunter.runtime.jaxpr.graph import Node
from shunter.runtime.jaxpr.indices import Axes, Axis, leaves, size_of
from shunter.runtime.jaxpr.terms import Term, chain

# What a user has said of a value holds only while that value is still made.
CONSTRAINTS = ("name", "sharding_constraint", "reshard")


@dataclasses.dataclass(eq=False)
class Operand:
    """A term as an array with one dimension for each group of axes. It is read at 0 along any other axis."""

    term: Term
    groups: Sequence[Axes]
    sparse: bool = False  # Whether a group that the term lacks has size 1, and is not broadcast.

    @classmethod
    def of(cls, term: Term, *groups: Axes, sparse: bool = False, deepest: bool = False) -> "Operand | None":
        """Takes the term where it is smallest, or with `deepest` where it was first made."""
        wanted, usable = set(leaves(axis for group in groups for axis in group)), []
        for inner in chain(term):
            usable.append(inner)
            if inner.op in CONSTRAINTS:
                break
        wanted = set(leaves(wanted))
        found = [operand for inner in usable if (operand := cls(inner, groups, sparse))._slices() is not None]
        if deepest:
            return found[-1] if found else None
        return min(
            found, key=lambda x: (len(set(x.term.axes) - wanted), x.term.node.dtype.itemsize), default=None
        )

    @property
    def dtype(self) -> Any:
        return self.term.node.dtype

    def _slices(self) -> list[tuple[list[Axis], int, int]] | None:
        """For each dimension its axes, start and stride. None unless a slice can take them."""
        wanted, found = leaves(axis for group in self.groups for axis in group), []
        for index in self.term.at:
            axes = [axis for axis in index.strides if axis in wanted]
            if (stride := index.stride_of(axes)) is None:
                return None
            found.append((axes, index.offset, stride or 1))
        taken = [axis for axes, *_ in found for axis in axes]
        return found if len(set(taken)) == len(taken) else None

    def read(self, array: Any, constraints: Collection[Node] = ()) -> jax.Array:
        """`constraints` are sharding constraints on values that are no longer made, which it takes over."""
        slices = self._slices()
        assert slices is not None
        starts, strides = ([one[i] for one in slices] for i in (1, 2))
        ends = [start + (size_of(axes) - 1) * stride + 1 for axes, start, stride in slices]
        array = jnp.asarray(array, self.dtype)
        if tuple(ends) != array.shape or any(starts) or any(stride > 1 for stride in strides):  # type: ignore[operator]
            array = lax.slice(array, starts, ends, strides)  # type: ignore[arg-type]
        have = [axis for axes, *_ in slices for axis in axes]
        groups = [group if not self.sparse or set(leaves(group)) & set(have) else () for group in self.groups]
        return _constrained(rearranged(array, have, groups), groups, constraints)


def rearranged(array: jax.Array, have: Axes, groups: Sequence[Axes]) -> jax.Array:
    """From an array whose elements are in the order of `have`. It is broadcast along any other axis."""
    have, wanted = leaves(have), leaves(axis for group in groups for axis in group)
    if have != wanted:
        order = [axis for axis in wanted if axis in have]
        array = array.reshape([axis.size for axis in have]).transpose([have.index(axis) for axis in order])
        if order != wanted:
            array = jnp.expand_dims(array, [d for d, axis in enumerate(wanted) if axis not in have])
            array = jnp.broadcast_to(array, [axis.size for axis in wanted])
    return array.reshape([size_of(group) for group in groups])


def restored(array: jax.Array, groups: Sequence[Axes], like: Term) -> jax.Array:
    """An op's result, with a dimension for each group, as the value that the term `like` reads whole."""
    have = [axis for group in groups for axis in group]
    return typed_as(rearranged(array, have, [list(index.strides) for index in like.at]), like.node)


def written(whole: jax.Array, array: jax.Array, groups: Sequence[Axes], like: Term) -> jax.Array:
    """As `restored`, for a term that reads only part of the value `whole`."""
    axes = leaves(axis for group in groups for axis in group)
    counts = dict(zip(axes, jnp.indices([axis.size for axis in axes], sparse=True), strict=True))
    at = tuple(x.offset + sum(counts[axis] * stride for axis, stride in x.strides.items()) for x in like.at)
    sharding = jax.typeof(whole).sharding
    return whole.at[at].set(
        array.reshape([axis.size for axis in axes]),
        out_sharding=sharding if sharding.mesh.explicit_axes else None,
    )


def typed_as(array: jax.Array, node: Node) -> jax.Array:
    array, wanted = array.astype(node.dtype), node.aval
    if jax.typeof(array).sharding.spec != wanted.sharding.spec:
        array = jax.reshard(array, wanted.sharding)
    missing = wanted.manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying
    return lax.pcast(array, tuple(missing), to="varying") if missing else array


def _constrained(array: jax.Array, groups: Sequence[Axes], constraints: Collection[Node]) -> jax.Array:
    for node in constraints:
        met = [dict(axes[0].constraints) if (axes := leaves(group)) else {} for group in groups]
        sharding, spec = (
            node.params["sharding"],
            [found.get(node, PartitionSpec.UNCONSTRAINED) for found in met],
        )
        if isinstance(sharding, NamedSharding) and any(node in found for found in met):
            array = lax.with_sharding_constraint(array, NamedSharding(sharding.mesh, PartitionSpec(*spec)))
    return array
