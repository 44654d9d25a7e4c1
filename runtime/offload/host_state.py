"""Makes an optimizer's state in pinned host memory, sharded like the parameters."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from shunter.runtime import options
from shunter.runtime.memory import pinned_pool
from shunter.runtime.memory.spaces import HOST, moved


def belongs_on_host(leaf: Any) -> bool:
    """Scalars and random keys stay on the device, where schedules and conditions read them."""
    shaped = getattr(leaf, "ndim", 0) > 0 and leaf.size > 0
    return shaped and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def made_on_host(init: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wraps an optimizer's `init`. It is compiled, so that the device holds one array at a time."""

    @jax.jit(keep_unused=True)
    def init_on_host(params: Any) -> Any:
        by_path = dict(jax.tree.leaves_with_path(params))

        def to_host(path: tuple[Any, ...], leaf: Any) -> Any:
            if not belongs_on_host(leaf):
                return leaf
            owner = next((by_path[path[cut:]] for cut in range(len(path) + 1) if path[cut:] in by_path), None)
            return moved(
                _sharded_like(owner, leaf) if getattr(owner, "shape", None) == leaf.shape else leaf, HOST
            )

        return jax.tree.map_with_path(to_host, init(params))

    def checked_init(params: Any) -> Any:
        if options.hardware().platform == "cuda":
            _require_room(init_on_host.eval_shape(params), params)
        return init_on_host(params)

    return checked_init


def _require_room(state: Any, params: Any) -> None:
    """A GPU has as large a share of the state as it has of the parameters."""
    arrays = [leaf for leaf in jax.tree.leaves(params) if belongs_on_host(leaf)]
    share = sum(map(_least_shard_size, arrays)) / max(1, sum(array.size for array in arrays))
    on_host = filter(belongs_on_host, jax.tree.leaves(state))
    needed = share * sum(leaf.size * leaf.dtype.itemsize for leaf in on_host) / 2**30
    if needed > (limit := pinned_pool.limit_gib()):
        raise ValueError(
            f"The optimizer's state takes {needed:.0f} GiB of pinned host memory for each GPU, and XLA's "
            f"limit is {limit:g}. If the host has room, set {pinned_pool.VARIABLE}="
            f"{pinned_pool.limit_to_hold(needed)} before JAX starts. Otherwise shard the parameters over "
            "more hosts, or keep a smaller state."
        )


def _least_shard_size(array: Any) -> float:
    """A traced array may yet be split over whatever its type leaves open."""
    if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
        return math.prod(array.sharding.shard_shape(array.shape))
    sharding = jax.typeof(array).sharding
    if sharding.mesh.empty:
        return array.size / (jax.device_count() if jax.default_backend() == "gpu" else 1)
    open_axes = math.prod(sharding.mesh.shape[axis] for axis in sharding.mesh.auto_axes)
    return math.prod(sharding.shard_shape(array.shape)) / open_axes


def _sharded_like(parameter: Any, state: jax.Array) -> jax.Array:
    """Zeros do not depend on their parameter, so its sharding does not reach them."""
    sharding = jax.typeof(parameter).sharding
    if sharding.mesh.explicit_axes:
        state = jax.reshard(state, sharding)
    if any(sharding.mesh.shape[axis] > 1 for axis in sharding.mesh.auto_axes):
        # The selection ties them. XLA would fold it too early if it could see the condition.
        state = jnp.where(jax.lax.optimization_barrier(False), parameter.astype(state.dtype), state)
    return state
