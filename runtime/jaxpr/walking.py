"""Reaches the jaxprs that an equation holds: the body of a call or a loop, or a cond's branches."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params


def bodies(equation: JaxprEqn) -> list[Jaxpr]:
    return list(jaxprs_in_params(equation.params))


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation at any depth, each before those in its bodies."""
    for equation in jaxpr.eqns:
        yield equation
        for body in bodies(equation):
            yield from equations(body)


def contains(jaxpr: Jaxpr, wanted: Callable[[JaxprEqn], bool]) -> bool:
    """Whether any equation is `wanted`, at any depth."""
    return any(equation_contains(equation, wanted) for equation in jaxpr.eqns)


def equation_contains(equation: JaxprEqn, wanted: Callable[[JaxprEqn], bool]) -> bool:
    # A scatter's way of combining two numbers is part of the op, and no code of its own.
    inner = jaxprs_in_params(equation.params | {"update_jaxpr": None})
    return wanted(equation) or any(contains(jaxpr, wanted) for jaxpr in inner)


def map_bodies(change: Callable[[Jaxpr], Jaxpr], params: Mapping[str, Any]) -> dict[str, Any]:
    """An equation's parameters, with `change(body)` in place of each body."""

    def changed(value: Any) -> Any:
        if type(value) is tuple or hasattr(value, "_make"):  # A cond's branches, or a linear solve's parts.
            return getattr(value, "_make", tuple)(map(changed, value))
        return change(value) if isinstance(value, Jaxpr) else value

    return {name: changed(value) for name, value in params.items()}
