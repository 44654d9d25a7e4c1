"""One device's part of a site: a custom call, or JAX's callback on a platform that has no handler."""

import collections
import dataclasses
import hashlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.extend import core
from jax.interpreters import mlir

from shunter import _native
from shunter.runtime import options, private_api, records
from shunter.runtime.host import library, values
from shunter.runtime.host.site import Arrays, Place, Site
from shunter.runtime.private_api.host_effects import ORDERED, effects_of

TICKET = values.Shape((), jnp.int32)


class _Registration:
    """Programs that name `id` can be compiled while this lives. They then keep the function themselves.

    The id follows from the site's name and from how often it came before. So a script lowers to the same text
    in each run, and finds its programs in the persistent compile cache.
    """

    def __init__(self, site: Site, place: Place, record: records.Callback) -> None:
        run, dtypes, results = site.native_function(place), site.host_dtypes(place), len(site.results)
        self._handle = None
        while self._handle is None:
            self.id = int.from_bytes(hashlib.sha256(f"{site} {next(_seen[str(site)])}".encode()).digest()[:7])
            self._handle = _native.register(
                self.id, run, dtypes, results, site.on_device, place.peers > 1, place.muted_devices
            )
        records.callbacks[str(self.id)] = record


_seen: dict[str, Iterator[int]] = collections.defaultdict(lambda: itertools.count(1))
_registrations: weakref.WeakValueDictionary[Any, _Registration] = weakref.WeakValueDictionary()
# What is lowered for `custom_partitioning` has no program yet to keep it alive.
_lowered_for_shards: collections.deque[_Registration] = collections.deque(maxlen=4096)


def platform_of(ctx: mlir.LoweringRuleContext) -> str:
    return (ctx.platforms or ctx.module_context.platforms)[0]


def run(site: Site, place: Place, wires: Arrays, ticket: jax.Array | None = None) -> Arrays:
    """Returns the results' wires. Given a ticket, it runs after the ticket is made, and returns one last."""
    results, platform = tuple(map(values.wire_shape, site.results)), place.platform
    notes = [place.note] if place.note else []
    if platform not in library.PLATFORMS:
        notes.append(f"JAX's own callback, since there is no handler for {platform}")
    elif site.on_device and platform == "cuda":
        notes.append("on the device's own buffers")
    crosses = not (site.on_device and platform == "cuda")
    sizes = (values.size_in_bytes(x) * crosses for x in (wires[: len(site.arguments.dtypes)], results))
    record = records.Callback(site.kind, site.function.name, "; ".join(notes), *sizes)
    with records.call_site(), records.mark(record):
        if ticket is not None:
            wires, results = [*wires, ticket], (*results, TICKET)
        # On a GPU, XLA would fuse the call with a slice before or after it, and then crash on its token.
        fence = jax.lax.optimization_barrier if platform == "cuda" else list
        return fence(
            _handler_p.bind(*fence(list(wires)), site=site, place=place, results=results, record=record)
        )


def order(effect: core.Effect, *tickets: jax.Array) -> jax.Array:
    """Does nothing, in the order of `effect` and after `tickets`. Returns a ticket, of any value."""
    return _order_p.bind(*tickets, effect=effect)[0]


def _avals(shapes: Sequence[values.Shape]) -> list[Any]:
    whole = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
    return [jax.core.ShapedArray(shape.shape, shape.dtype, sharding=whole) for shape in shapes]


def _custom_call(
    ctx: mlir.LoweringRuleContext, target: str, operands: Any, effect: Any, kept: bool, **attributes: Any
) -> Any:
    library.load()
    emit = jax.ffi.ffi_lowering(target, has_side_effect=kept or effect is not None)
    if effect is not ORDERED:
        return emit(ctx, *operands, **attributes)
    (token,) = jax.make_jaxpr(jax.lax.create_token)().out_avals
    inner = dataclasses.replace(ctx, avals_in=[*ctx.avals_in, token], avals_out=[*ctx.avals_out, token])
    *results, after = emit(inner, *operands, ctx.tokens_in.get(effect), **attributes)
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({effect: after})))
    return results


def _lower(
    ctx: mlir.LoweringRuleContext, *wires: Any, site: Site, place: Place, results: Any, record: Any
) -> Any:
    # A tap inside a callback is not queued: the thread that empties the queue would wait for room in it.
    nested = site.is_tap and ctx.module_context.backend is private_api.side_device().client
    if nested or place.platform not in library.PLATFORMS:
        return _lower_to_jax_callback(ctx, wires, site, place, results)
    key = site, place, record
    registration = _registrations[key] = _registrations.get(key) or _Registration(*key)
    ctx.module_context.add_keepalive(registration)
    if isinstance(ctx.module_context.axis_context, mlir.SPMDAxisContext):
        _lowered_for_shards.append(registration)
    target = "shunter_tap" if site.is_tap else "shunter_call"
    return _custom_call(ctx, target, wires, site.effect, site.has_side_effect, id=np.int64(registration.id))


def _lower_to_jax_callback(
    ctx: mlir.LoweringRuleContext, wires: Any, site: Site, place: Place, results: Any
) -> Any:
    if site.on_device:
        raise NotImplementedError(
            f"{site} with on_device=True needs the CPU or CUDA platform, and this is {place.platform}."
        )
    plain, dtypes = site.plain_function(place), site.host_dtypes(place)

    def function(*wires: Any) -> Any:
        return plain([np.array(wire).view(dtype) for wire, dtype in zip(wires, dtypes, strict=True)])

    def callback(*arrays: jax.Array) -> Arrays:
        if site.effect is None and not site.has_side_effect:
            return jax.pure_callback(function, list(results), *arrays)
        return io_callback(function, list(results), *arrays, ordered=site.effect is ORDERED)

    inner = ctx
    if options.current().target is not None:
        inner = dataclasses.replace(ctx, module_context=private_api.without_host(ctx.module_context))
    if site.effect is not ORDERED:
        return mlir.lower_fun(callback)(inner, *wires)
    (theirs,) = jax.make_jaxpr(lambda: io_callback(print, None, ordered=True))().effects
    inner = dataclasses.replace(inner, tokens_in=mlir.TokenSet({theirs: ctx.tokens_in.get(ORDERED)}))
    lowered = mlir.lower_fun(callback)(inner, *wires)
    assert inner.tokens_out is not None
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({ORDERED: inner.tokens_out.get(theirs)})))
    return lowered


_handler_p = core.Primitive("shunter_handler")
_handler_p.multiple_results = True
_handler_p.def_effectful_abstract_eval(
    lambda *_, site, results, **__: (_avals(results), effects_of(site.effect))
)
mlir.register_lowering(_handler_p, _lower, cacheable=False)

_order_p = core.Primitive("shunter_order")
_order_p.multiple_results = True
_order_p.def_effectful_abstract_eval(lambda *_, effect: (_avals([TICKET]), effects_of(effect)))
mlir.register_lowering(
    _order_p, lambda ctx, *tickets, effect: _custom_call(ctx, "shunter_order", tickets, effect, True)
)
