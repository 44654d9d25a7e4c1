"""What a pattern yields: a site that an op can compute, or a near miss with its reason."""

import dataclasses
import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from shunter.runtime.jaxpr.graph import Node, has_effects
from shunter.runtime.jaxpr.indices import Axes
from shunter.runtime.jaxpr.layouts import CONSTRAINTS, Operand
from shunter.runtime.jaxpr.terms import FLOATS, Term, chain

# Primitives that give each element of their input another place or dtype, and no other value.
REARRANGING = ("reshape", "transpose", "squeeze", "convert_element_type", "copy")
VIEWS = (*REARRANGING, *CONSTRAINTS, "broadcast_in_dim", "pvary")


class Miss(Exception):
    """Raised by a pattern that has recognised its computation, and cannot show that the op gives the same."""


class SiteDropout(Protocol):
    node: Node  # Which weights the plain code keeps.

    def written(self, plain: jax.Array, rng: jax.Array) -> jax.Array:
        """The value of `node` with the op's choice in it, given the key that `node` is drawn from."""

    def clashes(self, other: Any) -> bool:
        """Whether one mask cannot hold the choices of both."""


type Compute = Callable[[Any, str | None], Sequence[jax.Array]]  # From the operands' arrays and `quantize`.


@dataclasses.dataclass(eq=False)
class Site:
    outputs: list[Node]
    operands: Any  # A tree of `Operand`s.
    compute: Compute  # The outputs.
    # The matmuls whose large results the op never stores. If they are needed anyway, it gains nothing.
    matmuls: Sequence[Node] = ()
    always_gains: bool = False  # Whether it saves memory or time even where only XLA serves the op.
    dropout: SiteDropout | None = None
    # If the op leaves some rows without dropout: a dearer `compute`, for a caller that can see the mask.
    dropping_in_every_row: Compute | None = None
    note: str = ""
    # Operands of which the op reads one half, where the plain code reads two equal ones. Their gradients
    # agree only further back.
    halved: Sequence[Operand] = ()


# Each with the node that stands for it in the user's code.
type Found = Iterator[tuple[Node, Site | Miss]]


def first_match(anchor: Node, attempts: Iterable[Callable[[], Site | None]]) -> Found:
    """The first attempt that makes a site, or else the first near miss."""
    miss = None
    for attempt in attempts:
        try:
            if site := attempt():
                yield anchor, site
                return
        except Miss as reason:
            miss = miss or reason
    if miss:
        yield anchor, miss


def operand(term: Term, *groups: Axes, sparse: bool = False, deepest: bool = False) -> Operand:
    if found := Operand.of(term, *groups, sparse=sparse, deepest=deepest):
        return found
    raise Miss("an operand is read in a pattern that no slice can take")


def downstream(start: Iterable[Node], through: Sequence[str], most: int = 48) -> Iterator[Node]:
    """The values that these primitives make of `start`, in order."""
    waiting, seen = [(node.position, id(node), node) for node in start], set[Node]()
    heapq.heapify(waiting)
    while waiting and len(seen) < most:
        *_, node = heapq.heappop(waiting)
        if node in seen:
            yield node
        for made in (made for step in node.users for made in step.outputs):
            if made.op in through and made.reaches and made not in seen:
                seen.add(made)
                heapq.heappush(waiting, (made.position, id(made), made))
    yield from (node for *_, node in sorted(waiting) if node in seen)


def only_user(node: Node) -> Node | None:
    alone = len(node.users) == 1 and not node.is_result and len(node.users[0].outputs) == 1
    return node.users[0].outputs[0] if alone else None


def hoisted(operands: Any, outputs: Sequence[Node]) -> set[Node]:
    """With several outputs an op runs at the first. These values must then be made earlier than written."""
    first, seen = min(node.position for node in outputs), set()
    waiting = [found.term.node for found in jax.tree.leaves(operands)]
    while waiting:
        node = waiting.pop()
        if node.position >= first and node not in seen:
            seen.add(node)
            waiting += node.inputs
    return seen


def are_ready(operands: Any, outputs: Sequence[Node]) -> bool:
    """Whether the values that must be made early are free to move."""
    return not any(
        node in outputs or (node.step and (node.step.bodies or has_effects(node.step)))
        for node in hoisted(operands, outputs)
    )


def rounds(node: Node) -> bool:
    """Whether the node is no cast, or one between floats that does not widen."""
    old, new = node.inputs[0].dtype, node.dtype
    return old == new or (old in FLOATS and new in FLOATS and new.itemsize <= old.itemsize)


def extended(node: Node) -> Node:
    """The last form that a value is given before it is used, so that an op can make that form at once."""
    while (user := only_user(node)) and user.op in REARRANGING and rounds(user):
        node = user
    return node


def narrowest(term: Term) -> Any:
    """The dtype that bounds the term's precision."""
    return min((inner.node.dtype for inner in chain(term)), key=lambda dtype: dtype.itemsize)


def multiplied(arrays: Sequence[jax.Array], powers: Sequence[float], coefficient: float = 1.0) -> Any:
    """The product, in float32 or wider unless it is just one of the arrays."""
    if len(arrays) == 1 and powers[0] == coefficient == 1:
        return arrays[0]
    result: Any = coefficient
    for array, power in zip(arrays, powers, strict=True):
        array = array.astype(jnp.promote_types(array.dtype, jnp.float32))
        result = result * (array if power == 1 else array ** (int(power) if power % 1 == 0 else power))
    return result


def precision_of(*matmuls: Node) -> Any:
    """A block in which an op multiplies float32 as precisely as these `dot_general`s do."""
    wanted = {
        p
        for node in matmuls
        if node.inputs[0].dtype.itemsize > 2
        for p in jax.tree.leaves(node.params["precision"])
    }
    ordinary = {jax.lax.Precision.DEFAULT, jax.lax.DotAlgorithmPreset.DEFAULT}
    return jax.default_matmul_precision("highest" if wanted - ordinary else None)
