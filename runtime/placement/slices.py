"""Lets a stream region hold slices and scans.

XLA turns a slice whose offset it can work out into an asynchronous copy, and then fails to compile it, since
it cannot nest one stream in another. So each offset gets a zero added that is known only at run time.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import mlir
from jax.interpreters.ad import zeros_like_aval

from shunter.runtime.jaxpr import interpreter, walking
from shunter.runtime.kernel.primitive import KernelPrimitive, untracked
from shunter.runtime.sharding import partitioning

# Which operands are offsets. XLA makes slices of some gathers and scatters.
_OFFSETS = {
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
    **dict.fromkeys(
        ("gather", "scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"),
        slice(1, 2),
    ),
}


# Under `shard_map`, an op's code is typed without the axes along which its operands vary.
_retype_p = Primitive("shunter_retype")
_retype_p.def_abstract_eval(lambda _, *, to: to)
mlir.register_lowering(_retype_p, lambda ctx, value, *, to: [value])


def _plain(kind: Any) -> Any:
    return kind.update(manual_axis_type=jax.sharding.ManualAxisType())


def with_hidden_offsets(jaxpr: Jaxpr, args: Sequence[Any], is_split: bool) -> tuple[Jaxpr, Sequence[Any]]:
    """The region's new body and arguments. `is_split` says whether the partitioner has yet to cut it."""
    if not any(_has_offsets(equation, is_split) for equation in jaxpr.eqns):
        return jaxpr, args
    zero = jax.lax.optimization_barrier(jnp.int32(0))
    hidden, constants = interpreter.traced(
        lambda zero, *args: _Hider(zero, is_split).evaluate(jaxpr, *args), zero, *args
    )
    return hidden, (*constants, zero, *args)


def _has_offsets(equation: JaxprEqn, is_split: bool) -> bool:
    if equation.primitive.name in (*_OFFSETS, "scan"):
        return True
    if equation.primitive.name == "pallas_call":
        return False
    bodies = [code[0]] if (code := _kernel_code(equation, is_split)) else walking.bodies(equation)
    return any(_has_offsets(inner, is_split) for body in bodies for inner in body.eqns)


def _kernel_code(equation: JaxprEqn, is_split: bool) -> tuple[Jaxpr, list[Any]] | None:
    """What an op's call will be lowered to, unless that depends on shards that are not yet known."""
    if not isinstance(kernel_primitive := equation.params.get("kernel_primitive"), KernelPrimitive):
        return None
    types = tuple(_plain(atom.aval) for atom in equation.invars)
    with equation.ctx.manager:
        return _traced_primitive(
            kernel_primitive, is_split and equation.primitive.name != "shunter_kernel", types
        )


@functools.lru_cache(maxsize=64)
def _traced_primitive(
    kernel_primitive: KernelPrimitive, is_split: bool, types: tuple[Any, ...]
) -> tuple[Jaxpr, list[Any]] | None:
    if not is_split or kernel_primitive.partition is None:
        code = kernel_primitive.code("cuda")
    elif kernel_primitive.partition.axes is not None:
        code = partitioning.on_known_shards("cuda", kernel_primitive.partition)
    else:
        return None
    with untracked(kernel_primitive):
        return interpreter.traced(code, *types)


@dataclasses.dataclass(frozen=True)
class _Hider:
    zero: jax.Array
    is_split: bool

    def evaluate(self, jaxpr: Jaxpr, *args: Any) -> list[Any]:
        return interpreter.evaluate(jaxpr, args, self._step)

    def _step(self, equation: JaxprEqn, values: interpreter.Values) -> None:
        results = None
        if _has_offsets(equation, self.is_split):
            with interpreter.context_of(equation):
                results = self._rewritten(equation, interpreter.operands(values, equation))
        if results is None:
            return interpreter.run(equation, values)
        values.update(zip(equation.outvars, results, strict=True))

    def _rewritten(self, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any] | None:
        name, params = equation.primitive.name, equation.params
        if name in _OFFSETS:
            offsets = operands[_OFFSETS[name]]
            operands[_OFFSETS[name]] = [each + self.zero.astype(jax.typeof(each).dtype) for each in offsets]
            return [equation.primitive.bind(*operands, **params)]
        if name == "scan":
            return self._scan(equation, operands)
        if name == "while":
            return self._while(params, operands)
        if name == "cond" and params.get("branches_platforms") is None:
            branches = [functools.partial(self.evaluate, branch) for branch in params["branches"]]
            return jax.lax.switch(operands[0], branches, *operands[1:])
        if name == "shard_map":
            return self._shard_map(params, operands)
        if name in interpreter.CALLS:
            # The barrier is what keeps a recomputation apart from the first computation.
            apart = jax.lax.optimization_barrier(operands) if params.get("differentiated") else operands
            return self.evaluate(params[interpreter.CALLS[name]], *apart)
        if code := _kernel_code(equation, self.is_split):
            with untracked(params["kernel_primitive"]):
                plain = [_retype_p.bind(operand, to=_plain(jax.typeof(operand))) for operand in operands]
                results = zip(self.evaluate(code[0], *code[1], *plain), equation.outvars, strict=True)
                return [_retype_p.bind(result, to=variable.aval) for result, variable in results]
        return None

    def _while(self, params: dict[str, Any], operands: list[Any]) -> list[Any]:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return jax.lax.while_loop(
            lambda carry: self.evaluate(params["cond_jaxpr"], *operands[:first], *carry)[0],
            lambda carry: self.evaluate(params["body_jaxpr"], *operands[first:second], *carry),
            operands[second:],
        )

    def _shard_map(self, params: dict[str, Any], operands: list[Any]) -> Sequence[Any]:
        return jax.shard_map(
            lambda zero, *shards: tuple(_Hider(zero, self.is_split).evaluate(params["jaxpr"], *shards)),
            mesh=params["mesh"],
            in_specs=(jax.P(), *params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(self.zero, *operands)

    def _scan(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        """The same loop, with its slices written out."""
        params = equation.params
        length, body = params["length"], params["jaxpr"]
        constants, carry, inputs = map(list, params["ft_in"].update(operands).unpack())
        stacks = [zeros_like_aval(result.aval) for result in equation.outvars[len(carry) :]]

        def iteration(state: tuple[Any, list[Any], list[Any]], _: None) -> Any:
            done, carry, stacks = state
            row = (length - 1 - done if params["reverse"] else done) + self.zero
            rows = [jax.lax.dynamic_index_in_dim(array, row, keepdims=False) for array in inputs]
            results = self.evaluate(body, *constants, *carry, *rows)
            filled = zip(stacks, results[len(carry) :], strict=True)
            stacks = [jax.lax.dynamic_update_index_in_dim(stack, new, row, 0) for stack, new in filled]
            return (done + 1, results[: len(carry)], stacks), None

        if length:
            state = jnp.int32(0), carry, stacks
            (_, carry, stacks), _ = jax.lax.scan(iteration, state, length=length, unroll=params["unroll"])
        return [*carry, *stacks]
