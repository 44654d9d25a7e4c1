"""Index notation. An `Axis` is a loop variable, and an `Index` says which element of a dimension it reaches.

An axis keeps its identity through transposes, broadcasts and slices. A reshape that cuts it splits it in two,
for every index that holds it.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class Axis:
    def __init__(self, size: int, whole: "Axis | None" = None) -> None:
        self.size = size
        self.parts: tuple[Axis, ...] = ()
        # The sharding constraints that it has met, each as its node and the mesh axes. A leading part has
        # those of the whole.
        self.constraints: list[tuple[Any, Any]] = whole.constraints if whole else []

    def split(self, minor: int) -> tuple["Axis", ...]:
        self.parts = Axis(self.size // minor, self), Axis(minor)
        return self.parts


type Axes = Sequence[Axis]  # Counted through as one, the last fastest.


def leaves(axes: Iterable[Axis]) -> list[Axis]:
    """The axes as finely as they have been split so far, without those of size 1."""
    return [
        leaf for axis in axes for leaf in (leaves(axis.parts) if axis.parts else [axis] * (axis.size > 1))
    ]


def size_of(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


class Index(NamedTuple):
    """`offset + sum(axis * stride)`."""

    offset: int = 0
    steps: tuple[tuple[Axis, int], ...] = ()

    @classmethod
    def over(cls, axes: Axes, stride: int = 1, offset: int = 0) -> "Index":
        steps = []
        for axis in reversed(leaves(axes)):
            steps.append((axis, stride))
            stride *= axis.size
        return cls(offset, tuple(reversed(steps)))

    @property
    def strides(self) -> dict[Axis, int]:
        """By leaf, the slowest first."""
        steps = (
            step
            for axis, stride in self.steps
            for step in (Index.over([axis], stride).steps if axis.parts else [(axis, stride)])
        )
        found: dict[Axis, int] = {}
        for axis, stride in steps:
            found[axis] = found.get(axis, 0) + stride
        return found if len(found) < 2 else dict(sorted(found.items(), key=lambda step: -step[1]))

    @property
    def last(self) -> int:
        return self.offset + sum((axis.size - 1) * stride for axis, stride in self.steps)

    def moved(self, offset: int, factor: int = 1) -> "Index":
        """`offset + factor * self`."""
        return Index(
            offset + factor * self.offset, tuple((axis, stride * factor) for axis, stride in self.steps)
        )

    def equals(self, other: "Index") -> bool:
        return self == other or (self.offset == other.offset and self.strides == other.strides)

    def without(self, axes: Iterable[Axis]) -> "Index":
        dropped = leaves(axes)
        return Index(self.offset, tuple(step for step in self.strides.items() if step[0] not in dropped))

    def stride_of(self, axes: Axes) -> int | None:
        """The step from one element to the next as `axes` are counted through, if all steps are equal."""
        strides, wanted = self.strides, leaves(axes)
        unit = strides.get(wanted[-1], 0) if wanted else 0
        even = all(strides.get(axis, 0) == stride for axis, stride in Index.over(wanted, unit).steps)
        return unit if even else None


def flattened(index: Sequence[Index], shape: Sequence[int]) -> Index:
    offset, stride = 0, 1
    steps: list[tuple[Axis, int]] = []
    for one, size in zip(reversed(index), reversed(shape), strict=True):
        moved = one.moved(0, stride)
        offset, steps, stride = offset + moved.offset, [*moved.steps, *steps], stride * size
    return Index(offset, tuple(steps))


def unflattened(flat: Index, shape: Sequence[int]) -> tuple[Index, ...] | None:
    """None if a dimension would wrap round, which no index can say."""
    found = []
    for size in reversed(shape):
        major, minor = [], []
        for axis, stride in flat.strides.items():
            if stride % size == 0:
                major.append((axis, stride // size))
            elif stride * (axis.size - 1) < size:
                minor.append((axis, stride))
            elif size % stride == 0 and axis.size % (size // stride) == 0:
                high, low = axis.split(size // stride)
                major.append((high, 1))
                minor.append((low, stride))
            else:
                return None
        found.append(Index(flat.offset % size, tuple(minor)))
        if found[-1].last >= size:
            return None
        flat = Index(flat.offset // size, tuple(major))
    return tuple(reversed(found))
