"""Expert parallelism: each device keeps its own experts, and the tokens travel to them by all-to-all.

A token goes once to each device that has any of its experts, and that device's weighted sum comes back. Every
device has room for all the tokens of all its peers, so no routing can overflow. This file is plain JAX.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from shunter.runtime import options, private_api
from shunter.runtime.sharding.axes import op_axes
from shunter.runtime.sharding.layout import Axes, Spec, to_partition_spec, to_spec
from shunter.runtime.sharding.mesh import mesh_of, mesh_to_map_over
from shunter.runtime.sharding.partitioning import left_where_made

# One device's experts: `(x, (gate, up, down), (gate_bias, up_bias), indices, weights) -> out`.
type Local = Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True)
class Splits:
    """The mesh axes that split the tokens' leading dimensions, the experts, and their hidden features."""

    mesh: AbstractMesh
    tokens: Spec = ()
    experts: Axes = ()
    hidden: Axes = ()

    @classmethod
    def of(cls, x: jax.Array, gate: jax.Array) -> "Splits":
        """Explicit axes are in the types. Auto ones are as `options(axes=)` has them, or by their names."""
        mesh = mesh_of([x, gate])
        if mesh.manual_axes or private_api.vmapped_mesh_axes():
            return cls(mesh)  # JAX cannot differentiate a `shard_map` in there.
        named, free = op_axes(mesh.axis_names) | dict(options.current().axes or ()), set(mesh.axis_names)

        def split(array: jax.Array, position: int, name: str) -> Axes:
            typed = to_spec(jax.typeof(array).sharding.spec, array.ndim)[position]
            kept: Axes = ()
            for axis in (*typed, *(axis for axis in named.get(name, ()) if axis in mesh.auto_axes)):
                shards = math.prod(mesh.shape[each] for each in (*kept, axis))
                if axis in free and mesh.shape[axis] > 1 and array.shape[position] % shards == 0:
                    kept += (axis,)
            return kept

        experts, tokens = tuple(axis for axis in split(gate, 0, "experts") if axis in named["experts"]), []
        for position in range(x.ndim - 1):
            tokens.append(split(x, position, {0: "batch", 1: "length"}.get(position, "")))
            free -= set(tokens[-1])
        free -= set(experts)
        return cls(mesh, tuple(tokens), experts, split(gate, 2, "hidden"))

    @property
    def token_axes(self) -> Axes:
        return tuple(itertools.chain(*self.tokens))

    @property
    def tokens_travel(self) -> bool:
        return bool(self.experts) and set(self.experts) <= set(self.token_axes)

    def run(
        self,
        local: Local,
        x: jax.Array,
        kernels: Sequence[jax.Array],
        biases: Sequence[jax.Array | None],
        indices: jax.Array,
        weights: jax.Array,
    ) -> jax.Array:
        """`local` on each shard. It must pass over an index that is none of its experts'."""
        axes = tuple(dict.fromkeys((*self.token_axes, *self.experts, *self.hidden)))
        if not axes:
            return local(x, kernels, biases, indices, weights)
        # Where the devices of an axis have the same tokens, each runs its own experts on all of them.
        experts = self.experts if self.tokens_travel or set(self.experts).isdisjoint(self.token_axes) else ()
        summed = (*self.hidden, *(() if self.tokens_travel else experts))
        repeated = tuple(axis for axis in self.token_axes if axis not in experts)

        def on_shards(x: Any, indices: Any, weights: Any, *parameters: Any) -> jax.Array:
            # A gradient is summed over an axis where its array starts to vary along it.
            x, indices, weights = jax.lax.pcast((x, indices, weights), summed, to="varying")
            parameters = jax.lax.pcast(parameters, repeated, to="varying")
            count, here = len(parameters[0][0]), lambda x, *choices: local(x, *parameters, *choices)
            if self.tokens_travel:
                out = _round_trip(here, experts, count, x, indices, weights)
            else:
                out = here(x, indices - count * jax.lax.axis_index(experts) if experts else indices, weights)
            return jax.lax.psum(out, summed)

        tokens, wide, narrow, bias = map(
            to_partition_spec,
            (self.tokens, (experts, (), self.hidden), (experts, self.hidden), (experts, self.hidden)),
        )
        in_specs = (tokens, tokens, tokens, (wide, wide, narrow), bias)

        def mapped(*arrays: Any) -> jax.Array:
            mesh = mesh_to_map_over(self.mesh)
            arrays = jax.tree.map(lambda array: left_where_made([array], mesh)[0], arrays)
            return jax.shard_map(on_shards, mesh=mesh, in_specs=in_specs, out_specs=tokens)(*arrays)

        def under_mesh(*arrays: Any) -> jax.Array:
            with jax.sharding.use_abstract_mesh(self.mesh):
                if not (explicit := self.mesh.explicit_axes):
                    return mapped(*arrays)
                out = jax.P(*jax.typeof(x).sharding.spec[: x.ndim - 1])
                return jax.sharding.auto_axes(mapped, axes=explicit, out_sharding=out)(*arrays)

        return jax.jit(under_mesh, inline=True)(x, indices, weights, tuple(kernels), tuple(biases))


