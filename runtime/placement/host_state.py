"""Makes an optimizer's state in pinned host memory, sharded like the parameters."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from shunter.runtime import options
from shunter.runtime.hardware import default_hardware
from shunter.runtime.placement.memory import HOST, moved

_POOL_VARIABLE, _XLA_POOL_GIB = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64


def belongs_on_host(leaf: Any) -> bool:
    """Scalars and random keys stay on the device, where schedules and conditions read them."""
    shaped = getattr(leaf, "ndim", 0) > 0 and leaf.size > 0
    return shaped and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def made_on_host(init: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wraps an optimizer's `init`. It is compiled, so that the device holds one array at a time."""

    @jax.jit(keep_unused=True)
    def init_on_host(params: Any) -> Any:
        by_path = dict(jax.tree.leaves_with_path(params))

        def park(path: tuple[Any, ...], leaf: Any) -> Any:
            if not belongs_on_host(leaf):
                return leaf
            owner = next((by_path[path[cut:]] for cut in range(len(path) + 1) if path[cut:] in by_path), None)
            return moved(
                _sharded_like(owner, leaf) if getattr(owner, "shape", None) == leaf.shape else leaf, HOST
            )

        state = init(params)
        _warn_past_the_pool(state)
        return jax.tree.map_with_path(park, state)

    return init_on_host


def _warn_past_the_pool(state: Any) -> None:
    arrays = filter(belongs_on_host, jax.tree.leaves(state))
    needed = sum(leaf.size * leaf.dtype.itemsize for leaf in arrays) / jax.process_count() / 2**30
    if needed > _XLA_POOL_GIB and _POOL_VARIABLE not in os.environ:
        hardware = options.current().target or default_hardware()
        if hardware.platform == "cuda":
            warnings.warn(
                f"The optimizer's state takes {needed:.0f} GiB in this process, and XLA pins at most "
                f"{_XLA_POOL_GIB}. Set {_POOL_VARIABLE}={1.1 * needed + 8:.0f} before JAX starts.",
                stacklevel=2,
            )


def _sharded_like(parameter: Any, state: jax.Array) -> jax.Array:
    """Zeros do not depend on their parameter, so its sharding does not reach them."""
    sharding = jax.typeof(parameter).sharding
    if sharding.mesh.explicit_axes:
        state = jax.reshard(state, sharding)
    if any(sharding.mesh.shape[axis] > 1 for axis in sharding.mesh.auto_axes):
        # The selection ties them. XLA would fold it too early if it could see the condition.
        state = jnp.where(jax.lax.optimization_barrier(False), parameter.astype(state.dtype), state)
    return state
