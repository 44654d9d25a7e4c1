"""Lays devices out as a mesh, with the axes that talk most innermost, and finds the mesh of a call."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh

from shunter.runtime import private_api
from shunter.runtime.sharding.axes import PIPELINE, STANDING_AXES, with_own_axes


def mesh(
    *,
    axis_types: AxisType | Mapping[str, AxisType] = AxisType.Auto,
    devices: Sequence[Any] | None = None,
    **sizes: int,
) -> Mesh:
    """Makes a `jax.sharding.Mesh` over every device of the job, and does not set it.

    The axes are `pipeline` if it is given, `data`, `fsdp`, `expert` if it is given, any of your own,
    `context` and `tensor`, in that order whatever the order of the arguments. The later an axis, the closer
    its devices, so `tensor` is the last to leave a node.

    Args:
        axis_types: One type for all axes, or `{name: type}`, where those left out are Auto.
        devices: The devices to use, by default `jax.devices()`.
        **sizes: The size of each axis. One may be -1, for what is left. With none, it is `data=-1`.

    Raises:
        ValueError: The sizes do not fit the devices. The message is one line.
    """
    devices = list(jax.devices() if devices is None else np.asarray(devices).flat)
    sizes = _fit(sizes or {"data": -1}, len(devices))
    names = tuple(name for name in with_own_axes(sizes) if name in sizes or name in STANDING_AXES)
    names = tuple(sorted(names, key=lambda name: name != PIPELINE))
    shape = [sizes.get(name, 1) for name in names]
    return Mesh(_arrange(devices, shape), names, axis_types=_types(axis_types, names))


def mesh_of(arrays: Sequence[jax.Array]) -> AbstractMesh:
    """The mesh that is set, or else that of an operand, or else that of `with mesh:`. It may be empty."""
    if not (mesh := jax.sharding.get_abstract_mesh()).empty:
        return mesh
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    return next((mesh for mesh in meshes if not mesh.empty), private_api.legacy_mesh().abstract_mesh)


def mesh_to_map_over(mesh: AbstractMesh) -> Mesh | AbstractMesh:
    """For a `shard_map` under `mesh`. Under `with mesh:` no array need be on it, so only that has devices."""
    legacy = private_api.legacy_mesh()
    return legacy if legacy.abstract_mesh == mesh else jax.sharding.get_abstract_mesh()


def _fit(sizes: Mapping[str, int], count: int) -> dict[str, int]:
    asked = ",".join(f"{name}={size}" for name, size in sizes.items())
    for name, size in sizes.items():
        if not isinstance(size, Integral) or (size < 1 and size != -1):
            raise ValueError(f"Mesh axis {name}={size!r} is not a size. Give a positive integer, or -1.")
    free = [name for name, size in sizes.items() if size == -1]
    if len(free) > 1:
        raise ValueError(f"The mesh {asked} has more than one -1. Give sizes to all axes but one.")
    fixed = math.prod(size for size in sizes.values() if size != -1)
    if count == 0 or count % fixed or (not free and fixed != count):
        needed = f"a multiple of {fixed}" if free else fixed
        fix = f"Choose sizes that multiply to {count}"
        if fixed > count:
            fix += f", or start more ranks with `shunter launch -n {fixed}`"
        elif not free:
            fix += ", or give one axis -1"
        there = "there is 1" if count == 1 else f"there are {count}"
        raise ValueError(f"The mesh {asked} needs {needed} device{'s' * (needed != 1)}, and {there}. {fix}.")
    return {name: count // fixed if size == -1 else int(size) for name, size in sizes.items()}


def _types(types: AxisType | Mapping[str, AxisType], names: Sequence[str]) -> tuple[AxisType, ...]:
    if isinstance(types, AxisType):
        return (types,) * len(names)
    if not isinstance(types, Mapping) or not set(types) <= set(names):
        raise ValueError(
            f"axis_types={types!r} does not fit the axes {', '.join(names)}. "
            "Give one AxisType, or a dict from some of those names to their types."
        )
    return tuple(types.get(name, AxisType.Auto) for name in names)


def _island(device: Any) -> int:
    """The group of devices with fast links that this one is in: a GPU node, or a TPU slice."""
    return getattr(device, "slice_index", 0)


def _arrange(devices: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    if devices[0].platform == "tpu":
        return _arrange_on_torus(devices, shape)
    # A scheduler may deal ranks out to the nodes in turn, so the rank's number alone is not enough.
    ordered = sorted(devices, key=lambda device: (_island(device), device.process_index, device.id))
    return np.array(ordered).reshape(shape)


def _arrange_on_torus(devices: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    slices = len({_island(device) for device in devices})
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    across, within = [], []
    for size in shape:
        across.append(math.gcd(size, slices))
        within.append(size // across[-1])
        slices //= across[-1]
    return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
