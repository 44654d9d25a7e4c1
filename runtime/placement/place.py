"""`shunter.place`: runs a function or a module on a stream, the host, the device or a SparseCore."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from shunter.runtime import options
from shunter.runtime.intercept.wrapping import wrapped
from shunter.runtime.jaxpr import interpreter
from shunter.runtime.memory.spaces import DEVICE, HOST, allow_host_memory, moved
from shunter.runtime.placement.regions import Placement, region

_PLACES = {
    "device": "device",
    "host": "host",
    "device_host": "host",
    "sparsecore": "sparsecore",
    "tpu_sparsecore": "sparsecore",
}
_SPACES = {"device": DEVICE, "host": HOST, DEVICE: DEVICE, HOST: HOST}


def place[T](
    where: str,
    *,
    outputs: Any = "device",
    backward: str | None = None,
    only: str | Iterable[str] | None = None,
    compiler_options: Mapping[str, Any] | None = None,
) -> Callable[[T], T]:
    """Returns a decorator that places a function, a method, or an NNX or Linen module.

    The results do not change. Regions nest, and the inner one wins. A place that the platform lacks runs
    inline, and `shunter.explain` says so.

    Args:
        where: `"device"`, `"host"`, `"stream:N"` or `"sparsecore"`, or `compute_on`'s name for one of them.
        outputs: The memory of the results: `"device"`, `"host"`, or a tree of them that matches the results.
        backward: Where the gradient is computed, if not in the same place.
        only: Globs over module paths. The submodules that match are placed, and not the module itself.
        compiler_options: Passed on to `compute_on`.

    Example:
        >>> import jax, jax.numpy as jnp, shunter
        >>> jax.jit(shunter.place("stream:1")(jnp.sort))(jnp.array([2, 1]))
        Array([1, 2], dtype=int32)
    """
    forward = _parsed(where, "where")
    spaces, tree = jax.tree.flatten(outputs)
    if not spaces or any(space not in _SPACES for space in spaces):
        raise ValueError(f"`outputs` is 'device', 'host' or a tree of them, but got {outputs!r}.")
    transform = _Place(
        forward,
        forward if backward is None else _parsed(backward, "backward"),
        tuple(_SPACES[space] for space in spaces),
        tree,
        None if compiler_options is None else json.dumps(dict(compiler_options)),
    )
    return lambda target: wrapped(target, transform, only)


def _parsed(where: Any, argument: str) -> str:
    if isinstance(where, str):
        if where in _PLACES:
            return _PLACES[where]
        if stream := re.fullmatch(r"(?:gpu_)?stream:([0-9]{1,3})", where):
            return f"stream:{int(stream[1])}"
    hint = " To decorate a function, write @shunter.place('host')." if callable(where) else ""
    raise ValueError(
        f"`{argument}` is 'device', 'host', 'stream:N' with N from 0 to 999, or 'sparsecore', "
        f"but got {where!r}.{hint}"
    )


@dataclasses.dataclass(frozen=True)
class _Place:
    where: str
    backward: str
    spaces: tuple[Any, ...]
    spaces_tree: Any
    compiler_options: str | None
    static_argnums: tuple[int, ...] = ()

    def finish(self, result: Any) -> Any:
        try:
            spaces = jax.tree.broadcast(self.spaces_tree.unflatten(self.spaces), result)
        except ValueError as error:
            raise ValueError(
                f"`outputs` has the form {self.spaces_tree}, which does not match the region's results, "
                f"{jax.tree.structure(result)}."
            ) from error
        return jax.tree.map(_delivered, result, spaces)

    def __call__(
        self, fn: Callable[..., list[Any]], arrays: list[Any], *, name: str, activations: list[bool]
    ) -> Sequence[Any]:
        def body(*arrays: Any) -> list[Any]:
            # In a host region these change only the type, so an operand on the host is used where it lies.
            return fn(*(moved(array, DEVICE) for array in arrays))

        if self.where == "host" and any(jax.typeof(array).memory_space == HOST for array in arrays):
            body = jax.checkpoint(body, policy=_all_but_moves, prevent_cse=False)
        # An op keeps its backend for the gradient, so either pass on the host calls for a CPU backend.
        with options.changed(on_host="host" in (self.where, self.backward)):
            jaxpr, constants = interpreter.traced(body, *arrays)
        placement = Placement(
            self.where, self.backward, name, self.compiler_options, options.current().strict
        )
        return region(placement, jaxpr, *constants, *arrays)


def _delivered(result: Any, space: Any) -> Any:
    if not isinstance(result, jax.Array) or (source := jax.typeof(result).memory_space) == space:
        return result
    allow_host_memory()
    return jax.device_put(result, space, src=source)  # Without `src`, the cotangent would stay on the host.


def _all_but_moves(primitive: Any, *_: Any, **__: Any) -> bool:
    """Saving a moved operand for the gradient would copy it to the device."""
    return primitive.name != "device_put"
