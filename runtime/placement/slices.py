"""Lets a stream region hold slices and scans.

XLA turns a slice whose offset it can work out into an asynchronous copy, and then fails to compile it, since
it cannot nest one stream in another. So each offset gets a zero added that is known only at run time.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters.ad import zeros_like_aval

from shunter.runtime.placement import equations

# Which operands are offsets. XLA makes slices of some gathers and scatters.
_OFFSETS = {
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
    **dict.fromkeys(
        ("gather", "scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"),
        slice(1, 2),
    ),
}


def has_offsets(equation: JaxprEqn) -> bool:
    return equation.primitive.name in _OFFSETS or equation.primitive.name == "scan"


def hidden_zero() -> jax.Array:
    """Make it outside the region, and pass it in."""
    return jax.lax.optimization_barrier(jnp.int32(0))


def evaluate(jaxpr: Jaxpr, zero: jax.Array, *args: Any) -> list[Any]:
    return equations.evaluate(jaxpr, args, functools.partial(_step, zero))


def _step(zero: jax.Array, equation: JaxprEqn, values: equations.Values) -> None:
    name, params = equation.primitive.name, equation.params
    if name == "pallas_call" or not equations.equation_contains(equation, has_offsets):
        return equations.run(equation, values)
    operands = [equations.read(values, atom) for atom in equation.invars]
    with equations.context_of(equation):
        if name in _OFFSETS:
            operands[_OFFSETS[name]] = [_hidden(offset, zero) for offset in operands[_OFFSETS[name]]]
            results = [equation.primitive.bind(*operands, **params)]
        elif name == "scan":
            results = _scan(zero, equation, operands)
        elif name == "while":
            results = _while(zero, params, operands)
        elif name == "cond" and params.get("branches_platforms") is None:
            branches = [functools.partial(evaluate, branch, zero) for branch in params["branches"]]
            results = jax.lax.switch(operands[0], branches, *operands[1:])
        elif name == "shard_map":
            results = _shard_map(zero, params, operands)
        elif name in equations.CALLS:
            # The barrier is what keeps a recomputation apart from the first computation.
            apart = jax.lax.optimization_barrier(operands) if params.get("differentiated") else operands
            results = evaluate(params[equations.CALLS[name]], zero, *apart)
        else:
            return equations.run(equation, values)
    values.update(zip(equation.outvars, results, strict=True))


def _hidden(offset: Any, zero: jax.Array) -> jax.Array:
    return offset + zero.astype(jax.typeof(offset).dtype)


def _while(zero: jax.Array, params: dict[str, Any], operands: list[Any]) -> list[Any]:
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return jax.lax.while_loop(
        lambda carry: evaluate(params["cond_jaxpr"], zero, *operands[:first], *carry)[0],
        lambda carry: evaluate(params["body_jaxpr"], zero, *operands[first:second], *carry),
        operands[second:],
    )


def _shard_map(zero: jax.Array, params: dict[str, Any], operands: list[Any]) -> list[Any]:
    return jax.shard_map(
        lambda zero, *shards: tuple(evaluate(params["jaxpr"], zero, *shards)),
        mesh=params["mesh"],
        in_specs=(jax.P(), *params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(zero, *operands)


def _scan(zero: jax.Array, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    """The same loop, with its slices written out."""
    params = equation.params
    length, body = params["length"], params["jaxpr"]
    constants, carry, inputs = map(list, params["ft_in"].update(operands).unpack())
    stacks = [zeros_like_aval(result.aval) for result in equation.outvars[len(carry) :]]

    def iteration(state: tuple[Any, list[Any], list[Any]], _: None) -> Any:
        done, carry, stacks = state
        row = (length - 1 - done if params["reverse"] else done) + zero
        rows = [jax.lax.dynamic_index_in_dim(array, row, keepdims=False) for array in inputs]
        results = evaluate(body, zero, *constants, *carry, *rows)
        filled = zip(stacks, results[len(carry) :], strict=True)
        stacks = [jax.lax.dynamic_update_index_in_dim(stack, new, row, 0) for stack, new in filled]
        return (done + 1, results[: len(carry)], stacks), None

    if length:
        state = jnp.int32(0), carry, stacks
        (_, carry, stacks), _ = jax.lax.scan(iteration, state, length=length, unroll=params["unroll"])
    return [*carry, *stacks]
