"""Decides which devices run a site, and on what.

    One device, or inside `shard_map`    each device, on what it has
    A mesh                               the first device, on the whole value
    A mesh, per shard or with a rule     the first device that has each shard; if it is pure, all that have it

XLA's own way to run something on one device is a conditional, which makes a GPU's launching thread wait for
the stream. So every device runs the handler, and those with nothing to do are told so.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from shunter.runtime.host import handler, values
from shunter.runtime.host.devices import Devices
from shunter.runtime.host.site import Arrays, Place, Site, effect_p, pure_p
from shunter.runtime.private_api import patches
from shunter.runtime.private_api.host_effects import ORDERED
from shunter.runtime.sharding.layout import InputSharding, Spec, named_spec, to_spec
from shunter.runtime.sharding.partitioning import Partition, ShardProgram, partitioned
from shunter.runtime.sharding.rules import Dims

_TICKET = Dims((), handler.TICKET)


def _index(axes: Sequence[str]) -> jax.Array:
    return jax.lax.axis_index(tuple(axes)) if axes else jnp.zeros((), jnp.int32)


def _from_first(wire: jax.Array, position: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """Gives every device along `axes` the first one's value, bit for bit."""
    if jnp.iscomplexobj(wire):
        return jax.lax.complex(*(_from_first(part, position, axes) for part in (wire.real, wire.imag)))
    bits = wire.view(f"uint{8 * wire.dtype.itemsize}")
    return jax.lax.psum(jnp.where(position < 0, jnp.zeros_like(bits), bits), axes).view(wire.dtype)


def _each_entry(site: Site, run: Callable[..., Arrays], wires: Arrays, tickets: Arrays) -> Arrays:
    """Unwinds `site.loops`, down to `run(site, wires, *tickets)`. A wire with one entry serves for all."""
    if not site.loops:
        return run(site, wires, *tickets)
    results = tuple(values.Shape(result.shape[1:], result.dtype) for result in site.results)
    inner = dataclasses.replace(site, loops=site.loops[1:], results=results)
    mapped = {i: wire for i, wire in enumerate(wires) if len(wire) != 1}

    def body(tickets: Any, entries: dict[int, jax.Array]) -> tuple[Any, Arrays]:
        given = [entries[i] if i in mapped else wire[0] for i, wire in enumerate(wires)]
        returned = list(_each_entry(inner, run, given, tickets))
        return returned[len(results) :], returned[: len(results)]

    tickets, stacked = jax.lax.scan(body, list(tickets), mapped, None if mapped else 1, unroll=site.loops[0])
    return [*stacked, *tickets]


def _program(site: Site, devices: Devices, input_sharding: InputSharding, note: str = "") -> ShardProgram:
    """What each device does. `input_sharding.mesh` has the axes that are not manual yet.

    After the site's own operands the function may take a ticket, and then returns one last.
    """
    operands = input_sharding.dims[: input_sharding.operands]
    results = site.result_dims(operands)
    if site.deciding is not None:
        whole = tuple(((),) * len(spec) for spec in input_sharding.specs[site.deciding :])
        input_sharding = dataclasses.replace(
            input_sharding, specs=input_sharding.specs[: site.deciding] + whole
        )
    # A tap's leaves need not agree with each other, so each stays as it comes.
    layout = (
        input_sharding.layout(site.splittable)
        if site.rule
        else InputSharding((), (), input_sharding.mesh, 0).layout(frozenset())
    )
    inputs = list(input_sharding.specs[: len(operands)] if site.per_shard else map(layout.spec, operands))
    used = tuple(dict.fromkeys(itertools.chain(*itertools.chain(*inputs), layout.used())))
    repeats = site.rule is not None and site.effect is None and not site.has_side_effect
    idle = (
        () if repeats else tuple(axis for axis, size in input_sharding.mesh if size > 1 and axis not in used)
    )

    notes = [
        "per shard" if used or devices.manual else "gathered to one device" if idle else "",
        *layout.gathered,
        note,
    ]
    muted = devices.ordinals_after_first if idle and not used else ()
    place = Place(
        devices.platform,
        devices.local_count,
        bool(idle) or site.per_shard,
        muted if site.is_tap else (),
        "; ".join(filter(None, notes)),
        tuple(inputs),
    )
    local = dataclasses.replace(site, results=tuple(map(layout.shard, results)))

    def function(*arrays: jax.Array) -> Arrays:
        wires = [values.to_wire(layout.take(dims, x)) for dims, x in zip(operands, arrays, strict=False)]
        position = (
            [jnp.where(_index(idle) == 0, _index((*devices.manual, *used)), -1)] if place.positioned else []
        )

        def run(site: Site, wires: Arrays, *tickets: jax.Array) -> Arrays:
            return handler.run(site, place, [*wires, *position], *tickets)

        returned = _each_entry(local, run, wires, arrays[len(operands) :])
        outputs = []
        for dims, wire in zip(results, returned, strict=False):
            output = values.from_wire(
                _from_first(wire, position[0], idle) if idle else wire, dims.shape.dtype
            )
            output = layout.put_back(dims, output)
            outputs.append(jax.lax.psum(output, summed) if (summed := layout.absent(dims)) else output)
        return [*outputs, *returned[len(results) :]]

    return ShardProgram(inputs, list(map(layout.spec, results)), function)


