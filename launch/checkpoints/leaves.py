"""A tree as named leaves, and those leaves in Orbax. A name says nothing of the mesh or the containers."""

import logging
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx
from jax.extend.core.primitives import convert_element_type_p

from shunter.launch.errors import UsageError
from shunter.runtime import private_api
from shunter.runtime.memory import pinned_pool

_TIMEOUT_SECONDS = 4 * 3600
_BYTES_AT_ONCE = 4 * 10**9
_SIMPLE = (bool, int, float, str)
_STORED_DTYPES = (np.number, np.bool_, jax.dtypes.prng_key)

# Orbax logs a failed save's traceback as well as raising it. The caller gets the exception.
logging.getLogger("absl").addFilter(lambda record: "background save thread, directory" not in str(record.msg))


def named(tree: Any) -> dict[str, Any]:
    """Returns the leaves, in order, by their dotted paths. An NNX variable counts as its value."""
    leaves: dict[str, Any] = {}
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, nnx.Variable)):
        for inner, leaf in jax.tree.leaves_with_path(node):
            name = jax.tree_util.keystr((*path, *inner[1:]), simple=True, separator=".") or "value"
            if name in leaves:
                raise UsageError(
                    f"Two leaves of the tree are both at {name!r}. Rename a key that holds a dot."
                )
            if not hasattr(leaf, "dtype") and not isinstance(leaf, _SIMPLE):
                raise UsageError(
                    f"Cannot store {name}, a {type(leaf).__name__}: a checkpoint holds no pickle. "
                    "Give arrays, numbers and strings."
                )
            leaves[name] = leaf
    return leaves


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def as_numbers(array: Any) -> Any:
    return jax.random.key_data(array) if _is_key(array) else array


def describe(leaf: Any) -> dict[str, Any]:
    if not hasattr(leaf, "dtype"):
        return {"value": leaf}
    weak = {"weak": True} if getattr(leaf, "weak_type", False) else {}
    return {"shape": list(leaf.shape), "dtype": str(leaf.dtype), **weak}


def require_values(leaves: dict[str, Any]) -> None:
    """Raises for a leaf that has a dtype and is still no array of numbers, which Orbax finds too late."""
    for name, leaf in leaves.items():
        if not hasattr(leaf, "dtype"):
            continue
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
            raise UsageError(f"Cannot store {name}, a {type(leaf).__name__}. Give its values, as an array.")
        if not any(jax.dtypes.issubdtype(leaf.dtype, kind) for kind in _STORED_DTYPES):
            raise UsageError(
                f"Cannot store {name}, an array of {leaf.dtype}. Give numbers, or a list of Python strings."
            )


def _in_orbax(description: dict[str, Any]) -> bool:
    """It refuses empty arrays, and a rank's own have an offset in that rank's file."""
    return "shape" in description and 0 not in description["shape"] and "offset" not in description


def check(saved: dict[str, dict[str, Any]], wanted: dict[str, Any], partial: bool, where: Path) -> None:
    def shown(description: dict[str, Any]) -> str:
        return f"{description['dtype']}{description['shape']}" if "shape" in description else "a plain value"

    problems = [f"{name} is not in it" for name in wanted if name not in saved]
    problems += [f"it also has {name}" for name in saved if name not in wanted and not partial]
    for name in (name for name in wanted if name in saved):
        there, here = saved[name], describe(wanted[name])
        # A counter that starts as a Python number is an array after the first step.
        if shown(there) != shown(here) and not ("value" in here and not there.get("shape")):
            problems.append(f"{name} is {shown(there)} there, and {shown(here)} here")
    if problems:
        more = f"; and {len(problems) - 3} more" * (len(problems) > 3)
        raise UsageError(
            f"{where} does not fit the tree: {'; '.join(problems[:3])}{more}. "
            "Build the same model and optimizer, or use another folder."
        )


def _handler(**limits: Any) -> ocp.PyTreeCheckpointHandler:
    # Writing a replica in slices compiles a program for each shape, and weights hardly compress.
    registry = ocp.type_handlers.create_type_handler_registry(
        (jax.Array, ocp.type_handlers.ArrayHandler(use_replica_parallel=False)),
        (np.ndarray, ocp.type_handlers.NumpyHandler()),
    )
    return ocp.PyTreeCheckpointHandler(
        use_zarr3=True, use_compression=False, type_handler_registry=registry, **limits
    )


def _gigabytes_at_once(room: float, sizes: list[int]) -> float:
    """How much is in host memory on its way to or from the disk. Orbax needs room for any one array."""
    return max(room, max(sizes, default=0) + 10**6) / 10**9


