"""Keeps a float32 weight as the bfloat16 that the matmuls read, and the 16 bits that complete it.

The pair takes no more memory than the weight, and loses nothing. No step has to cast it, or to hold a copy.
Only the optimizer reads the remainder, so that can wait on the host with the moments.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.nnx.traversals import flatten_mapping, unflatten_mapping
from jax import lax

from shunter.launch.train.state import State, Weights, on_host

type Path = tuple[Any, ...]


def _split(weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A tie rounds away from zero. Rounded to even, the remainder would need a 17th bit."""
    # Some NaNs would carry into the sign.
    bits = jnp.where(jnp.isnan(weight), 0x7FC00000, lax.bitcast_convert_type(weight, jnp.int32))
    rounded = ((bits + 0x8000) >> 16).astype(jnp.int16)
    return lax.bitcast_convert_type(rounded, jnp.bfloat16), bits.astype(jnp.int16)


def _join(rounded: jax.Array, remainder: jax.Array) -> jax.Array:
    high = lax.bitcast_convert_type(rounded, jnp.int16).astype(jnp.int32) << 16
    return lax.bitcast_convert_type(high + remainder, jnp.float32)


@functools.cache
def _compiled(function: Any, sharding: Any) -> Any:
    def on_device(*arrays: jax.Array) -> Any:
        device = jax.memory.Space.Device
        return function(
            *(x if jax.typeof(x).memory_space == device else jax.device_put(x, device) for x in arrays)
        )

    return jax.jit(on_device, out_shardings=sharding)


def _converted(function: Any, *arrays: Any) -> Any:
    """Arrays on a device are freed at once, since it may have no room for both forms of all the weights."""
    if isinstance(arrays[0], jax.core.Tracer):
        return function(*arrays)
    if isinstance(arrays[0], jax.ShapeDtypeStruct):
        return jax.tree.map(lambda x: arrays[0].update(dtype=x.dtype), jax.eval_shape(function, *arrays))
    results = _compiled(function, arrays[0].sharding)(*arrays)
    for array in arrays:
        array.delete()
    return results


def split(params: Weights, paths: Iterable[Path]) -> tuple[Weights, Weights]:
    """`params` with the weights at `paths` rounded, and their remainders. It uses up those weights."""
    flat, remainders = flatten_mapping(params), {}
    for path in paths:
        flat[path], remainders[path] = _converted(_split, flat[path])
    return unflatten_mapping(flat), unflatten_mapping(remainders)


def offloaded(state: State) -> State:
    """With its remainders on the host. It uses up `state`.

    They leave gaps among the weights, and a step needs its temporary memory in one piece. So all that is on
    the device leaves it, and comes back side by side.
    """
    staying = state["step"], state["params"], state["optimizer"].count
    remainders = jax.block_until_ready(jax.tree.map(on_host, state["remainders"]))
    if not isinstance(state["step"], jax.ShapeDtypeStruct):
        for remainder in jax.tree.leaves(state["remainders"]):
            remainder.delete()
        # One at a time, since XLA pins a buffer for each transfer that is under way.
        staying = jax.tree.map(
            lambda restore: restore().block_until_ready(), jax.tree.map(_taken_off, staying)
        )
    step, params, count = staying
    return State(
        step=step, params=params, optimizer=state["optimizer"]._replace(count=count), remainders=remainders
    )


def _taken_off(array: jax.Array) -> Callable[[], jax.Array]:
    """Returns what puts it back. It waits in pageable memory, since XLA never unpins any."""
    shape, sharding = array.shape, array.sharding
    shards = {shard.device: np.asarray(shard.data) for shard in array.addressable_shards}
    array.delete()
    return lambda: jax.make_array_from_single_device_arrays(
        shape, sharding, [jax.device_put(values, device) for device, values in shards.items()]
    )


def joined(params: Weights, remainders: Weights) -> Weights:
    """Undoes `split`, and uses up both halves."""
    flat = flatten_mapping(params)
    for path, remainder in flatten_mapping(remainders).items():
        flat[path] = _converted(_join, flat[path], remainder)
    return unflatten_mapping(flat)