class _Trips(NamedTuple):
    """Each field has a row, or an entry, for each peer."""

    wanted: jax.Array  # Whether each token goes to that peer.
    order: jax.Array  # The tokens, with those first.
    received: jax.Array  # How many tokens come from that peer.


def _round_trip(
    here: Callable[..., jax.Array],
    axes: Axes,
    count: int,
    x: jax.Array,
    indices: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    """`here(x, indices, weights)` runs this device's `count` experts."""
    top = indices.shape[-1]
    numbers = indices.reshape(-1, top) - count * jnp.arange(jax.lax.axis_size(axes))[:, None, None]
    is_theirs = (numbers >= 0) & (numbers < count)
    order = jnp.argsort(~(wanted := is_theirs.any(-1)), stable=True)

    def sent(choices: jax.Array, fill: int) -> jax.Array:
        """These are small, so they travel padded."""
        in_order = jnp.take_along_axis(jnp.where(is_theirs, choices, fill), order[..., None], 1)
        return jax.lax.all_to_all(in_order, axes, 0, 0)

    numbers, weights = sent(numbers, -1), sent(weights.reshape(-1, top), 0)
    trips = _Trips(wanted, order, (numbers >= 0).any(-1).sum(1))
    way = _Way(axes, is_ragged=_has_ragged_all_to_all())
    rows = _dispatch(way, trips, x.reshape(-1, x.shape[-1]))
    results = here(rows, numbers.reshape(-1, top), weights.reshape(-1, top))
    return _combine(way, trips, results).reshape(*x.shape[:-1], -1)


def _has_ragged_all_to_all() -> bool:
    return options.hardware().platform != "cpu"


class _Way(NamedTuple):
    axes: Axes
    is_ragged: bool

    def exchange(self, rows: jax.Array, sent: jax.Array, received: jax.Array) -> jax.Array:
        """`rows` has a block for each peer, whose first `sent` rows go there. The others arrive as 0."""
        peers, room = len(sent), len(rows) // len(sent)
        if not self.is_ragged:
            blocks = jnp.where(
                (jnp.arange(room) < sent[:, None])[..., None], rows.reshape(peers, room, -1), 0
            )
            return jax.lax.all_to_all(blocks, self.axes, 0, 0).reshape(rows.shape)
        starts, own_start = room * jnp.arange(peers), jnp.full(peers, room * jax.lax.axis_index(self.axes))
        starts, sent, own_start, received = (x.astype(jnp.int32) for x in (starts, sent, own_start, received))
        return jax.lax.ragged_all_to_all(
            rows, jnp.zeros_like(rows), starts, sent, own_start, received, axis_name=self.axes
        )


# Each is the other's transpose. Written out, both only gather, so no sum needs atomics.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _dispatch(way: _Way, trips: _Trips, tokens: jax.Array) -> jax.Array:
    return way.exchange(tokens[trips.order.ravel()], trips.wanted.sum(1), trips.received)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _combine(way: _Way, trips: _Trips, rows: jax.Array) -> jax.Array:
    blocks = way.exchange(rows, trips.received, trips.wanted.sum(1)).reshape(*trips.wanted.shape, -1)
    terms = jnp.take_along_axis(blocks, trips.wanted.cumsum(1)[..., None] - 1, 1, mode="clip")
    wide = jnp.promote_types(rows.dtype, jnp.float32)
    return jnp.where(trips.wanted[..., None], terms, 0).sum(0, wide).astype(rows.dtype)


_dispatch.defvjp(
    lambda way, trips, tokens: (_dispatch(way, trips, tokens), trips),
    lambda way, trips, cotangent: (None, _combine(way, trips, cotangent)),
)
_combine.defvjp(
    lambda way, trips, rows: (_combine(way, trips, rows), trips),
    lambda way, trips, cotangent: (None, _dispatch(way, trips, cotangent)),
)
