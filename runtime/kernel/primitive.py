"""The JAX primitive that carries one pass of a kernel, and its rules for `jit`, `jvp`, `grad` and `vmap`.

`custom_vjp` would not do. It fixes the code while tracing, but the platform of a program and the shards on an
Auto mesh are known only later; it has no forward mode; and `vmap` looks inside it, at calls that may have no
batching rule. A primitive is opaque until it is lowered.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from shunter.runtime import private_api
from shunter.runtime.sharding import partitioning
from shunter.runtime.sharding.layout import Axes
from shunter.runtime.sharding.partitioning import Partition
from shunter.runtime.sharding.rules import Shape

Arrays = Sequence[jax.Array]
Tangents = Sequence[jax.Array | None]  # None stands for zero.
Function = Callable[..., Arrays]


def is_float(shape: Any) -> bool:
    return jax.dtypes.issubdtype(shape.dtype, jnp.inexact)


class KernelPrimitive:
    """A function of flat arrays. Its code is traced with no varying axes, so backends need not track them."""

    partition: Partition | None = None  # Set if the shards are reached only while lowering.
    knows_axes = False  # Whether their split is known all the same.
    can_vmap = True  # Whether JAX can batch the code. If not, `vmap` becomes a loop.

    def __init__(
        self,
        name: str,
        inputs: Sequence[Shape],
        outputs: Sequence[Shape],
        complete: Sequence[frozenset[str]] = (),
    ) -> None:
        """`complete` gives, for the first outputs, the mesh axes along which each is the same everywhere."""
        self.name, self.inputs, self.outputs = name, tuple(inputs), tuple(outputs)
        self.complete = (*complete, *[frozenset[str]()] * (len(outputs) - len(complete)))

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *args: jax.Array) -> list[jax.Array]:
        primitive = _local_p
        if self.partition is not None and not self.knows_axes:
            primitive = _partitioned_p if self.partition.has_mesh else _meshless_p
        return primitive.bind(*args, kernel_primitive=self)

    def code(self, platform: str) -> Function:
        """What to run on inputs that are not split any further."""
        return self.portable

    def portable(self, *args: jax.Array) -> Arrays:
        """The same function in JAX that can be differentiated."""
        raise NotImplementedError

    def effects(self) -> core.Effects:
        return core.no_effects

    def context(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        return self(*primals), self.tangents(primals, (), tangents)

    def tangents(self, primals: Arrays, saved: Arrays, tangents: Tangents) -> Tangents:
        moving = tuple(tangent is not None for tangent in tangents)
        kernel_primitive = self._tangent_primitive(moving, tuple(Shape(x.shape, x.dtype) for x in saved))
        # Were a shared weight cast too, it would be kept for the backward pass after its all-gather.
        given = vary_alike([tangent for tangent in tangents if tangent is not None], primals)
        results = iter(kernel_primitive(*primals, *saved, *given))
        return [next(results) if is_float(output) else None for output in self.outputs]

    def pull_back(self, primals: Arrays, saved: Arrays, cotangents: Arrays) -> Arrays:
        """From a cotangent for each float output to a gradient for each float input."""
        return self._pullback_primitive(*primals, *cotangents)

    def portable_pullback(self, *primals_and_cotangents: jax.Array) -> Arrays:
        return self._pullback_primitive.portable(*primals_and_cotangents)

    def transpose(self, args: Tangents, cotangents: Arrays) -> Tangents:
        """For a primitive that is linear in the arguments that are None."""
        raise NotImplementedError(f"{self.name} is not linear, so it cannot be transposed.")

    def vmap(self, args: Arrays, batched: tuple[bool, ...], size: int, axes: Axes) -> Arrays:
        """`axes` are the mesh axes that are known to split the new dimension."""
        return self._mapped_primitive(batched, size, axes)(*args)

    # The derived primitives are kept, so that equal calls are lowered once.
    @functools.cached_property
    def _tangent_primitive(self) -> Callable[..., "KernelPrimitive"]:
        return functools.cache(functools.partial(_Tangent, self))

    @functools.cached_property
    def _mapped_primitive(self) -> Callable[..., "KernelPrimitive"]:
        return functools.cache(functools.partial(_Mapped, self))

    @functools.cached_property
    def _pullback_primitive(self) -> "KernelPrimitive":
        return _Pullback(self)

    @functools.cached_property
    def jitted(self) -> Function:
        def kernel(*args: jax.Array) -> Arrays:
            return self(*args)

        return jax.jit(kernel)


def over_floats(function: Function, args: Arrays) -> tuple[Function, list[jax.Array]]:
    """`function` from its float inputs to its float outputs, and those inputs."""

    def of_floats(*floats: jax.Array) -> Arrays:
        given = iter(floats)
        return [out for out in function(*(next(given) if is_float(x) else x for x in args)) if is_float(out)]

    return of_floats, [x for x in args if is_float(x)]


class _Tangent(KernelPrimitive):
    """Maps tangents through `parent`. Reverse mode transposes it; only forward mode ever runs it."""

    def __init__(self, parent: KernelPrimitive, moving: tuple[bool, ...], saved: tuple[Shape, ...]) -> None:
        tangents = [shape for shape, moves in zip(parent.inputs, moving, strict=True) if moves]
        floats = [i for i, output in enumerate(parent.outputs) if is_float(output)]
        super().__init__(
            f"tangent({parent})",
            (*parent.inputs, *saved, *tangents),
            [parent.outputs[i] for i in floats],
            [parent.complete[i] for i in floats],
        )
        self.knows_axes = parent.knows_axes
        self._parent, self._primals, self._known = parent, len(moving), len(moving) + len(saved)
        self._moving = [moves for shape, moves in zip(parent.inputs, moving, strict=True) if is_float(shape)]

    def portable(self, *args: jax.Array) -> Arrays:
        function, floats = over_floats(self._parent.portable, args[: self._primals])
        given = iter(args[self._known :])
        tangents = [
            next(given) if moves else jnp.zeros_like(x) for x, moves in zip(floats, self._moving, strict=True)
        ]
        return jax.jvp(function, floats, tangents)[1]

    def transpose(self, args: Any, cotangents: Arrays) -> Tangents:
        primals, saved = args[: self._primals], args[self._primals : self._known]
        gradients = self._parent.pull_back(primals, saved, cotangents)
        return [None] * self._known + [g for g, moves in zip(gradients, self._moving, strict=True) if moves]


class _Pullback(KernelPrimitive):
    def __init__(self, parent: KernelPrimitive) -> None:
        inputs = (*parent.inputs, *filter(is_float, parent.outputs))
        super().__init__(f"pullback({parent})", inputs, list(filter(is_float, parent.inputs)))
        self._parent = parent

    def portable(self, *args: jax.Array) -> Arrays:
        parent, count = self._parent, len(self._parent.inputs)
        function, floats = over_floats(parent.portable, args[:count])
        complete = [axes for axes, out in zip(parent.complete, parent.outputs, strict=True) if is_float(out)]
        # With varying axes untracked, every copy of a complete output would pull its cotangent back.
        shares = [
            cotangent / jax.lax.axis_size(tuple(axes)) if axes else cotangent
            for cotangent, axes in zip(args[count:], complete, strict=True)
        ]
        return jax.vjp(function, *floats)[1](shares)


class _Mapped(KernelPrimitive):
    """`parent` for each entry along a new first dimension."""

    def __init__(self, parent: KernelPrimitive, batched: tuple[bool, ...], size: int, axes: Axes) -> None:
        def grown(shape: Shape) -> Shape:
            return Shape((size, *shape.shape), shape.dtype)

        inputs = [grown(shape) if b else shape for shape, b in zip(parent.inputs, batched, strict=True)]
        super().__init__(
            f"vmap({parent})", inputs, [grown(shape) for shape in parent.outputs], parent.complete
        )
        self._parent, self._batched, self._axes = parent, batched, [0 if b else None for b in batched]
        self.can_vmap = parent.can_vmap
        self.knows_axes = parent.knows_axes
        self._vmap = functools.partial(jax.vmap, spmd_axis_name=axes if self.knows_axes and axes else None)
        if parent.partition is not None:
            self.partition = parent.partition.mapped(batched, size, axes, self._map)

    def _map(self, function: Function) -> Function:
        if self.can_vmap:
            return jax.vmap(function, in_axes=tuple(self._axes))

        def loop(*args: jax.Array) -> Arrays:
            def one(entries: Tangents) -> Arrays:
                return function(
                    *(x if entry is None else entry for x, entry in zip(args, entries, strict=True))
                )

            mapped = [x if b else None for x, b in zip(args, self._batched, strict=True)]
            if len(jax.tree.leaves(mapped)[0]) == 1:  # XLA would undo the loop, and drop the call's record.
                return [x[None] for x in one(jax.tree.map(lambda x: x[0], mapped))]
            return jax.lax.map(one, mapped)

        return loop

    def code(self, platform: str) -> Function:
        return self._map(self._parent.code(platform))

    def portable(self, *args: jax.Array) -> Arrays:
        return jax.vmap(self._parent.portable, in_axes=tuple(self._axes))(*args)

    def effects(self) -> core.Effects:
        return self._parent.effects()

    def context(self) -> contextlib.AbstractContextManager[Any]:
        return self._parent.context()

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        return self._vmap(self._parent.jvp, in_axes=(self._axes, self._axes))(list(primals), list(tangents))

    def transpose(self, args: Tangents, cotangents: Arrays) -> Tangents:
        gradients = self._vmap(self._parent.transpose, in_axes=(self._axes, 0))(list(args), list(cotangents))
        return [g if g is None or b else g.sum(0) for g, b in zip(gradients, self._batched, strict=True)]


def _varying(aval: Any) -> frozenset[str]:
    return aval.manual_axis_type.varying


def vary_alike(args: Arrays, others: Arrays = ()) -> Arrays:
    """Under `shard_map`, the transpose of this cast sums the gradient of an operand that devices share."""
    axes = [_varying(jax.typeof(x)) for x in args]
    every = frozenset[str]().union(*axes, *(_varying(jax.typeof(x)) for x in others))
    return [
        x if own == every else jax.lax.pcast(x, tuple(sorted(every - own, key=str)), to="varying")
        for x, own in zip(args, axes, strict=True)
    ]


def _abstract_eval(*avals: Any, kernel_primitive: KernelPrimitive) -> tuple[list[Any], core.Effects]:
    meshes = (aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty)
    whole = jax.NamedSharding(next(meshes, jax.sharding.get_abstract_mesh()), jax.P())
    varying = frozenset[str]().union(*map(_varying, avals))
    outputs = [
        jax.core.ShapedArray(
            output.shape,
            output.dtype,
            sharding=whole,
            manual_axis_type=jax.sharding.ManualAxisType(varying=varying - complete),
        )
        for output, complete in zip(kernel_primitive.outputs, kernel_primitive.complete, strict=True)
    ]
    return outputs, kernel_primitive.effects()


def _run_eagerly(*args: jax.Array, kernel_primitive: KernelPrimitive) -> Arrays:
    with jax.disable_jit(False):
        return kernel_primitive.jitted(*args)


def _jvp(
    primals: Arrays, tangents: Sequence[Any], *, kernel_primitive: KernelPrimitive
) -> tuple[Arrays, list[Any]]:
    given = [
        None if isinstance(t, ad.Zero) or not is_float(x) else t
        for x, t in zip(primals, tangents, strict=True)
    ]
    outputs, moved = kernel_primitive.jvp(primals, given)
    zeros = [ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs]
    return outputs, [zero if tangent is None else tangent for zero, tangent in zip(zeros, moved, strict=True)]


def _transpose(cotangents: Sequence[Any], *args: Any, kernel_primitive: KernelPrimitive) -> Tangents:
    known = [None if ad.is_undefined_primal(x) else x for x in args]
    gradients = kernel_primitive.transpose(
        known, [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    )
    return [gradient if x is None else None for x, gradient in zip(known, gradients, strict=True)]


def _batch(
    axis: Any, args: Arrays, dims: Sequence[int | None], *, kernel_primitive: KernelPrimitive
) -> tuple[Arrays, list[Any]]:
    if all(dim is None for dim in dims):
        return kernel_primitive(*args), [None] * len(kernel_primitive.outputs)
    moved = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims, strict=True)]
    size = next(x.shape[0] for x, dim in zip(moved, dims, strict=True) if dim is not None)
    batched = tuple(dim is not None for dim in dims)
    return kernel_primitive.vmap(moved, batched, size, private_api.vmapped_mesh_axes(axis)), [0] * len(
        kernel_primitive.outputs
    )


@contextlib.contextmanager
def untracked(kernel_primitive: KernelPrimitive) -> Iterator[None]:
    with private_api.varying_axes_unchecked(), kernel_primitive.context():
        yield


def _lower(
    partitioned: bool, ctx: mlir.LoweringRuleContext, *values: Any, kernel_primitive: KernelPrimitive
) -> Any:
    platform = (ctx.platforms or ctx.module_context.platforms)[0]
    avals: Any = ctx.avals_in
    plain = [aval.update(manual_axis_type=jax.sharding.ManualAxisType()) for aval in avals]
    # `custom_partitioning` needs devices: ours, or one inside a backend, as in JAX's cuDNN attention.
    inner = private_api.with_stand_in_devices(dataclasses.replace(ctx, avals_in=plain))
    if kernel_primitive.partition is not None and kernel_primitive.knows_axes:
        function = partitioning.on_known_shards(platform, kernel_primitive.partition)
    elif not partitioned or kernel_primitive.partition is None:
        function = kernel_primitive.code(platform)
    elif partitioning.has_shards_to_decide(ctx):
        function = partitioning.partitioned(inner, platform, kernel_primitive.partition)
    else:
        function = functools.partial(_local_p.bind, kernel_primitive=kernel_primitive)
    with untracked(kernel_primitive):
        results = mlir.lower_fun(function, multiple_results=True)(inner, *values)
    ctx.set_tokens_out(inner.tokens_out)
    return results


def _primitive(name: str, partitioned: bool) -> core.Primitive:
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_run_eagerly)
    primitive.def_effectful_abstract_eval(_abstract_eval)
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    batching.fancy_primitive_batchers[primitive] = _batch
    # The compiler may split equal calls differently, so each needs a record of its own.
    mlir.register_lowering(primitive, functools.partial(_lower, partitioned), cacheable=not partitioned)
    return primitive


_local_p = _primitive("shunter_kernel", partitioned=False)
_partitioned_p = _primitive("shunter_partitioned_kernel", partitioned=True)
# With no mesh set, JAX finds the mesh among the program's shardings, for a primitive that asks for devices.
_meshless_p = _primitive("shunter_meshless_kernel", partitioned=True)
private_api.lower_with_devices(_meshless_p)
