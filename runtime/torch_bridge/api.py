"""`to_torch` and `from_torch`."""

import importlib.util
import os
from collections.abc import Callable
from typing import Any

from shunter.runtime import private_api


def _prepare(who: str, fn: Any) -> None:
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError(
            f"shunter.{who} needs PyTorch. Install it with: pip install 'shunter[torch]'", name="torch"
        )
    if not callable(fn):
        raise TypeError(f"shunter.{who} takes a function; got a {type(fn).__name__}.")
    # By default JAX takes three quarters of each GPU as it starts.
    if not private_api.backends_have_started():
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def to_torch(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a JAX function of arrays a differentiable torch function of tensors.

    Its arguments are trees. Tensors in them become arrays that share their memory, and every other leaf is
    static. It returns a tree of new tensors, and is compiled once for each set of shapes and static values.

    Example:
        norm = shunter.to_torch(shunter.ops.rms_norm)
        norm(hidden, weight, epsilon=1e-5).sum().backward()
    """
    _prepare("to_torch", fn)
    from shunter.runtime.torch_bridge import for_torch

    return for_torch.wrap(fn)


def from_torch(
    fn: Callable[..., Any],
    result_shapes: Any,
    *,
    rule: str | None = None,
    split: str = "",
    pure: bool = False,
) -> Callable[..., Any]:
    """Makes a torch function of tensors a differentiable JAX function of arrays, for use inside `jit`.

    Args:
        fn: Gets the device's own buffers, on XLA's stream. It must not change them or keep them. It runs once
            for each call, in order. Leaves of the arguments that are not arrays reach it as they are.
        result_shapes: A tree of `jax.ShapeDtypeStruct`s, or a function that returns one, given the arguments
            with a `jax.ShapeDtypeStruct` for each array.
        rule: As for `host.call`. On a mesh, `fn` then runs on each shard.
        split: The dimensions, besides `...`, that may be split.
        pure: A promise that `fn` draws no random numbers and changes no state. The backward pass then runs it
            again, and torch keeps nothing in between.

    Example:
        gelu = shunter.from_torch(torch.nn.functional.gelu, lambda x: x, rule="... -> ...")
        jax.jit(jax.grad(lambda x: gelu(x).sum()))(x)
    """
    _prepare("from_torch", fn)
    from shunter.runtime.torch_bridge import for_jax

    return for_jax.wrap(fn, result_shapes, rule, split, pure)
