"""Which mesh axes split which dimensions of a call, and the shards that follow."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from shunter.runtime.sharding.rules import ANY, ELLIPSIS, Dims, Shape, is_leading, spoken

Axes = tuple[str, ...]
Spec = tuple[Axes, ...]  # The mesh axes of each dimension of one array.

# What `options(axes=)` calls the dimensions that a rule names otherwise.
_ALIASES = {f"{ELLIPSIS}0": "batch", f"{ELLIPSIS}1": "length", "q_length": "length", "kv_length": "length"}


def to_spec(spec: Iterable[str | Axes | None], ndim: int) -> Spec:
    entries = [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in spec]
    return (*entries, *[()] * (ndim - len(entries)))


def to_partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in spec))


def named_spec(dims: Dims, axes: Mapping[str, Axes]) -> Spec:
    return tuple(axes.get(dim, axes.get(_ALIASES.get(dim, ""), ())) for dim in dims.names)


@dataclasses.dataclass(frozen=True)
class Layout:
    """`axes` lists only the dimensions that are split.

    An array may be smaller along a dimension than the call is: of size 1 if it broadcasts, or a divisor if
    its entries are shared by groups. With fewer entries than there are shards it arrives whole, and each
    device takes the one entry that its shard needs.
    """

    axes: tuple[tuple[str, Axes], ...] = ()
    mesh: tuple[tuple[str, int], ...] = ()
    gathered: tuple[str, ...] = ()  # For each dimension that arrives split and is made whole, why.

    def of(self, dim: str) -> Axes:
        return dict(self.axes).get(dim, ())

    def count(self, axes: Iterable[str]) -> int:
        return math.prod(dict(self.mesh)[axis] for axis in axes)

    def used(self, dims: Iterable[str] | None = None) -> Axes:
        """The mesh axes that split any of `dims`, or any dimension at all."""
        chosen = [axes for dim, axes in self.axes if dims is None or dim in dims]
        return tuple(dict.fromkeys(itertools.chain(*chosen)))

    def spec(self, dims: Dims) -> Spec:
        return tuple(self.of(dim) if size % self.count(self.of(dim)) == 0 else () for dim, size in dims)

    def absent(self, dims: Dims) -> Axes:
        """The mesh axes that split the call and not this array."""
        own = set(itertools.chain(*self.spec(dims)))
        return tuple(axis for axis in self.used() if axis not in own)

    def shard(self, dims: Dims) -> Shape:
        """What a backend sees."""
        sizes = [-(-size // self.count(self.of(dim))) for dim, size in dims]
        return Shape(tuple(sizes), dims.shape.dtype)

    def take(self, dims: Dims, array: jax.Array) -> jax.Array:
        """From what arrives under `spec` to what a backend sees."""
        for position, index in self._shared_entries(dims):
            array = jax.lax.dynamic_slice_in_dim(array, index, 1, position)
        return array

    def put_back(self, dims: Dims, gradient: jax.Array) -> jax.Array:
        """The transpose of `take`."""
        for position, index in self._shared_entries(dims):
            shape = list(gradient.shape)
            shape[position] = dims.shape.shape[position]
            zeros = jnp.zeros(shape, gradient.dtype)
            gradient = jax.lax.dynamic_update_slice_in_dim(zeros, gradient, index, position)
        return gradient

    def _shared_entries(self, dims: Dims) -> Iterator[tuple[int, jax.Array]]:
        for position, (dim, size) in enumerate(dims):
            shards = self.count(self.of(dim))
            if 1 < size < shards:
                yield position, jax.lax.axis_index(self.of(dim)) // (shards // size)


@dataclasses.dataclass(frozen=True)
class InputSharding:
    """How the arrays of a call are split before it: the operands first, then any others that are known."""

    dims: tuple[Dims, ...]
    specs: tuple[Spec, ...]
    mesh: tuple[tuple[str, int], ...]
    operands: int
    note: str | None = None

    def layout(self, split: frozenset[str], own: frozenset[str] = frozenset()) -> Layout:
        """Keeps what it can of the arrays' splits. The earlier array wins a mesh axis that two ask for.

        `split` are the dimensions that the rule lets be split, and `own` those that the backend adds.
        """
        sizes = dict(self.mesh)
        given: dict[str, Axes] = {}
        gathered: dict[str, str] = {}
        for number, (dims, spec) in enumerate(zip(self.dims, self.specs, strict=True)):
            for (dim, _), wanted in zip(dims, spec, strict=True):
                if dim in given or not wanted:
                    continue
                taken = {a for other, axes in given.items() if self._compete(dim, other, own) for a in axes}
                free = tuple(axis for axis in wanted if axis not in taken)
                allowed = dim != ANY and (is_leading(dim) or dim in split or dim in own)
                kept = self._dividing(dim, free) if allowed else ()
                if kept:
                    given[dim] = kept
                lost = [axis for axis in free[len(kept) :] if sizes[axis] > 1]
                if lost and number < self.operands:
                    why = (
                        f"{math.prod(sizes[axis] for axis in free)} shards do not fit its sizes "
                        + " and ".join(map(str, self._sizes(dim)))
                        if allowed
                        else "the kernel needs it whole"
                    )
                    what = f"dimension {spoken(dim)} of operand {number}"
                    gathered.setdefault(dim, f"{what} is gathered over {', '.join(lost)}: {why}")
        return Layout(tuple(given.items()), self.mesh, tuple(gathered.values()))

    def _compete(self, dim: str, other: str, own: frozenset[str]) -> bool:
        """A backend with its own collectives may split two dimensions over one axis, as a ring does."""
        if dim not in own or other not in own:
            return True
        return any({dim, other} <= {name for name, size in dims if size > 1} for dims in self.dims)

    def _sizes(self, dim: str) -> list[int]:
        return sorted({size for dims in self.dims for name, size in dims if name == dim}, reverse=True)

    def _dividing(self, dim: str, axes: Axes) -> Axes:
        full, *smaller = self._sizes(dim)
        while axes:
            shards = math.prod(dict(self.mesh)[axis] for axis in axes)
            if full % shards == 0 and all(size % shards == 0 or shards % size == 0 for size in smaller):
                break
            axes = axes[:-1]
        return axes


def possible_input_shardings(
    operands: Sequence[Dims], split: frozenset[str], devices: int
) -> Iterator[InputSharding]:
    """Every way to share the splittable dimensions among some of `devices`, the unsplit call first."""
    names = list(dict.fromkeys(d for dims in operands for d in dims.names if is_leading(d) or d in split))

    def shares(count: int, left: int) -> Iterator[tuple[int, ...]]:
        if not count:
            yield ()
            return
        for share in (n for n in range(1, left + 1) if left % n == 0):
            yield from ((share, *rest) for rest in shares(count - 1, left // share))

    for counts in shares(len(names), devices):
        mesh = {dim: count for dim, count in zip(names, counts, strict=True) if count > 1}
        specs = tuple(tuple((dim,) if dim in mesh else () for dim in dims.names) for dims in operands)
        yield InputSharding(tuple(operands), specs, tuple(mesh.items()), len(operands))
