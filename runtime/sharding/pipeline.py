"""Pipeline parallelism: each device keeps its own stages, and microbatches travel round them by `ppermute`.

All devices run one loop of ticks, and device `d` does at tick `t` what device 0 did at tick `t - d`. Device 0
takes microbatches in groups, one for each device, and sees a group through every round before the next. So
what leaves the last device is due at the first in the very next tick, and nothing waits in a buffer.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec

from shunter.runtime.jaxpr import walking
from shunter.runtime.sharding.layout import to_spec
from shunter.runtime.sharding.mesh import mesh_of, mesh_to_map_over

# These only move or cast values. Keeping their results would keep a copy of the weights for every tick.
_MADE_AGAIN = frozenset({
    "dynamic_slice", "slice", "squeeze", "reshape", "transpose", "broadcast_in_dim", "concatenate",
    "convert_element_type", "sharding_constraint", "reshard", "stop_gradient",
})  # fmt: skip


def pipeline[X](
    stage_fn: Callable[[Any, X], X],
    stacked_params: Any,
    x: X,
    *,
    microbatches: int,
    axis: str = "pipeline",
    rounds: int | None = None,
    remat: bool = False,
) -> X:
    """Computes `for params in stages: x = stage_fn(params, x)`, with the stages split over a mesh axis.

    The other axes stay as they are inside `stage_fn`. As in any `shard_map`, it can close over arrays only
    if the axes are Auto. With no mesh at all, the stages run in turn.

    Args:
        stage_fn: Returns arrays of the shapes and dtypes that it was given, and treats each row by itself.
        stacked_params: A tree of `[stages, ...]` arrays. Shard them `P(axis)`, and they never move.
        x: A tree of `[rows, ...]` arrays. What only accompanies a row, such as segment ids, is returned too.
        microbatches: Into how many parts the rows are cut. Row `i` is in part `i % microbatches`.
        axis: The mesh axis. Its size divides the number of stages.
        rounds: How often a microbatch goes round the devices, which divides the bubble by as much. The
            parameters are then `[rounds, stages // rounds, ...]`, sharded `P(None, axis)`.
        remat: Whether to keep only each stage's input for the backward pass, and recompute the rest.

    Raises:
        ValueError: The mesh lacks `axis`, the stages or rows do not divide, a stage changes a shape, or
            it draws random numbers and `x` has no keys.

    Example:
        >>> import jax.numpy as jnp, shunter
        >>> shunter.pipeline(jnp.multiply, jnp.array([2.0, 3.0]), jnp.ones(4), microbatches=2).tolist()
        [6.0, 6.0, 6.0, 6.0]
    """
    stacked_params, x = jax.tree.map(jnp.asarray, (stacked_params, x))
    mesh = mesh_of(jax.tree.leaves((stacked_params, x)))
    if not mesh.empty and axis not in (free := (*mesh.auto_axes, *mesh.explicit_axes)):
        raise ValueError(
            f"The pipeline needs the mesh axis {axis!r}, and outside any shard_map the mesh has only "
            f"{', '.join(free) or 'none'}. Make it with shunter.mesh({axis}=N, ...), or pass axis=."
        )
    devices = mesh.shape.get(axis, 1)
    _check(stacked_params, x, microbatches, rounds, f"{axis}={devices}", devices)

    def on_each_device(function: Callable[..., Any]) -> Callable[..., Any]:
        # With varying axes checked, JAX cannot differentiate a `shard_map` in a stage, such as a ring's.
        spec = PartitionSpec(None, axis)
        mapped = functools.partial(jax.shard_map, in_specs=spec, out_specs=spec, check_vma=False)
        return mapped(function, mesh=mesh_to_map_over(mesh), axis_names={axis}) if devices > 1 else function

    def split(array: jax.Array) -> jax.Array:
        if axis not in mesh.explicit_axes:
            return array
        return jax.reshard(array, PartitionSpec(None, axis, *jax.typeof(array).sharding.spec[2:]))

    def copied(array: jax.Array) -> jax.Array:
        """Copies and sums stay outside the `shard_map`, where a `psum` of bfloat16 aborts XLA on a CPU."""
        spec = PartitionSpec(axis, *jax.typeof(array).sharding.spec) if axis in mesh.explicit_axes else None
        return lax.broadcast(array, (devices,), out_sharding=spec).swapaxes(0, 1)

    def dealt(rows: jax.Array) -> jax.Array:
        """Dealt out in turn, each microbatch is split over the other axes as the batch is."""
        return copied(rows.reshape(-1, microbatches, *rows.shape[1:]).swapaxes(0, 1))

    def joined(of_devices: jax.Array, rows: jax.Array) -> jax.Array:
        if _is_key(rows):
            return jax.random.wrap_key_data(
                joined(*map(jax.random.key_data, (of_devices, rows))), impl=jax.random.key_impl(rows)
            )
        return of_devices.sum(1, dtype=rows.dtype).swapaxes(0, 1).reshape(rows.shape)

    def whole(stacked: Any, x: X) -> X:
        with jax.sharding.use_abstract_mesh(mesh):
            stacked = jax.tree.map(lambda array: split(array if rounds else array[None]), stacked)
            parts = jax.tree.map(dealt, x)
            traced: list[Any] = []  # The stage must be traced with the axis Manual.
            jax.eval_shape(
                on_each_device(lambda *args: traced.extend(_traced(stage_fn, *args))), stacked, parts
            )
            closed, shared = traced
            run = on_each_device(functools.partial(_run, closed, axis=axis, devices=devices, remat=remat))
            return jax.tree.map(joined, run(stacked, [copied(array[None]) for array in shared], parts), x)

    return jax.jit(whole, inline=True)(stacked_params, x)


def ticks(devices: int, microbatches: int, rounds: int) -> int:
    """The length of the loop. A device works in `microbatches * rounds` ticks: the rest is the bubble."""
    groups, last = divmod(microbatches - 1, devices)
    return (groups + 1) * rounds * devices + last


def _check(stacked: Any, x: Any, microbatches: int, rounds: int | None, axis: str, devices: int) -> None:
    for name, count in ("microbatches", microbatches), ("rounds", 1 if rounds is None else rounds):
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} is {count!r}. Give a positive integer.")
    rows = {leaf.shape[:1] for leaf in jax.tree.leaves(x)}
    if len(rows) != 1 or rows & {(), (0,)}:
        raise ValueError(
            f"The arrays of x must all have the rows first, and begin with {sorted(map(list, rows))}. "
            "Let stage_fn close over what all rows share."
        )
    if (count := rows.pop()[0]) % microbatches:
        raise ValueError(f"{count} rows do not divide into {microbatches} microbatches. Choose a divisor.")
    for sharding in (jax.typeof(leaf).sharding for leaf in jax.tree.leaves(x)):
        (axes, *_) = to_spec(sharding.spec, max(len(sharding.spec), 1))
        if count // microbatches % (shards := math.prod(sharding.mesh.shape[name] for name in axes)):
            raise ValueError(
                f"The rows are split {shards} ways over Explicit axes, and a microbatch has only "
                f"{count // microbatches}. Choose a number of microbatches that divides {count // shards}."
            )
    leading = (rounds,) if rounds else ()
    found = {leaf.shape[: len(leading) + 1] for leaf in jax.tree.leaves(stacked)}
    if len(found) != 1 or not (shape := min(found)) or shape[:-1] != leading:
        wanted = f"[{rounds}, stages // {rounds}, ...]" if rounds else "[stages, ...]"
        raise ValueError(
            f"The arrays of stacked_params must all be {wanted}, and begin with {sorted(map(list, found))}. "
            "Stack each over the stages, and let stage_fn close over what all stages share."
        )
    if shape[-1] % devices or not shape[-1]:
        raise ValueError(
            f"{shape[-1]} stages{' a round' * bool(rounds)} do not divide over {axis}. "
            f"Use a multiple of {devices}."
        )


def _run(
    stage_fn: Any, stacked: Any, shared: Any, parts: Any, *, axis: str, devices: int, remat: bool
) -> Any:
    """One device's loop. Every device but the last returns zeros.

    `stacked` is `[rounds, own stages, ...]`, `shared` is `[1, 1, ...]`, and `parts` `[microbatches, 1, ...]`.
    """
    parts, shared = jax.tree.map(lambda rows: rows[:, 0], parts), _first(shared)
    (rounds, own), count = jax.tree.leaves(stacked)[0].shape[:2], len(jax.tree.leaves(parts)[0])
    device = lax.axis_index(axis) if devices > 1 else 0
    policy = None if remat else lambda primitive, *_, **__: primitive.name not in _MADE_AGAIN
    stacked_values, shared_values, part_values = jax.tree.map(_values, (stacked, shared, parts))

    def tick(carry: Any, time: jax.Array) -> tuple[Any, None]:
        arrived, results, (stacked, shared, parts) = carry
        group, place = jnp.divmod(time - device, devices * rounds)
        round_, part = place // devices, group * devices + place % devices
        works = (part >= 0) & (part < count)

        @functools.partial(jax.checkpoint, policy=policy, prevent_cse=False)
        def stage(carry: Any, number: jax.Array) -> tuple[Any, None]:
            x, stacked, shared = carry
            stacked, params = _read(stacked, stacked_values, (round_, number), works)
            shared, closed_over = _read(shared, shared_values, (), works)
            return (stage_fn(params, x, *closed_over), stacked, shared), None

        parts, fresh = _read(parts, part_values, (part,), works)
        begins = (device == 0) & (round_ == 0)
        x = jax.tree.map(functools.partial(jnp.where, begins), fresh, arrived)
        (y, stacked, shared), _ = lax.scan(stage, (x, stacked, shared), jnp.arange(own))
        # A later round overwrites an earlier one, and the bubble's results go to a slot that is dropped.
        slot = jnp.where(works, part, count)
        results = jax.tree.map(
            lambda all_, one: lax.dynamic_update_index_in_dim(all_, one, slot, 0), results, y
        )
        if devices > 1:
            y = lax.ppermute(y, axis, [(sender, (sender + 1) % devices) for sender in range(devices)])
        return (y, results, (stacked, shared, parts)), None

    def from_the_last(rows: jax.Array) -> jax.Array:
        return jnp.where(device == devices - 1, rows[:count, None], jnp.zeros((), rows.dtype))

    slots = jax.tree.map(lambda rows: jnp.zeros_like(jnp.concatenate([rows, rows[:1]])), parts)
    start = (
        jax.tree.map(lambda rows: rows[0], slots),
        slots,
        (*jax.tree.map(_widened, (stacked, shared)), parts),
    )
    (_, results, _), _ = lax.scan(tick, start, jnp.arange(ticks(devices, count, rounds)))
    return jax.tree.map(from_the_last, results)


@jax.custom_jvp
def _values(stack: jax.Array) -> jax.Array:
    """As `stop_gradient`, for one derivative. That one uses up the sinks, so the next must pass here."""
    return stack


@functools.partial(_values.defjvp, symbolic_zeros=True)
def _no_tangent(stacks: Any, _: Any) -> tuple[Any, Any]:
    return stacks[0], SymbolicZero(jax.typeof(stacks[0]).to_tangent_aval())


def _widened(sink: jax.Array) -> jax.Array:
    """So that the error of a sum over microbatches does not grow with their number."""
    is_narrow = jnp.issubdtype(sink.dtype, jnp.floating) and sink.dtype.itemsize < 4
    return sink.astype(jnp.float32) if is_narrow else sink


def _first(tree: Any) -> Any:
    return jax.tree.map(lambda array: array[0, 0], tree)


def _traced(stage_fn: Any, stacked: Any, parts: Any) -> tuple[Callable[..., Any], list[jax.Array]]:
    """`stage_fn` with further arguments, and their values: what it closes over that may need a gradient."""

    def checked(params: Any, x: Any) -> Any:
        y = stage_fn(params, x)
        given, returned = (jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", each) for each in (x, y))
        if given != returned:
            raise ValueError(
                f"stage_fn got {given} and returned {returned}. Return what the next stage can take, and put "
                "layers that change a shape or a dtype before or after the pipeline."
            )
        return y

    params, x = _first(stacked), _first(parts)
    closed, shared = jax.closure_convert(checked, params, x)
    has_keys = any(_is_key(leaf) or leaf.dtype == jnp.uint32 for leaf in jax.tree.leaves(x))
    if len(jax.tree.leaves(parts)[0]) > 1 and not has_keys:
        jaxpr = jax.make_jaxpr(closed)(params, x, *shared)
        if walking.contains(jaxpr, lambda equation: equation.primitive.name == "random_bits"):
            raise ValueError(
                "stage_fn draws random numbers, as dropout does, and would draw the same for every "
                "microbatch. Put a key for each row in x, draw from those, and return them split or folded."
            )
    return closed, shared


def _is_key(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _read(sinks: Any, values: Any, index: tuple[jax.Array, ...], works: jax.Array) -> tuple[Any, ...]:
    """Returns `sinks`, and each of `values` at `index`. Their gradients go to `sinks`, if the device `works`.

    Passed along the loop, a sink's cotangent is a running sum that is updated in place. JAX's own gradient
    would add a whole stack for each entry read, and the bubble's work would add zero times infinity.
    """
    leaves, tree = jax.tree.flatten(sinks)
    pairs = [_entry(*pair, index, works) for pair in zip(leaves, jax.tree.leaves(values), strict=True)]
    return tuple(jax.tree.unflatten(tree, [pair[side] for pair in pairs]) for side in (0, 1))


def _at(stack: jax.Array, index: tuple[jax.Array, ...]) -> jax.Array:
    count = len(index)
    block = lax.dynamic_slice(stack, _corner(stack, index), (1,) * count + stack.shape[count:])
    return lax.squeeze(block, range(count))


def _corner(stack: jax.Array, index: tuple[jax.Array, ...]) -> list[Any]:
    return [*index, *[0] * (stack.ndim - len(index))]


@jax.custom_vjp
def _entry(sink: jax.Array, stack: jax.Array, index: Any, works: jax.Array) -> tuple[jax.Array, jax.Array]:
    return sink, _at(stack, index)


def _entry_forward(sink: jax.Array, stack: jax.Array, index: Any, works: jax.Array) -> Any:
    return (sink, _at(stack, index)), (index, works)


def _entry_backward(residuals: Any, cotangents: Any) -> Any:
    (index, works), (sums, gradient) = residuals, cotangents
    added = lax.expand_dims(
        _at(sums, index) + jnp.where(works, gradient, 0).astype(sums.dtype), range(len(index))
    )
    return lax.dynamic_update_slice(sums, added, _corner(sums, index)), None, None, None


_entry.defvjp(_entry_forward, _entry_backward)
