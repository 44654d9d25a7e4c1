"""Traces a function to a list of equations, and runs any part of that list."""

import contextlib
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

type Values = MutableMapping[Var, Any]

# The primitives that only call a jaxpr, once nothing is left to differentiate, and where each keeps it.
CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr"} | dict.fromkeys(
    ("custom_jvp_call", "custom_vjp_call", "closed_call", "eval_jaxpr"), "call_jaxpr"
)


def traced(fn: Callable[..., Sequence[Any]], *args: Any) -> tuple[Jaxpr, list[Any]]:
    """Returns `fn`'s jaxpr, which takes first the values that `fn` closes over, and those values."""
    closed = jax.make_jaxpr(fn)(*args)
    jaxpr = closed.jaxpr
    return jaxpr.replace(constvars=(), invars=[*jaxpr.constvars, *jaxpr.invars]), list(closed.consts)


def read(values: Values, atom: Var | Literal) -> Any:
    return atom.val if isinstance(atom, Literal) else values[atom]


def operands(values: Values, equation: JaxprEqn) -> list[Any]:
    return [read(values, atom) for atom in equation.invars]


def inputs(jaxpr: Jaxpr, args: Sequence[Any]) -> Values:
    """The values with which `jaxpr` starts."""
    return dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *args], strict=True))


def type_of(atom: Var | Literal) -> Any:
    return atom.aval


def variables(atoms: Sequence[Var | Literal]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


@contextlib.contextmanager
def context_of(equation: JaxprEqn) -> Iterator[None]:
    """What is traced in the block gets the equation's names, source and mesh."""
    source = equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
        yield


def run(equation: JaxprEqn, values: Values, **changed_params: Any) -> None:
    """Applies `equation` to its operands in `values`, and adds its results. It keeps its names and source."""
    primitive = equation.primitive
    with context_of(equation):
        params = primitive.get_bind_params(equation.params | changed_params)
        results = primitive.bind(*operands(values, equation), **params)
    values.update(zip(equation.outvars, results if primitive.multiple_results else [results], strict=True))


def evaluate(jaxpr: Jaxpr, args: Sequence[Any], step: Callable[[JaxprEqn, Values], None] = run) -> list[Any]:
    values = inputs(jaxpr, args)
    for equation in jaxpr.eqns:
        step(equation, values)
    return [read(values, atom) for atom in jaxpr.outvars]
