"""`call` and `fill`: host work that the device waits for."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shunter.runtime import options
from shunter.runtime.host import deadlocks, failures, scope, values
from shunter.runtime.host.device_buffer import Lease
from shunter.runtime.host.peers import Peers
from shunter.runtime.host.results import Results, promised
from shunter.runtime.host.site import Arrays, Function, Place, Site
from shunter.runtime.host.values import Arguments, Shape
from shunter.runtime.private_api.host_effects import ORDERED, UNORDERED
from shunter.runtime.sharding.layout import Spec
from shunter.runtime.sharding.rules import Rule

Effects = Literal["ordered", "unordered"] | None

_EFFECTS = {None: None, "ordered": ORDERED, "unordered": UNORDERED}
_VMAP_METHODS = ("sequential", "sequential_unrolled", "expand_dims", "broadcast_all")

_log = logging.getLogger("shunter")


class Execution(NamedTuple):
    """Which of a site's many calls this is."""

    device: int  # Its ordinal in this process.
    run: int  # Of the program.
    specs: tuple[Spec, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class _Call(Site):
    is_tap = False

    structure: Any = None
    vmap_method: str = "sequential"
    tells_execution: bool = False  # The function keeps something between calls, and so gets `execution=`.

    def native_function(self, place: Place) -> Callable[..., Any]:
        return _Server(self, place).serve

    def plain_function(self, place: Place) -> Callable[..., Any]:
        return _Server(self, dataclasses.replace(place, peers=1)).serve_plainly

    def jvp(self, primals: Arrays) -> None:
        raise TypeError(
            f"{self} has no gradient. Make it a backend of shunter.kernel, give it a jax.custom_vjp, or put "
            "jax.lax.stop_gradient on its arguments."
        )

    def vmap(self, arrays: Arrays, batched: tuple[bool, ...], size: int) -> Arrays:
        leading = size if self.vmap_method == "broadcast_all" else 1
        arrays = [
            x if b else jnp.broadcast_to(x, (leading, *x.shape)) for x, b in zip(arrays, batched, strict=True)
        ]
        results = tuple(Shape((size, *result.shape), result.dtype) for result in self.results)
        # The loop is made as the call is lowered, so that it runs over a shard of the batch.
        loops = self.loops + (
            (self.vmap_method.endswith("unrolled"),) * self.vmap_method.startswith("sequential")
        )
        rule = self.rule and _with_batch(self.rule)
        return dataclasses.replace(self, results=results, rule=rule, loops=loops)(*arrays)


def _with_batch(rule: Rule) -> Rule:
    name = f"vmap{len(rule.operands[0])}"
    return dataclasses.replace(
        rule,
        operands=tuple((f"{name}?", *term) for term in rule.operands),
        results=tuple((name, *term) for term in rule.results),
        split=rule.split | {name},
    )


class _Server:
    """The host's side of a call."""

    def __init__(self, site: _Call, place: Place) -> None:
        self._site, self._positioned, self._specs = site, place.positioned, place.specs
        self._caller = deadlocks.Caller(place.platform == "cpu")
        self._results = Results(repr(site), site.structure, site.results)
        self._peers = Peers(place.peers) if place.peers > 1 else None
        self._dtypes = [values.wire_shape(Shape((), dtype)).dtype for dtype in site.arguments.dtypes]

    def serve(self, wires: list[Any], outputs: list[Any], stream: int | None, device: int, run: int) -> Any:
        meeting = None if self._peers is None else self._peers.enter(run, device)
        results, failure = [None] * len(outputs), None
        try:
            if not self._positioned or wires.pop() >= 0:
                lease = None if stream is None else Lease(device, stream)
                told = (
                    {"execution": Execution(device, run, self._specs)} if self._site.tells_execution else {}
                )
                results = (
                    scope.run(self._caller, self._on_host, wires, told)
                    if lease is None
                    else scope.run(self._caller, self._on_gpu, lease, wires, outputs, told)
                )
        except BaseException as error:
            failure = error
        shared = failure if meeting is None else meeting.leave(failure)
        if shared is not None:
            return failures.as_text(shared, repr(self._site))
        if failure is not None:
            _log.error(
                "%r raised on a device that cannot stop alone. Its results are NaN or 0, and flush() raises.",
                self._site,
                exc_info=failure,
            )
            failures.defer(failure)
            return self._results.spoilt()
        return results

    def serve_plainly(self, wires: list[np.ndarray]) -> list[np.ndarray]:
        reply = self.serve(wires, self._results.wires, None, 0, 0)
        if isinstance(reply, str):
            raise RuntimeError(reply)
        pairs = zip(reply, self._results.wires, strict=True)
        return [np.zeros(wire.shape, wire.dtype) if x is None else x.view(wire.dtype) for x, wire in pairs]

    def _on_host(self, wires: list[np.ndarray], told: dict[str, Any]) -> list[Any]:
        site = self._site
        args, kwargs = site.arguments.join(wires)
        if site.kind == "call":
            return self._results.checked(site.function.call(*args, **kwargs))
        outputs = self._results.empty()
        if site.on_device:
            kwargs["stream"] = None
        returned = self._fill(outputs, args, kwargs | told)
        if outputs and any(_is_fresh(leaf, outputs) for leaf in returned):
            raise TypeError(f"{site} returned a new value. Write into its first argument, or use host.call.")
        return outputs

    def _fill(self, outputs: list[Any], args: Any, kwargs: Any) -> list[Any]:
        """Returns the leaves of what the function returned."""
        tree = self._site.structure.unflatten(outputs)
        returned = self._site.function.call(tree, *args, **kwargs)
        if list(map(id, jax.tree.leaves(tree))) != list(map(id, outputs)):
            raise TypeError(
                f"{self._site} replaced one of its outputs. Write into it, as in outputs[key][...] = value."
            )
        return jax.tree.leaves(returned)

    def _on_gpu(self, lease: Lease, places: list[Any], outputs: list[Any], told: dict[str, Any]) -> list[Any]:
        site = self._site
        try:
            args, kwargs = site.arguments.join(lease.buffers(places, self._dtypes))
            buffers = lease.buffers(outputs, [wire.dtype for wire in self._results.wires])
            self._fill(buffers, args, {**kwargs, **told, "stream": lease.stream})
        finally:
            lease.ended = True
        lease.check_nothing_is_kept()
        return [None] * len(outputs)


def _is_fresh(returned: Any, outputs: list[np.ndarray]) -> bool:
    """Whether it looks like a result that was never written. An integer may be a count or a status."""
    if isinstance(returned, np.integer | np.bool_) and all(x.shape or x.dtype.kind == "f" for x in outputs):
        return False
    if isinstance(returned, np.generic | float):  # As `np.dot(x, y, out=scalar)` gives.
        return not any(x.shape == () and np.array_equal(x, returned, equal_nan=True) for x in outputs)
    if isinstance(returned, np.ndarray):
        return returned.size > 0 and not any(np.may_share_memory(returned, x) for x in outputs)
    return isinstance(returned, jax.Array)


def run(
    kind: str,
    fn: Callable[..., Any],
    result_shapes: Any,
    tree: Any,
    rule: str | None,
    split: str,
    effects: Effects = None,
    vmap_method: str | None = None,
    **fields: Any,
) -> Any:
    """What `call` and `fill` share. `tree` is `(args, kwargs)`, and `fields` are further ones of the site."""
    who = f"host.{kind}"
    if effects not in _EFFECTS:
        raise ValueError(f"effects of {who} must be None, 'ordered' or 'unordered'; got {effects!r}.")
    if vmap_method not in (None, *_VMAP_METHODS):
        raise ValueError(f"vmap_method of {who} must be one of {_VMAP_METHODS}; got {vmap_method!r}.")
    if split and rule is None:
        raise ValueError(f"split= of {who} names dimensions of a rule. Give rule= too.")
    arguments, arrays = Arguments.split(tree, who)
    structure, results = promised(result_shapes, who)
    site = _Call(
        kind,
        Function(fn, who),
        arguments,
        _EFFECTS[effects],
        results,
        rule=None if rule is None else Rule.parse(who, rule, split),
        axes=None if rule is None else options.current().axes,
        structure=structure,
        vmap_method=vmap_method or "sequential",
        **fields,
    )
    return structure.unflatten(site(*arrays))


def call(
    fn: Callable[..., Any],
    result_shapes: Any,
    *args: Any,
    rule: str | None = None,
    split: str = "",
    effects: Effects = None,
    vmap_method: str | None = "sequential",
    **kwargs: Any,
) -> Any:
    """Returns `fn(*args, **kwargs)`, computed on the host from NumPy arrays.

    Args:
        fn: It may keep its arguments. What it raises, the caller gets.
        result_shapes: A tree of `jax.ShapeDtypeStruct`s or arrays, like the whole results.
        *args: Trees of arrays, numbers and strings. Likewise `**kwargs`.
        rule: Names the dimensions of each array among the arguments and results, as for `shunter.kernel`.
            On a mesh, `fn` then runs on each shard. Without it, `fn` runs once, on gathered arrays.
        split: The dimensions, besides `...`, that may be split. A result that lacks one is summed over it.
        effects: None if `fn` is pure, and so may be skipped or repeated. "unordered" runs it exactly once,
            and "ordered" also keeps it in the order of the program.
        vmap_method: "sequential" or "sequential_unrolled" loop. With "expand_dims" or "broadcast_all",
            `fn` gets the batch at once, and the other arguments gain a dimension of 1 or of its size.

    Example:
        >>> x = jnp.array([3.0, 1.0, 2.0])
        >>> jax.jit(lambda x: call(np.sort, x, x))(x).tolist()
        [1.0, 2.0, 3.0]
    """
    return run("call", fn, result_shapes, (args, kwargs), rule, split, effects, vmap_method)


def fill(
    fn: Callable[..., Any],
    result_shapes: Any,
    *args: Any,
    on_device: bool = False,
    rule: str | None = None,
    split: str = "",
    effects: Effects = None,
    vmap_method: str | None = "sequential",
    **kwargs: Any,
) -> Any:
    """Like `call`, but `fn(outputs, *args, **kwargs)` writes all of `outputs`, a tree like the results.

    Args:
        on_device: On a GPU, hand over the device's own buffers, which speak DLPack and the CUDA array
            interface, and pass `stream=`, the address of the CUDA stream on which to work. The buffers must
            not be kept, nor the arguments changed. On a CPU they are NumPy arrays, and `stream` is None.

    Example:
        >>> x = jnp.array([1.0, 4.0])
        >>> jax.jit(lambda x: fill(lambda out, x: np.sqrt(x, out=out), x, x))(x).tolist()
        [1.0, 2.0]
    """
    return run(
        "fill", fn, result_shapes, (args, kwargs), rule, split, effects, vmap_method, on_device=on_device
    )
