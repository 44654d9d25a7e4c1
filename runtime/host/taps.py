"""`tap`, `tap_grad` and `flush`, and the thread that serves them."""

import atexit
import dataclasses
import functools
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shunter import _native
from shunter.runtime import private_api
from shunter.runtime.host import failures, scope
from shunter.runtime.host.deadlocks import Caller
from shunter.runtime.host.site import Arrays, Function, Place, Site
from shunter.runtime.host.values import Arguments
from shunter.runtime.private_api import patches
from shunter.runtime.private_api.host_effects import ORDERED, UNORDERED


@dataclasses.dataclass(frozen=True, repr=False)
class _Tap(Site):
    is_tap = True

    # For each `vmap`, outermost first, the arrays that it maps. The batch travels at once.
    batches: tuple[tuple[bool, ...], ...] = ()

    def native_function(self, place: Place) -> Callable[..., Any]:
        _consumer()
        return functools.partial(
            self._deliver, place, Caller(place.platform == "cpu", _native.taps_hold_up_a_step)
        )

    def plain_function(self, place: Place) -> Callable[..., Any]:
        return functools.partial(self._deliver, place, Caller(place.platform == "cpu"))

    def _deliver(self, place: Place, caller: Caller, wires: list[np.ndarray]) -> list[Any]:
        position = int(wires.pop()) if place.positioned else 0
        if position >= 0:
            scope.run(caller, self._call_for_each, self.batches, wires, (position,) * self.per_shard)
        return []

    def _call_for_each(self, batches: Sequence[Any], wires: list[np.ndarray], index: tuple[int, ...]) -> None:
        if batches:
            batched = batches[0]
            for i in range(len(wires[batched.index(True)])):
                entries = [wire[i, ...] if b else wire for wire, b in zip(wires, batched, strict=True)]
                self._call_for_each(batches[1:], entries, index)
            return
        try:
            self.function.call(self.arguments.join(wires), *index)
        except BaseException as error:
            failures.defer(error)

    def jvp(self, primals: Arrays) -> None:
        self(*primals)

    def vmap(self, arrays: Arrays, batched: tuple[bool, ...], size: int) -> Arrays:
        return dataclasses.replace(self, batches=(batched, *self.batches))(*arrays)


def _send(kind: str, fn: Callable[..., Any], tree: Any, ordered: bool, per_shard: bool) -> None:
    arguments, arrays = Arguments.split(tree, f"host.{kind}")
    effect = ORDERED if ordered else UNORDERED
    _Tap(kind, Function(fn, f"host.{kind}"), arguments, effect, per_shard=per_shard)(*arrays)


def tap[T](fn: Callable[..., Any], tree: T, *, ordered: bool = True, per_shard: bool = False) -> T:
    """Returns `tree`, and calls `fn(tree)` later, on another thread, with NumPy arrays.

    Args:
        fn: What it raises, `flush` raises.
        tree: Arrays, numbers and strings. `fn` may keep them.
        ordered: Arrive in the order of the program, among the other ordered taps.
        per_shard: On a mesh, call `fn(shards, index)` for each distinct shard, and gather nothing.

    Example:
        >>> seen = []
        >>> _ = jax.jit(lambda x: tap(seen.append, x + 1) * 2)(1.0)
        >>> flush()
        >>> float(seen[0])
        2.0
    """
    _send("tap", fn, tree, ordered, per_shard)
    return tree


def tap_grad[T](fn: Callable[..., Any], tree: T, *, ordered: bool = True, per_shard: bool = False) -> T:
    """Returns `tree`, and taps its cotangent in the backward pass. A leaf that has none arrives as None."""
    Function(fn, "host.tap_grad")
    leaves, structure = jax.tree.flatten(tree)
    moving = [i for i, x in enumerate(leaves) if not isinstance(x, str) and _is_float(x)]

    def placed(others: Sequence[Any], arrays: Arrays) -> Any:
        by_index = dict(zip(moving, arrays, strict=True))
        return jax.tree.unflatten(structure, [by_index.get(i, other) for i, other in enumerate(others)])

    texts = [leaf if isinstance(leaf, str) else None for leaf in leaves]

    @jax.custom_vjp
    def identity(*arrays: jax.Array) -> Arrays:
        return arrays

    def backward(_: None, cotangents: tuple[Any, ...]) -> tuple[Any, ...]:
        _send("tap_grad", fn, placed(texts, cotangents), ordered, per_shard)
        return cotangents

    identity.defvjp(lambda *arrays: (arrays, None), backward)
    return placed(leaves, identity(*(leaves[i] for i in moving)))


def _is_float(x: Any) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def flush() -> None:
    """Waits for the programs that this thread has started and for their taps. Raises what a tap raised."""
    if scope.in_callback():
        raise RuntimeError(
            "host.flush() was called inside a callback, and would wait for it. Call it outside."
        )
    failures.wait_for(private_api.take_effect_tokens())
    _native.wait_for_taps()
    failures.raise_deferred()


_threads: list[threading.Thread] = []
_starting = threading.Lock()


def _consumer() -> None:
    with _starting:
        if not _threads:
            report = lambda message: failures.defer(RuntimeError(message))  # noqa: E731
            _threads.append(
                threading.Thread(target=_native.serve_taps, args=(report,), name="shunter-taps", daemon=True)
            )
            _threads[0].start()


_native.memory()  # Raises now, and not in a handler or at exit, if the queue's size is badly set.


@atexit.register
def _finish() -> None:
    if not patches.WAITS.is_installed:  # No callback of ours has been lowered.
        return
    try:
        failures.wait_for(list(patches.tokens.of_other_threads.values()))
        flush()
    except Exception:
        print("shunter: a host callback raised, and nothing called host.flush():", file=sys.stderr)
        traceback.print_exc()
    except KeyboardInterrupt:
        print("shunter: interrupted, so the taps that were still queued are dropped.", file=sys.stderr)
    finally:
        _native.close()
        for thread in _threads:
            thread.join()
