"""The primitives of one call: forward, forward with residuals, and backward.

The backend is chosen while tracing, since the residuals depend on it. Two things can overrule that choice
later: the program is lowered for another platform, or the compiler hands over a shard that the backend
refuses. So the backward primitive is always given the operands too. If the choice stands, XLA drops them
unused; if not, the residuals are placeholders that XLA drops, and the pass starts again from the operands.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from shunter.runtime import private_api, records
from shunter.runtime.hardware import HOST, Hardware
from shunter.runtime.intercept import interceptors
from shunter.runtime.kernel import shard_code
from shunter.runtime.kernel.backend import XLA, interpreter_mode
from shunter.runtime.kernel.choice import Choice, choose
from shunter.runtime.kernel.primitive import Arrays, Function, KernelPrimitive, Tangents, is_float
from shunter.runtime.kernel.request import flatten
from shunter.runtime.kernel.residuals import Residuals, residuals_of
from shunter.runtime.sharding.layout import Axes, InputSharding
from shunter.runtime.sharding.partitioning import Partition, ShardProgram
from shunter.runtime.sharding.rules import ELLIPSIS, Dims, Shape, is_leading


def saveable(op: str, arrays: Arrays) -> list[jax.Array]:
    return [checkpoint_name(array, f"shunter.{op}") for array in arrays]


@dataclasses.dataclass(frozen=True)
class Deferral:
    """What is known, while tracing, of shards that are reached only when the program is lowered."""

    has_mesh: bool
    likely: Choice  # What would serve some split of the arrays.
    axes: Mapping[str, Axes] | None = None  # If None, the compiler decides.


class Call:
    """One call on fixed shapes: those of a shard, or with `deferral` those of the whole arrays."""

    def __init__(self, choice: Choice, redo: Callable[..., Any], deferral: Deferral | None = None) -> None:
        """`redo` calls the op again on other operands, for `vmap`."""
        self.choice, self.request, self.redo, self.deferral = choice, choice.request, redo, deferral
        self.partitioned = deferral is not None
        surely_split = deferral is not None and deferral.has_mesh
        layout, code = choice.layout, choice.backend.code
        self.operands = [layout.shard(dims) for dims in self.request.operands]
        self.results = [layout.shard(dims) for dims in self.request.results]
        self.complete = [
            frozenset(layout.absent(dims)) & frozenset(layout.used(choice.own))
            for dims in self.request.results
        ]
        self.saves = code.vjp is not None and (code.residuals is not None or not surely_split)
        self.has_placeholders = False
        self.forward = _Forward(self)

    @functools.cached_property
    def saving(self) -> "_Saving":
        return _Saving(self)

    @functools.cached_property
    def backward(self) -> "_Backward":
        return _Backward(self)

    @contextlib.contextmanager
    def context(self, choice: Choice | None = None) -> Iterator[None]:
        interpreter = (choice or self.choice).interpreter
        with self.request.context(), private_api.varying_axes_unchecked(), interpreter_mode(interpreter):
            yield

    def trace(
        self, function: Callable[..., Any], shapes: Sequence[Shape], choice: Choice | None = None
    ) -> Any:
        """The jaxpr, and the shapes of the results."""
        if self.request.nonce is None and (intercepted := interceptors.reason()):
            raise RuntimeError(
                f"A pass of {self.request.op} is traced while {intercepted}, and the op was called before "
                "that. Later calls would reuse the trace. Call the op and its gradient on the same side."
            )
        with self.context(choice):
            jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
            return self._checked(jaxpr), results

    def _checked(self, jaxpr: Any) -> Any:
        if any(isinstance(constant, jax.core.Tracer) for constant in jaxpr.consts):
            raise TypeError(
                f"A function given to {self.request.op} closes over a traced array, such as a parameter, and "
                "no gradient could reach it. Pass it as an operand, or apply it outside the op."
            )
        return private_api.without_refs(jaxpr)

    @functools.cached_property
    def traced_saving(self) -> tuple[Any, Any]:
        return self.trace(lambda *operands: shard_code.forward_saving(self.choice, operands), self.operands)

    @functools.cached_property
    def likely_jaxpr(self) -> Any:
        """Every pass of the backend that is likely to serve a shard."""
        assert self.deferral is not None
        choice = self.deferral.likely

        def passes(*operands: jax.Array) -> None:
            results = shard_code.forward(choice, operands)
            if choice.backend.code.vjp is not None:
                shard_code.backward_afresh(choice, operands, list(filter(is_float, results)))

        shards = [shard for shard in choice.shards if shard is not None]
        with self.context(choice), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            jaxpr = self._checked(jax.make_jaxpr(passes, axis_env=list(choice.layout.mesh))(*shards))
        return private_api.without_named_axes(jaxpr)

    @functools.cached_property
    def residuals(self) -> Residuals:
        return residuals_of(self.choice, *self.traced_saving) if self.saves else Residuals()

    def settle(self, platform: str, input_sharding: InputSharding | None = None) -> Choice:
        """The choice that holds, now that the platform, and perhaps the shards, are known."""
        request = self.request
        moved = platform != request.hardware.platform and not request.options.on_host
        if moved:
            request = dataclasses.replace(
                request, hardware=HOST if platform == "cpu" else Hardware(platform, platform)
            )
        choice = (
            choose(request, input_sharding or self.choice.input_sharding)
            if moved or input_sharding
            else self.choice
        )
        if moved and not input_sharding and choice.layout.axes != self.choice.layout.axes:
            choice = shard_code.plain_twin(self.choice)
        if moved or self.partitioned:
            choice.announce()
        return choice

    def keeps_residuals(self, choice: Choice) -> bool:
        """Whether `choice` makes and takes the residuals that were laid out while tracing."""
        if choice is self.choice or not self.saves:
            return self.saves
        declared = choice.backend.code.residuals is not None
        return self.partitioned and declared and choice.backend is self.choice.backend

    def portable(self, *operands: jax.Array) -> Arrays:
        backend = self.choice.backend
        if backend.name != XLA and backend.code.vjp is not None:
            raise NotImplementedError(
                f"{self.request.op}'s backend {backend.name!r} has only a first derivative, in reverse mode. "
                "For jvp or a second derivative, pass implementation='xla'."
            )
        twin = shard_code.plain_twin(self.choice)
        with self.request.context(), records.mark(self.choice.record()):
            return shard_code.forward(twin, operands)


class _Pass(KernelPrimitive):
    """What the three passes share. Each gives `run`, from shards to shards, for whichever choice holds."""

    def __init__(
        self, call: Call, name: str, inputs: Sequence[Dims], outputs: Sequence[Dims], **kw: Any
    ) -> None:
        self.call, self._input_dims, self._output_dims = call, inputs, outputs
        shard = call.choice.layout.shard
        label = f"{call.request.op}.{call.choice.backend.name}.{name}"
        super().__init__(label, [shard(d) for d in inputs], [shard(d) for d in outputs], **kw)
        self.can_vmap = all(backend.name == XLA for backend in call.request.backends) or (
            call.choice.backend.name == XLA and not call.partitioned
        )
        if deferral := call.deferral:
            self.knows_axes = deferral.axes is not None
            self.partition = Partition(
                tuple(inputs),
                tuple(outputs),
                call.request.rule.split | call.choice.own | deferral.likely.own,
                self._plan,
                lambda: self.jaxpr if deferral.likely is call.choice else call.likely_jaxpr,
                deferral.has_mesh,
                deferral.axes,
            )

    def run(self, choice: Choice, *args: jax.Array) -> Arrays:
        raise NotImplementedError

    def across_devices(self, choice: Choice, *args: jax.Array) -> Arrays:
        """`run`, with the sums over devices that `shard_map` and its transpose would otherwise supply."""
        raise NotImplementedError

    @functools.cached_property
    def jaxpr(self) -> Any:
        choice = self.call.choice
        return None if choice.error else self.call.trace(functools.partial(self.run, choice), self.inputs)[0]

    def effects(self) -> core.Effects:
        jaxpr = self.call.likely_jaxpr if self.knows_axes else self.jaxpr
        return core.no_effects if jaxpr is None else jaxpr.effects

    def context(self) -> contextlib.AbstractContextManager[Any]:
        return self.call.context()

    def code(self, platform: str) -> Function:
        choice = self.call.settle(platform)
        stands = choice is self.call.choice
        run = functools.partial(self.run, choice)
        jaxpr = self.jaxpr if stands else self.call.trace(run, self.inputs, choice)[0]

        def marked(*args: jax.Array) -> Arrays:
            with records.mark(choice.record()):
                return core.jaxpr_as_fun(jaxpr)(*args)

        return marked

    def _plan(self, platform: str, input_sharding: InputSharding) -> ShardProgram:
        call = self.call
        choice = call.settle(platform, dataclasses.replace(input_sharding, operands=len(call.operands)))
        again = choice.backend.code.vjp is not None and choice.backend.code.residuals is None
        notes = ["a backward pass runs fwd again, since residuals= is not declared"] if again else []
        notes += filter(None, [call.deferral.likely.input_sharding.note] if call.deferral else [])

        def on_shards(*args: jax.Array) -> Arrays:
            with call.context(choice):
                taken = [choice.layout.take(d, x) for d, x in zip(self._input_dims, args, strict=True)]
                return self.across_devices(choice, *taken)

        inputs, outputs = ([*map(choice.layout.spec, dims)] for dims in (self._input_dims, self._output_dims))
        return ShardProgram(inputs, outputs, on_shards, choice.record(*notes))


def sum_results(choice: Choice, results: Arrays) -> list[jax.Array]:
    """Sums each result over the devices that split a dimension which it lacks."""
    layout, summed = choice.layout, []
    for dims, result in zip(choice.request.results, results, strict=True):
        axes = tuple(axis for axis in layout.absent(dims) if axis not in layout.used(choice.own))
        summed.append(jax.lax.psum(result, axes).astype(result.dtype) if axes else result)
    return summed


def _sum_gradient(choice: Choice, dims: Dims, gradient: jax.Array) -> jax.Array:
    gradient, axes = choice.layout.put_back(dims, gradient), choice.layout.absent(dims)
    return jax.lax.psum(gradient, axes) if axes else gradient


def _one_later(dim: str) -> str:
    return f"{ELLIPSIS}{int(dim.removeprefix(ELLIPSIS)) + 1}" if is_leading(dim) else dim


class _Forward(_Pass):
    def __init__(self, call: Call) -> None:
        super().__init__(call, "forward", call.request.operands, call.request.results, complete=call.complete)

    def run(self, choice: Choice, *args: jax.Array) -> Arrays:
        return shard_code.forward(choice, args)

    def across_devices(self, choice: Choice, *args: jax.Array) -> Arrays:
        return sum_results(choice, self.run(choice, *args))

    def portable(self, *args: jax.Array) -> Arrays:
        return self.call.portable(*args)

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        outputs, moved = self.call.saving.jvp(primals, tangents)
        return outputs[: len(self.outputs)], moved[: len(self.outputs)]

    def pull_back(self, primals: Arrays, saved: Arrays, cotangents: Arrays) -> Arrays:
        return self.call.backward(*primals, *saved, *cotangents)

    def vmap(self, args: Arrays, batched: tuple[bool, ...], size: int, axes: Axes) -> Arrays:
        """One larger call, if the new dimension can join `...`."""
        call, request = self.call, self.call.request
        terms = [t for t, s in zip(request.rule.operands, request.shapes, strict=True) if s is not None]
        leads = [term[:1] == (ELLIPSIS,) for term in terms]
        joins = (
            not call.choice.sees_axes
            and any(backend.is_reference for backend in request.backends)
            and all(term[:1] == (ELLIPSIS,) for term in request.rule.results)
            and all(
                lead or not (b or ELLIPSIS in t) for lead, b, t in zip(leads, batched, terms, strict=True)
            )
        )
        if not joins:
            return super().vmap(args, batched, size, axes)
        grown = [
            jnp.broadcast_to(x, (size, *x.shape)) if lead and not b else x
            for x, lead, b in zip(args, leads, batched, strict=True)
        ]
        known = call.deferral.axes if call.deferral else None
        if known is not None:
            known = {_one_later(dim): split for dim, split in known.items()} | {f"{ELLIPSIS}0": axes}
        return call.redo(request, grown, known)


class _Saving(_Pass):
    def __init__(self, call: Call) -> None:
        outputs = (*call.request.results, *call.residuals.extra)
        super().__init__(call, "fwd", call.request.operands, outputs, complete=call.complete)

    def run(self, choice: Choice, *args: jax.Array) -> Arrays:
        call, residuals = self.call, self.call.residuals
        if choice is call.choice and call.saves:
            jaxpr, shapes = call.traced_saving
            results, saved = jax.tree.unflatten(jax.tree.structure(shapes), core.jaxpr_as_fun(jaxpr)(*args))
        else:
            results, saved = shard_code.forward_saving(choice, args)
        if call.keeps_residuals(choice):
            leaves = flatten(saved)[0]
            return [*results, *(leaves[number] for number in residuals.extra_leaves)]
        call.has_placeholders |= call.partitioned and call.saves
        # NaN, so that a placeholder can never pass for a residual.
        shards = [choice.layout.shard(dims) for dims in residuals.extra]
        return [*results, *(jax.lax.full(s.shape, jnp.nan if is_float(s) else 0, s.dtype) for s in shards)]

    def across_devices(self, choice: Choice, *args: jax.Array) -> Arrays:
        call, outputs = self.call, self.run(choice, *args)
        results, extra = outputs[: len(call.results)], list(outputs[len(call.results) :])
        formed = dict(call.residuals.formed)
        for index, dims in enumerate(call.residuals.extra):
            put_back = choice.layout.put_back(dims, extra[index])
            shared = index in formed or put_back.shape != extra[index].shape
            extra[index] = _sum_gradient(choice, dims, extra[index]) if index in formed else put_back
            if shared and index not in formed:
                call.has_placeholders = True  # Devices hold different entries of it, which no spec can say.
        return [*sum_results(choice, results), *extra]

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        # Residuals get no tangent: a second derivative starts again from the operands.
        call = self.call
        outputs = saveable(call.request.op, self(*primals))
        saved = [outputs[index] for index in call.backward.saved]
        return outputs, [
            *call.forward.tangents(primals, saved, tangents),
            *[None] * len(call.residuals.extra),
        ]


class _Backward(_Pass):
    def __init__(self, call: Call) -> None:
        request, count = call.request, len(call.operands)
        # The outputs of `_Saving` that the backend reads.
        self.saved = sorted({i - count for i in call.residuals.sources if i is not None and i >= count})
        outputs = (*request.results, *call.residuals.extra)
        cotangents = [dims for dims in request.results if is_float(dims.shape)]
        inputs = (*request.operands, *(outputs[index] for index in self.saved), *cotangents)
        super().__init__(call, "bwd", inputs, [dims for dims in request.operands if is_float(dims.shape)])

    def _parts(self, args: Arrays) -> tuple[Arrays, Arrays, Arrays]:
        count = len(self.call.operands)
        return args[:count], args[count : count + len(self.saved)], args[count + len(self.saved) :]

    def _uses_residuals(self, choice: Choice) -> bool:
        # The compiler partitions a forward pass before its backward pass, so the flag is set by now.
        stale = self.call.has_placeholders and choice is not self.call.choice
        return self.call.keeps_residuals(choice) and not stale

    def run(self, choice: Choice, *args: jax.Array) -> Arrays:
        operands, saved, cotangents = self._parts(args)
        if not self._uses_residuals(choice):
            return shard_code.backward_afresh(choice, operands, cotangents)
        found: dict[int | None, jax.Array] = dict(enumerate(operands))
        found |= {index + len(operands): array for index, array in zip(self.saved, saved, strict=True)}
        residuals = self.call.residuals
        return shard_code.backward(
            choice, residuals.tree.unflatten(map(found.get, residuals.sources)), cotangents
        )

    def across_devices(self, choice: Choice, *args: jax.Array) -> Arrays:
        call = self.call
        summed = {operand for _, operand in call.residuals.formed} if self._uses_residuals(choice) else set()
        floats = [(i, dims) for i, dims in enumerate(call.request.operands) if is_float(dims.shape)]
        return [
            gradient if operand in summed else _sum_gradient(choice, dims, gradient)
            for (operand, dims), gradient in zip(floats, self.run(choice, *args), strict=True)
        ]

    def portable(self, *args: jax.Array) -> Arrays:
        operands, _, cotangents = self._parts(args)
        return self.call.forward.portable_pullback(*operands, *cotangents)
