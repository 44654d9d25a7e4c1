"""The one table of mesh axes. It imports no JAX, so that the command line can read it."""

from collections.abc import Iterable

# Each axis, and the dimensions of the ops that it splits. The later an axis, the closer its devices.
MESH_AXES = {
    "data": ("batch",),
    "fsdp": ("batch",),
    "context": ("length",),
    "tensor": ("heads", "hidden", "vocab"),
}
BATCH_AXES = tuple(axis for axis, dimensions in MESH_AXES.items() if "batch" in dimensions)


def with_own_axes(names: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """The table, with those of `names` that it lacks.

    Such an axis splits the batch, after the table's own. Rows are independent in every op, so no device then
    repeats another's work, and a batch that arrives whole along that axis is cut with no communication.
    """
    return (
        dict.fromkeys((*BATCH_AXES, *(name for name in names if name not in MESH_AXES)), ("batch",))
        | MESH_AXES
    )


def op_axes(names: Iterable[str] = MESH_AXES) -> dict[str, tuple[str, ...]]:
    """Which of these mesh axes split each dimension of the ops, as `shunter.options(axes=)` takes them."""
    names = tuple(names)
    table = with_own_axes(names)
    return {
        dimension: tuple(axis for axis in table if axis in names and dimension in table[axis])
        for dimensions in MESH_AXES.values()
        for dimension in dimensions
    }
