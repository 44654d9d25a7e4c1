"""The devices of the program that is being lowered, and how to reach each of them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType

from shunter.runtime import private_api
from shunter.runtime.host import handler, library
from shunter.runtime.host.site import Arrays
from shunter.runtime.sharding.layout import Spec, to_partition_spec


class Devices:
    def __init__(self, ctx: mlir.LoweringRuleContext) -> None:
        self.ctx = ctx
        self.platform = handler.platform_of(ctx)
        context: Any = ctx.module_context.axis_context
        mesh: Any
        if isinstance(context, mlir.SPMDAxisContext):
            mesh, manual = context.mesh, context.manual_axes
            self._all = None if isinstance(mesh, AbstractMesh) else list(mesh.devices.flat)
        else:
            mesh, manual = jax.sharding.get_abstract_mesh(), frozenset()
            if mesh.size != context.num_devices or mesh.empty:
                mesh = context.abstract_mesh
            if mesh is None or mesh.empty:
                mesh = AbstractMesh((context.num_devices,), ("devices",))
            self._all = context.device_assignment
        self.manual = tuple(axis for axis in mesh.axis_names if axis in manual)
        self.open = tuple(axis for axis in mesh.axis_names if axis not in manual)
        self.has_auto = any(mesh.shape[axis] > 1 for axis in self.open if axis not in mesh.explicit_axes)
        types = tuple(AxisType.Manual if axis in manual else AxisType.Auto for axis in mesh.axis_names)
        self.mesh = AbstractMesh(mesh.axis_sizes, mesh.axis_names, types)
        self.split = math.prod(mesh.shape[axis] for axis in self.open) > 1

    @property
    def local_count(self) -> int:
        if self.mesh.size == 1 or jax.process_count() == 1:
            return self.mesh.size
        if self._all is None:
            return max(1, self.mesh.size // jax.process_count())
        return sum(device.process_index == jax.process_index() for device in self._all)

    @property
    def ordinals_after_first(self) -> tuple[int, ...]:
        if self._all is None or self.manual:
            return ()
        return tuple(
            device.local_hardware_id
            for device in self._all[1:]
            if device.process_index == jax.process_index() and device in jax.local_devices()
        )

    @property
    def can_ask_compiler(self) -> bool:
        return self.platform in library.PLATFORMS and not self.manual and self._all is not None

    def lower(self, function: Callable[..., Arrays], operands: Any) -> Any:
        """Lowers `function`, whose arrays have no sharding and no varying axes in their types."""
        ctx, mesh = self.ctx, self.mesh if self.split else jax.sharding.get_abstract_mesh()
        with private_api.varying_axes_unchecked(), jax.sharding.use_abstract_mesh(mesh):
            sharding = jax.NamedSharding(mesh, jax.P())
            avals: Any = ctx.avals_in
            plain = [jax.core.ShapedArray(aval.shape, aval.dtype, sharding=sharding) for aval in avals]
            inner = dataclasses.replace(ctx, avals_in=plain)
            results = mlir.lower_fun(function)(inner, *operands)
        assert inner.tokens_out is not None
        ctx.set_tokens_out(inner.tokens_out)
        return results

    def on_each(
        self, function: Callable[..., Arrays], inputs: Sequence[Spec], outputs: Sequence[Spec]
    ) -> Callable[..., Arrays]:
        if not self.split:
            return function
        return jax.shard_map(
            lambda *shards: list(function(*shards)),
            in_specs=tuple(map(to_partition_spec, inputs)),
            out_specs=list(map(to_partition_spec, outputs)),
            axis_names=frozenset(self.open),
            check_vma=False,
        )

    def order(self, effect: Any, *tickets: jax.Array) -> jax.Array:
        step = self.on_each(lambda *tickets: [handler.order(effect, *tickets)], [()] * len(tickets), [()])
        return step(*tickets)[0]
