"""`shunter.offload`: any Optax transformation, with its state in pinned host memory."""

import functools
from typing import Any

import jax
import numpy as np
import optax
from jax.extend.core import Var

from shunter.runtime.jaxpr import interpreter
from shunter.runtime.memory.spaces import DEVICE, HOST, is_array, is_traced, moved, offloaded, offloading
from shunter.runtime.offload import elementwise, streaming
from shunter.runtime.offload.host_state import belongs_on_host, made_on_host


def offload(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Keeps the state of `tx` in pinned host memory, and streams it through the device on each update.

    The state has the tree and the values that it has without this wrapper, so checkpoints pass both ways.
    Its arrays are sharded like their parameters; its scalars stay on the device. Donate it to the step.

    Args:
        tx: Any transformation. Wrap the outermost one: what `optax.MultiSteps` or `optax.apply_if_finite`
            do to the state is then part of the stream.

    Example:
        >>> import jax.numpy as jnp, optax, shunter
        >>> state = shunter.offload(optax.adam(1e-3)).init({"w": jnp.ones(4)})
        >>> state[0].mu["w"].sharding.memory_kind
        'pinned_host'
    """
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(
            f"`offload` takes an Optax transformation, such as optax.adamw(3e-4), but got {tx!r}."
        )
    inner = optax.with_extra_args_support(tx)

    @functools.partial(jax.jit, static_argnums=0)
    def compiled(
        functions: tuple[tuple[str, Any], ...], updates: Any, state: Any, params: Any, **extra: Any
    ) -> Any:
        return _update(inner, updates, state, params, dict(functions) | extra)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if is_traced((updates, state, params, extra)):
            return _update(inner, updates, state, params, extra)
        static = {name: value for name, value in extra.items() if callable(value) or isinstance(value, str)}
        dynamic = {name: value for name, value in extra.items() if name not in static}
        return compiled(tuple(static.items()), updates, state, params, **dynamic)

    return optax.GradientTransformationExtraArgs(made_on_host(inner.init), update)


def _update(
    tx: optax.GradientTransformationExtraArgs, updates: Any, state: Any, params: Any, extra: dict[str, Any]
) -> tuple[Any, Any]:
    gradient_tree: Any
    state_tree: Any
    gradients, gradient_tree = jax.tree.flatten(updates)
    old, state_tree = jax.tree.flatten(state)
    result_trees: list[Any] = []

    def flat_update(*leaves: Any) -> list[Any]:
        given = (
            gradient_tree.unflatten(leaves[: len(gradients)]),
            state_tree.unflatten(leaves[len(gradients) :]),
        )
        result = tx.update(*given, params, **extra)
        result_trees[:] = map(jax.tree.structure, result)
        return jax.tree.leaves(result)

    # The transformation sees its state as if it were on the device. These moves are dead code.
    as_seen = [moved(leaf, DEVICE) if is_array(leaf) else leaf for leaf in old]
    jaxpr, constants = elementwise.flattened(flat_update, *gradients, *as_seen)
    update_tree, new_state_tree = result_trees
    count = update_tree.num_leaves

    values = dict(zip(jaxpr.invars, [*constants, *gradients, *as_seen], strict=True))
    state_inputs = jaxpr.invars[len(constants) + len(gradients) :]
    on_host = {
        variable: offloaded(leaf)
        for variable, leaf in zip(state_inputs, old, strict=True)
        if belongs_on_host(leaf)
    }
    successors = {
        variable: count + position if new_state_tree.num_leaves == len(old) else None
        for position, variable in enumerate(state_inputs)
        if variable in on_host
    }
    spare = set(jaxpr.invars[len(constants) :][: len(gradients)])
    # These pairs only steer the schedule. An update may be a constant, or lack a parameter of its own.
    parameters = {
        update: parameter
        for update, parameter in zip(jaxpr.outvars[:count], jax.tree.leaves(params), strict=False)
        if isinstance(update, Var) and interpreter.type_of(update).shape == np.shape(parameter)
    }

    parts = elementwise.partition(jaxpr, successors)
    for equation in parts.early:
        interpreter.run(equation, values)
    with offloading("optimizer state"):
        stored = streaming.stream(parts.bundles, on_host, values, spare, parameters)
    for equation in parts.late:
        interpreter.run(equation, values)

    streamed = {successors[state]: new for state, new in stored.items()}

    def result(position: int, atom: Any) -> Any:
        if position in streamed:
            return streamed[position]
        if position < count or not belongs_on_host(atom.aval):
            return interpreter.read(values, atom)
        if isinstance(atom, Var) and atom in on_host:
            return on_host[atom]
        return moved(interpreter.read(values, atom), HOST)

    results = [result(position, atom) for position, atom in enumerate(jaxpr.outvars)]
    return update_tree.unflatten(results[:count]), new_state_tree.unflatten(results[count:])