def _as_the_compiler_splits(
    site: Site, devices: Devices, operands: tuple[Dims, ...], arrays: Arrays
) -> Arrays:
    """`custom_partitioning` takes no effects. So tickets tie a site with one to steps around it."""
    tickets = () if site.effect is None else (_TICKET,)
    inner = dataclasses.replace(site, effect=None, has_side_effect=bool(tickets))

    def plan(_: str, input_sharding: InputSharding) -> ShardProgram:
        program = _program(inner, devices, dataclasses.replace(input_sharding, operands=len(operands)))
        whole: list[Spec] = [()] * len(tickets)
        return ShardProgram([*program.input_specs, *whole], [*program.output_specs, *whole], program.function)

    outputs = site.result_dims(operands) + tickets
    partition = Partition(operands + tickets, outputs, site.splittable, plan, lambda: None)
    function = partitioned(devices.ctx, devices.platform, partition)
    if site.effect is None:
        return function(*arrays)
    *results, ticket = function(*arrays, devices.order(site.effect))
    devices.order(site.effect, ticket)
    return results


def _lower(ctx: mlir.LoweringRuleContext, *ir_values: Any, site: Site) -> Any:
    patches.WAITS.install()
    if not site.is_tap:
        patches.EXCEPTIONS.install()
    if site.effect is not None:
        patches.THREADS.install()
    if site.effect is ORDERED:
        patches.ORDER.install()
    devices, avals = Devices(ctx), list[Any](ctx.avals_in)
    operands = site.operand_dims(avals)
    by_shard = devices.split and bool(site.per_shard or site.rule)
    unknown = by_shard and devices.has_auto and site.axes is None

    def spec(dims: Dims, aval: Any) -> Spec:
        if not by_shard:
            return ((),) * aval.ndim
        if devices.has_auto and site.axes is not None:
            return named_spec(
                dims, {dim: tuple(a for a in axes if a in devices.open) for dim, axes in site.axes}
            )
        return to_spec(aval.sharding.spec, aval.ndim)

    def expand(*arrays: jax.Array) -> Arrays:
        if unknown and devices.can_ask_compiler:
            return _as_the_compiler_splits(site, devices, operands, arrays)
        sizes = tuple((axis, devices.mesh.shape[axis]) for axis in devices.open if devices.split)
        input_sharding = InputSharding(operands, tuple(map(spec, operands, avals)), sizes, len(operands))
        note = "gathered over the Auto axes, whose shards only the compiler knows" * unknown
        program = _program(site, devices, input_sharding, note)
        return devices.on_each(program.function, program.input_specs, program.output_specs)(*arrays)

    return devices.lower(expand, ir_values)


mlir.register_lowering(pure_p, _lower, cacheable=False)
mlir.register_lowering(effect_p, _lower, cacheable=False)
