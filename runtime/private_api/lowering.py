"""What a lowering rule is told about devices."""

import dataclasses
import types
from typing import Any

import jax
from jax._src import dispatch


def lower_with_devices(primitive: Any) -> None:
    """Has the lowering of `primitive` told which devices the program is for."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def with_stand_in_devices(ctx: Any) -> Any:
    """A lowering context that `custom_partitioning` accepts. It needs devices only to count them.

    Asking for the real ones would keep a program from being lowered for an abstract mesh, or for one whose
    axes change type.
    """
    context = ctx.module_context.axis_context
    if getattr(context, "device_assignment", ()) is not None or not hasattr(context, "num_devices"):
        return ctx
    mesh = jax.sharding.get_abstract_mesh()
    context = dataclasses.replace(
        context,
        device_assignment=(jax.local_devices()[0],) * context.num_devices,
        abstract_mesh=mesh if mesh.size == context.num_devices > 1 else None,
    )
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=context))


def without_host(module_context: Any) -> Any:
    """Lets JAX's callbacks be lowered for an absent TPU, in a program that will be read and never run."""
    client = types.SimpleNamespace(
        platform=module_context.platforms[0], make_python_callback_from_host_send_and_recv=lambda *_: None
    )
    return module_context.replace(backend=client, host_callbacks=[])