class Writer:
    """Takes its copy of the leaves when it is made, and writes them in the background.

    If that would take more than `room` bytes of host memory it `borrows` them, and copies a few at a time.
    """

    def __init__(self, folder: Path, leaves: dict[str, Any], room: int) -> None:
        arrays = {name: _storable(leaf) for name, leaf in leaves.items() if _in_orbax(describe(leaf))}
        offloaded = {name: array for name, array in arrays.items() if _on_accelerators_host(array)}
        sizes, pinned = list(map(_own_bytes, arrays.values())), sum(map(_own_bytes, offloaded.values()))
        self.borrows = sum(sizes) > min(room, 0.9 * pinned_pool.limit_gib() * 2**30 - pinned)
        at_once = _gigabytes_at_once(min(_BYTES_AT_ONCE, room / 2), sizes)
        limits: dict[str, Any] = {"save_concurrent_gb": at_once}
        if self.borrows:
            limits |= {"save_device_host_concurrent_gb": at_once, "is_prioritized_key_fn": lambda _: False}
        else:
            # Orbax's copy to the host is no copy of what is there already, and the next step overwrites that.
            arrays |= {name: _copy(array) for name, array in offloaded.items()}
        # The commit is ours. Orbax's own would rename a folder, which not every file system can.
        in_place = ocp.options.AtomicityOptions(ocp.options.AtomicityMode.COMMIT_FILE)
        self._orbax = ocp.AsyncCheckpointer(_handler(**limits), _TIMEOUT_SECONDS, atomicity_options=in_place)
        if arrays:
            self._orbax.save(folder, args=ocp.args.PyTreeSave(arrays))

    def finish(self) -> None:
        try:
            self._orbax.wait_until_finished()
        finally:
            self._orbax.close()


def on_host(leaf: Any) -> np.ndarray:
    """A copy of an array that this rank holds whole."""
    array = np.asarray(as_numbers(leaf))
    return array.astype(array.dtype.newbyteorder("="))


def _storable(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable and jax.process_count() > 1):
        return as_numbers(leaf)
    return on_host(leaf)  # Every rank holds the same, such as an optimizer's count. Orbax stores rank 0's.


def _own_bytes(array: Any) -> int:
    if not isinstance(array, jax.Array):
        return array.nbytes
    # Orbax takes one replica from the devices, but `_copy` takes every one on the host.
    every = _on_accelerators_host(array)
    return sum(shard.data.nbytes for shard in array.addressable_shards if every or shard.replica_id == 0)


def _on_accelerators_host(array: Any) -> bool:
    return isinstance(array, jax.Array) and array.sharding.memory_kind == "pinned_host"


def _copy(array: jax.Array) -> jax.Array:
    shards = [_copy_of_shard(shard.data) for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def _copy_of_shard(shard: Any) -> jax.Array:
    if shard.device.platform == "cpu":
        # jax 0.12 cannot copy a result that a program for a CPU left in pinned memory.
        return jax.device_put(np.array(shard), shard.sharding)
    return jax.device_put(shard, may_alias=False)


def read(
    folder: Path, saved: dict[str, dict[str, Any]], wanted: dict[str, Any], own: dict[str, Any], room: int
) -> dict[str, Any]:
    """Returns the values of `wanted`'s leaves, each in the place and layout of the leaf that it replaces.

    `own` has the arrays that Orbax does not hold, and `room` is the host memory that reading may take.
    """
    requests = {name: _request(like) for name, like in wanted.items() if _in_orbax(saved[name])}
    arrays = dict(own)
    if requests:
        arguments = ocp.args.PyTreeRestore(
            dict.fromkeys(requests, 0), restore_args=requests, partial_restore=True
        )
        likes = (wanted[name] for name in requests if hasattr(wanted[name], "dtype"))
        at_once = _gigabytes_at_once(room, [math.prod(like.shape) * like.dtype.itemsize for like in likes])
        with ocp.Checkpointer(_handler(restore_concurrent_gb=at_once)) as orbax:
            arrays |= orbax.restore(folder, args=arguments)

    def restored(name: str, like: Any) -> Any:
        if "value" in saved[name]:
            return saved[name]["value"]
        if name not in arrays:
            return like if isinstance(like, jax.Array | np.ndarray) else jnp.zeros_like(like)
        array = arrays[name]
        if not hasattr(like, "dtype"):
            return array.item()
        if isinstance(like, np.ndarray | np.generic):
            return array if isinstance(like, np.ndarray) else array[()]
        if isinstance(array, np.ndarray):
            array = jax.device_put(array, sharding_of(like))
        if _is_key(like):
            return jax.random.wrap_key_data(array, dtype=like.dtype)
        return _weakly_typed(array) if saved[name].get("weak") else array

    return {name: restored(name, like) for name, like in wanted.items()}


def _weakly_typed(array: jax.Array) -> jax.Array:
    """As `jnp.asarray(0.1)` is. Times bfloat16 that gives bfloat16, where a plain float32 gives float32."""
    with private_api.no_mesh():
        return jax.jit(_weaken, out_shardings=sharding_of(array))(array)


def _weaken(array: jax.Array) -> jax.Array:
    # Of JAX's casts, only the primitive offers a weak type.
    return convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


def sharding_of(like: Any) -> jax.sharding.Sharding | None:
    """None for an array that JAX is free to move, which must stay so: it may meet others on a mesh."""
    return getattr(like, "sharding", None) if getattr(like, "committed", True) else None


def _request(like: Any) -> ocp.RestoreArgs:
    sharding = sharding_of(like)
    if sharding is None or (sharding.is_fully_addressable and jax.process_count() > 1):
        return ocp.RestoreArgs(restore_type=np.ndarray)
    return ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=sharding)
