"""The mesh and the axes in force, and shardings in their terms."""

import contextlib
from typing import Any

import jax
from jax._src import config, core, sharding_impls
from jax._src import mesh as jax_mesh


def legacy_mesh() -> jax.sharding.Mesh:
    """The mesh of `with mesh:`, which may be empty."""
    return jax_mesh.thread_resources.env.physical_mesh


def concrete_mesh() -> jax.sharding.Mesh:
    """The mesh of `jax.set_mesh`, which may be empty."""
    return jax_mesh.get_concrete_mesh()


@contextlib.contextmanager
def no_mesh() -> Any:
    with (
        sharding_impls._internal_use_concrete_mesh(jax_mesh.empty_concrete_mesh),
        jax_mesh.use_abstract_mesh(jax_mesh.empty_abstract_mesh),
    ):
        yield


def varying_axes_unchecked() -> contextlib.AbstractContextManager[Any]:
    """Traces the block as `shard_map(check_vma=False)` would."""
    return config._check_vma(False)


def vmapped_mesh_axes(axis_data: Any = None) -> tuple[str, ...]:
    """The mesh axes that split the dimension of one `vmap`, given to its rule, or of all that are open."""
    if axis_data is not None:
        return tuple(axis_data._ema or axis_data.spmd_name or ())
    names = core.get_axis_env()
    return tuple(sorted(names.spmd_axis_names | names.explicit_mesh_axis_names, key=str))  # type: ignore[arg-type]


def partition_spec_of(sharding: Any, mesh: jax.sharding.Mesh) -> jax.sharding.PartitionSpec | None:
    """A sharding that the compiler chose, in the axes of `mesh`. None if they cannot express it."""
    try:
        return sharding_impls.parse_flatten_op_sharding(sharding._hlo_sharding, mesh)[0]
    except (AssertionError, KeyError, NotImplementedError, StopIteration, ValueError):
        return None
