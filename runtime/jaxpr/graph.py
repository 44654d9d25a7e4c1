"""A traced function as one graph of values, for patterns to be matched in.

Inner `jit`s are dissolved, and so are known softmaxes. The body of a loop, a branch or another call is a
scope of its own, and those of its parameters that never change know the value outside that they stand for.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from shunter.runtime.jaxpr import walking

EFFECTS = 1  # The bit of `Node.reaches` for everything that has an effect.


class Identity:
    """Shared by the nodes that one primitive makes of the same values. It holds what is known of them."""

    def __init__(self, static: bool = False) -> None:
        self.static = static  # Whether they depend on constants alone.
        self.known: dict[Any, Any] = {}


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    aval: Any
    identity: Identity
    step: "Step | None" = None
    value: Any = None  # Of a literal, or of an array that the function closes over.
    outer: "Node | None" = None
    # The dissolved call of which it is a result, if that has a rule for its derivative, and so must make it.
    call: "Step | None" = None
    op: str = ""  # The primitive that makes it, unless patterns must not look inside.
    users: list["Step"] = dataclasses.field(default_factory=list)
    reaches: int = 0  # A bit for each result of its scope that depends on it.
    is_result: bool = False
    sources: dict[Any, Any] = dataclasses.field(default_factory=dict)  # What `terms.source` has found.

    @property
    def inputs(self) -> Sequence["Node"]:
        return self.step.inputs if self.step else ()

    @property
    def params(self) -> dict[str, Any]:
        return self.step.equation.params if self.step else {}

    @property
    def position(self) -> int:
        return self.step.position if self.step else -1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        return self.aval.dtype


@dataclasses.dataclass(eq=False, repr=False)
class Step:
    equation: JaxprEqn
    calls: tuple[JaxprEqn, ...]  # The dissolved calls around it, outermost first.
    scope: "Scope"
    position: int
    inputs: list[Node]
    outputs: list[Node] = dataclasses.field(default_factory=list)
    bodies: list["Scope"] = dataclasses.field(default_factory=list)

    @property
    def names(self) -> source_info_util.NameStack:
        stacks = [equation.source_info.name_stack for equation in (*self.calls, self.equation)]
        return sum(stacks[1:], stacks[0])


@dataclasses.dataclass(eq=False, repr=False)
class Scope:
    owner: Step | None
    parameters: list[Node]
    steps: list[Step] = dataclasses.field(default_factory=list)
    results: list[Node] = dataclasses.field(default_factory=list)


class Graph:
    def __init__(self, jaxpr: Jaxpr, is_sealed: Any) -> None:
        """`is_sealed(name stack)` says whether patterns must leave the equations under those names alone."""
        self._is_sealed, self._positions = is_sealed, itertools.count()
        self._identities: dict[Any, Identity] = {}
        self._by_op: dict[str, list[Node]] = collections.defaultdict(list)
        self.top = self._scope(jaxpr, None, ())

    def nodes(self, *ops: str) -> list[Node]:
        """The values that these primitives make and that something uses, in every scope, in order."""
        found = (node for op in ops for node in self._by_op[op] if node.op and node.reaches)
        return sorted(found, key=lambda node: node.position)

    def _scope(self, jaxpr: Jaxpr, owner: Step | None, outer: Sequence[Node | None]) -> Scope:
        parameters = [
            Node(var.aval, node.identity if node else Identity(), outer=node)
            for var, node in itertools.zip_longest(jaxpr.invars, outer)
        ]
        scope = Scope(owner, parameters)
        scope.results = self._add(jaxpr, parameters, scope, ())
        for bit, result in enumerate(scope.results, 1):
            result.reaches, result.is_result = result.reaches | 1 << bit, True
        for step in reversed(scope.steps):
            reaches = EFFECTS if has_effects(step) else 0
            for output in step.outputs:
                reaches |= output.reaches
            for node in dict.fromkeys(step.inputs if reaches else ()):
                node.reaches |= reaches
                node.users.insert(0, step)
        return scope

    def _add(
        self, jaxpr: Jaxpr, inputs: Sequence[Node], scope: Scope, calls: tuple[JaxprEqn, ...]
    ) -> list[Node]:
        nodes = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            static = hasattr(value, "__array__") and not isinstance(value, jax.core.Tracer | jax.Ref)
            nodes[var] = Node(var.aval, self._identity(id(value), static), value=value)

        def read(atom: Any) -> Node:
            if not isinstance(atom, Literal):
                return nodes[atom]
            return Node(
                atom.aval,
                self._identity((atom.aval, np.asarray(atom.val).tobytes()), True),
                value=atom.val,
            )

        for equation in jaxpr.eqns:
            operands = [read(atom) for atom in equation.invars]
            if _dissolves(equation):
                results = self._add(equation.params["jaxpr"], operands, scope, (*calls, equation))
            elif _is_known_softmax(equation):
                results = self._add(equation.params["call_jaxpr"], operands, scope, (*calls, equation))
                call = Step(equation, calls, scope, next(self._positions), operands, results)
                for result in results:
                    result.call = call
            else:
                results = self._step(Step(equation, calls, scope, next(self._positions), operands))
            nodes.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _step(self, step: Step) -> list[Node]:
        equation, sealed = step.equation, self._is_sealed(step.names)
        key = (
            equation.primitive,
            *sorted(equation.params.items(), key=lambda item: item[0]),
            *(node.identity for node in step.inputs),
        )
        static = not equation.effects and all(node.identity.static for node in step.inputs)
        op = "" if sealed else equation.primitive.name
        for number, var in enumerate(equation.outvars):
            identity = Identity() if equation.effects else self._identity((number, key), static)
            step.outputs.append(Node(var.aval, identity, step, op=op))
        self._by_op[op] += step.outputs
        step.scope.steps.append(step)
        if not sealed:
            step.bodies = [self._scope(body, step, outer) for body, outer in _bodies(step)]
        return step.outputs

    def _identity(self, key: Any, static: bool) -> Identity:
        try:
            return self._identities.setdefault(key, Identity(static))
        except TypeError:  # A parameter that cannot be hashed.
            return Identity(static)


def has_effects(step: Step) -> bool:
    """JAX also counts the use of a mesh axis as an effect, though a collective that nothing uses may go."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in step.equation.effects)


