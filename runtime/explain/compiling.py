"""Compiles a plain, jitted or NNX function for the devices at hand, or for a target's."""

import contextlib
import dataclasses
import functools
import operator
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from shunter.runtime import options, private_api
from shunter.runtime.explain.targets import Target, TargetError
from shunter.runtime.hardware import Hardware, hardware_of


@dataclasses.dataclass(frozen=True)
class Program:
    executable: Any  # Has `as_text` and `memory_analysis`.
    hardware: Hardware
    mesh: tuple[tuple[str, int], ...]
    devices: int
    memory_limit: int | None = None  # Of one device.
    target: Target | None = None


def compile_program(
    fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], target: Target | None
) -> Program:
    """`fn` may also be traced, lowered or compiled already, and then takes no arguments."""
    stage = private_api.jax_stage_of(fn)
    if isinstance(stage, jax.stages.Traced | jax.stages.Lowered | jax.stages.Compiled):
        if args or kwargs or target:
            raise TypeError(
                f"This function is {type(stage).__name__.lower()} already, so its arguments and devices are "
                "fixed. Pass it alone, or pass the function itself."
            )
        lowered = stage.lower() if isinstance(stage, jax.stages.Traced) else stage
        if isinstance(lowered, jax.stages.Compiled):
            return _described(lowered)
    elif target is not None:
        return _compile_for(target, fn, args, kwargs)
    else:
        lowered = _trace(fn, args, kwargs).lower()
    # A program from the compile cache carries the records of whichever process compiled it.
    with private_api.metadata_in_cache_key():
        return _described(lowered.compile())


def _described(compiled: jax.stages.Compiled) -> Program:
    shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    devices = shardings[0].device_set if shardings else {jax.local_devices()[0]}
    device = min(devices, key=lambda device: device.id)
    present = device in jax.local_devices()
    limit = (device.memory_stats() or {}).get("bytes_limit") if present else None
    return Program(compiled, hardware_of(device), _axes(_meshes(shardings)), len(devices), limit)


def _trace(fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> jax.stages.Traced:
    if not callable(fn):
        raise TypeError(f"Expected a function, and got a {type(fn).__name__}.")
    if not (hasattr(fn, "trace") and hasattr(fn, "lower")):
        if _is_module(fn):  # Its weights are arguments too.
            fn, args = operator.call, (fn, *args)
        if _holds_nnx((args, kwargs)):
            fn = sys.modules["flax.nnx"].jit(fn)
        elif any(map(_is_module, jax.tree.leaves((args, kwargs), is_leaf=_is_module))):
            fn, (args, kwargs) = _of_arrays(fn, (args, kwargs))
        else:
            fn = jax.jit(fn)
    return private_api.jax_stage_of(fn.trace(*args, **kwargs))


def _is_module(node: Any) -> bool:
    return callable(node) and not jax.tree_util.all_leaves([node])


def _of_arrays(fn: Any, arguments: Any) -> tuple[Any, Any]:
    """`fn` under `jit`, and its arguments. As Equinox expects, leaves that are no arrays are static."""
    tree: Any
    leaves, tree = jax.tree.flatten(arguments)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        traced = tree.flatten_up_to((args, kwargs))
        args, kwargs = tree.unflatten(own if x is None else x for own, x in zip(leaves, traced, strict=True))
        return fn(*args, **kwargs)

    return jax.jit(call), tree.unflatten(leaf if hasattr(leaf, "dtype") else None for leaf in leaves)


def takes_a_model(arguments: Any) -> bool:
    """Whether there is an NNX model among a step's arguments, or a Linen model's variables or state."""
    keys = (key for path, _ in jax.tree.leaves_with_path(arguments) for key in path)
    return _holds_nnx(arguments) or any(jax.tree_util.keystr((key,), simple=True) == "params" for key in keys)


def _holds_nnx(tree: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return False

    def is_object(node: Any) -> bool:
        return isinstance(node, nnx.Pytree)

    return any(map(is_object, jax.tree.leaves(tree, is_leaf=is_object)))


def _meshes(shardings: list[Any]) -> list[Mesh | AbstractMesh]:
    found = [sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding)]
    found += [jax.sharding.get_abstract_mesh(), private_api.legacy_mesh()]
    return [mesh for mesh in found if not mesh.empty]


def _axes(meshes: list[Mesh | AbstractMesh]) -> tuple[tuple[str, int], ...]:
    return tuple(meshes[0].shape_tuple) if meshes else ()


def _compile_for(target: Target, fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Program:
    """Traces on the caller's own mesh, which the function may close over, and lowers for the target."""
    meshes = _meshes([_sharding_of(leaf) for leaf in jax.tree.leaves((args, kwargs))])
    with contextlib.ExitStack() as stack:
        stack.enter_context(options.changed(target=Target(target.model).hardware))
        # Pallas asks the mesh which chip it is lowering for.
        device = Mesh(Target(target.model).devices(), "device").abstract_mesh.abstract_device
        one_chip = AbstractMesh((), (), abstract_device=device)
        if target.chip.platform == "tpu":
            stack.enter_context(private_api.cpu_described_as_tpu(lambda: _tpu_info(one_chip)))
        if not meshes:
            stack.enter_context(jax.sharding.use_abstract_mesh(one_chip))
        elif not any(isinstance(mesh, Mesh) for mesh in meshes) and private_api.concrete_mesh().empty:
            args, kwargs = stack.enter_context(_on_devices(_sized(target, meshes[0].size), (args, kwargs)))
        lowered = _trace(fn, args, kwargs).lower(lowering_platforms=(target.chip.platform,))
        count, shardings = private_api.devices_and_shardings_of(lowered)
        used = _sized(target, count)
        with private_api.metadata_in_cache_key():
            executable = private_api.compile_for_devices(lowered, used.devices())
    axes = _axes([*meshes, *_meshes(shardings)])
    return Program(executable, used.hardware, axes, count, target.chip.memory_bytes, target)


def _tpu_info(one_chip: AbstractMesh) -> Any:
    from jax.experimental.pallas import tpu

    device = one_chip.abstract_device
    with jax.sharding.use_abstract_mesh(jax.sharding.get_abstract_mesh().update(abstract_device=device)):
        return tpu.get_tpu_info()


def _sized(target: Target, count: int) -> Target:
    """A program for one device is compiled for one. The report says that the rest would be idle."""
    if count > 1 and target.count not in (None, count):
        raise TargetError(
            f"The program's mesh has {count} devices, and the target {target} has {target.count}. Use "
            f"target='{target.model}x{count}', or shard the arguments over a jax.sharding.AbstractMesh of "
            f"{target.count}."
        )
    return Target(target.model, count)


def _sharding_of(leaf: Any) -> Any:
    return getattr(leaf, "sharding", None)


@contextlib.contextmanager
def _on_devices(target: Target, tree: Any) -> Iterator[Any]:
    """Gives the target's devices to the abstract meshes: those of the arguments, and the one that is set."""

    def concrete(mesh: Any) -> Mesh:
        return Mesh(np.reshape(target.devices(), mesh.axis_sizes), mesh.axis_names, mesh.axis_types)

    def moved(leaf: Any) -> Any:
        sharding = _sharding_of(leaf)
        if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
            return leaf
        mesh = concrete(sharding.mesh)
        # A sharding on absent devices forgets its memory kind.
        on_host = sharding.memory_kind not in (None, "device")
        return leaf.update(sharding=sharding.update(mesh=mesh.abstract_mesh if on_host else mesh))

    active = jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(active if active.empty else concrete(active).abstract_mesh):
        yield jax.tree.map(moved, tree)
