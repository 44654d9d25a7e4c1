"""The torch function that `to_torch` returns."""

import itertools
import re
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils import _pytree as pytree

from shunter.runtime import private_api
from shunter.runtime.torch_bridge import autograd, trees
from shunter.runtime.torch_bridge.plan import Input, Plan

_numbers = itertools.count()
_bridges: weakref.WeakValueDictionary[str, "_Bridge"] = weakref.WeakValueDictionary()

# The structure of each plan's results, by key. Dynamo can guard an attribute, and not a returned object.
_structures = types.SimpleNamespace()


class _Bridge:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self.name = re.sub(r"\W", "", getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__))
        self.label = f"bridge{next(_numbers)}"  # Dynamo would make a number symbolic.
        _bridges[self.label] = self
        self._cached_plan = private_api.cache_by_trace_context(self._new_plan)

    def plan(self, structure: Any, leaves: tuple[Any, ...]) -> Plan:
        """Each leaf is `(shape, dtype, device, needs_gradient)` for a tensor, or else `(value, type)`."""
        try:
            return self._cached_plan(structure, leaves)
        except TypeError:
            for name, leaf in zip(_names(structure), leaves, strict=True):
                try:
                    hash(leaf)
                except TypeError:
                    raise TypeError(
                        f"{name} of {self.name} is a {leaf[1].__name__}. What is not a tensor is static, and "
                        "must be hashable. Make it a tensor."
                    ) from None
            raise

    def _new_plan(self, structure: Any, leaves: tuple[Any, ...]) -> Plan:
        tensors = {name: leaf for name, leaf in zip(_names(structure), leaves, strict=True) if len(leaf) == 4}
        devices = {device: name for name, (_, _, device, _) in tensors.items()}
        if len(devices) > 1:
            where = ", and ".join(f"{name} is on {device}" for device, name in devices.items())
            raise ValueError(f"The tensors of {self.name} must be on one device, but {where}. Move them.")
        device = next(iter(devices)) if devices else torch.empty(0).device

        def function(*arrays: jax.Array) -> Any:
            given = iter(arrays)
            args, kwargs = structure.unflatten(
                [next(given) if len(leaf) == 4 else leaf[0] for leaf in leaves]
            )
            return self._fn(*args, **kwargs)

        inputs = [
            Input(name, tuple(shape), dtype, moves) for name, (shape, dtype, _, moves) in tensors.items()
        ]
        return Plan(self.name, function, inputs, device)


def _names(structure: Any) -> list[str]:
    """What a message calls each leaf of `(args, kwargs)`."""
    paths = trees.paths(structure)
    return [
        f"argument {jax.tree_util.keystr(p[1:2], simple=True)}{jax.tree_util.keystr(p[2:])}" for p in paths
    ]


def wrap(fn: Callable[..., Any]) -> Callable[..., Any]:
    bridge = _Bridge(fn)
    label = bridge.label

    def bridged(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return _call_while_compiling(label, args, kwargs)
        if torch.jit.is_tracing():
            raise RuntimeError(
                f"torch.jit.trace would take the results of {bridge.name} for constants. Use torch.compile."
            )
        leaves, structure = trees.flatten((args, kwargs))
        recording = torch.is_grad_enabled()
        tensors = []
        for i, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                tensors.append(leaf)
                leaves[i] = leaf.shape, leaf.dtype, leaf.device, recording and leaf.requires_grad
            else:
                leaves[i] = leaf, type(leaf)  # With the type, since 1 == 1.0 == True.
        plan = bridge.plan(structure, tuple(leaves))
        return plan.structure.unflatten(_call_eagerly(plan, tensors)[: plan.result_count])

    bridged.__code__ = bridged.__code__.replace()  # Dynamo limits the compiles of each code object.
    bridged.__name__ = bridged.__qualname__ = bridge.name
    bridged.__doc__ = getattr(fn, "__doc__", None)
    return bridged


def _call_eagerly(plan: Plan, tensors: list[Any]) -> Sequence[Any]:
    in_forward_mode = forward_ad._current_level >= 0  # The function raises, where the others drop tangents.
    if (
        torch._C._len_torch_dispatch_stack() and not in_forward_mode
    ):  # A mode, such as `make_fx`, sees only ops.
        return autograd.forward(tensors, autograd.key_of(plan))
    if plan.moving or in_forward_mode:
        return autograd.JaxFunction.apply(plan, *tensors)
    return plan.forward(tensors)


def _call_while_compiling(label: str, args: Any, kwargs: Any) -> Any:
    """Dynamo traces this. JAX compiles for exact shapes and values, so each is made a constant."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    recording = torch.is_grad_enabled()
    tensors = []
    described: list[Any] = []
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
            shape = tuple([guard_scalar(size) for size in leaf.shape])
            described.append(
                (len(tensors) - 1, shape, leaf.dtype, leaf.device, recording and leaf.requires_grad)
            )
        else:
            described.append((guard_scalar(leaf) if isinstance(leaf, int | float) else leaf,))
    key, order, places = _plan_while_compiling(label, _as_tuples(structure), tuple(described))
    outputs = autograd.forward([tensors[i] for i in order], key)
    return pytree.tree_unflatten(
        [None if i is None else outputs[i] for i in places], getattr(_structures, key)
    )


class _Tensor:
    def __init__(self, number: int, *description: Any) -> None:
        self.number, self.description = number, description


def _as_tuples(structure: Any) -> tuple[Any, ...]:
    """Newer releases of Dynamo hand a constant function a `TreeSpec` with none of its fields."""
    return structure.type, structure.context, tuple([_as_tuples(child) for child in structure.children()])


def _from_tuples(kind: Any, context: Any, children: tuple[Any, ...]) -> Any:
    return pytree.TreeSpec(kind, context, [_from_tuples(*child) for child in children])


@torch.compiler.assume_constant_result
def _plan_while_compiling(label: str, theirs: Any, described: tuple[Any, ...]) -> tuple[Any, ...]:
    """The plan's key, and the order of its inputs and of its results among torch's leaves."""
    given = [_Tensor(*leaf) if len(leaf) > 1 else leaf[0] for leaf in described]
    tree = pytree.tree_unflatten(given, _from_tuples(*theirs))
    leaves, structure = trees.flatten(tree)
    ours = tuple(leaf.description if isinstance(leaf, _Tensor) else (leaf, type(leaf)) for leaf in leaves)
    plan = _bridges[label].plan(structure, ours)
    places, results = pytree.tree_flatten(plan.structure.unflatten(range(plan.result_count)))
    order = tuple(leaf.number for leaf in leaves if isinstance(leaf, _Tensor))
    setattr(_structures, key := autograd.key_of(plan), results)
    return key, order, tuple(places)