def is_random(equation: JaxprEqn) -> bool:
    """Whether it is the call of one of `jax.random`'s samplers."""
    return (
        equation.primitive.name == "jit"
        and "jax/_src/random" in equation.params["jaxpr"].debug_info.func_src_info
    )


def _is_known_softmax(equation: JaxprEqn) -> bool:
    """JAX's or Optax's, or a logarithm of one. Unlike a user's, their rules give the true derivative."""
    if equation.primitive.name != "custom_jvp_call":
        return False
    body = equation.params["call_jaxpr"]
    takes_a_maximum = walking.contains(body, lambda inner: inner.primitive.name == "reduce_max")
    return takes_a_maximum and any(x in body.debug_info.func_src_info for x in ("jax/_src/", "optax/losses/"))


def _dissolves(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "jit" or is_random(equation):
        return False
    params = equation.params
    placed = any(
        isinstance(s, jax.sharding.Sharding) for s in (*params["in_shardings"], *params["out_shardings"])
    )
    return not (
        placed or any((*params["in_layouts"], *params["out_layouts"], *params["compiler_options_kvs"]))
    )


def scan_operands[T](params: dict[str, Any], operands: Sequence[T]) -> tuple[list[T], ...]:
    """A `scan`'s constants, first carry and scanned arrays."""
    return tuple(map(list, params["ft_in"].update(operands).unpack()))


def _bodies(step: Step) -> Iterator[tuple[Jaxpr, Sequence[Node]]]:
    """The bodies that rewrite.py can put together again, each with the values of its leading parameters."""
    params, inputs = step.equation.params, step.inputs
    match step.equation.primitive.name:
        case "scan":
            yield params["jaxpr"], scan_operands(params, inputs)[0]
        case "while" if not params["cond_jaxpr"].out_avals[0].shape:
            first = params["cond_nconsts"]
            yield params["cond_jaxpr"], inputs[:first]
            yield params["body_jaxpr"], inputs[first : first + params["body_nconsts"]]
        case "cond" if not params.get("branches_platforms"):
            yield from ((branch, inputs[1:]) for branch in params["branches"])
        case "remat2" if not params["differentiated"]:
            yield params["jaxpr"], inputs
        case "shard_map":
            yield params["jaxpr"], ()
        case "jit" if not is_random(step.equation):
            yield params["jaxpr"], ()
        case "custom_jvp_call":
            yield params["call_jaxpr"], ()
