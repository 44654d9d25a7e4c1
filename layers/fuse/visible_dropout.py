"""Where the rest of a function can see which weights a site dropped, it is given the op's mask."""

from collections.abc import Collection, Sequence
from typing import Any

from shunter.layers.fuse.matching.sites import SiteDropout, operand
from shunter.runtime.jaxpr.graph import Graph, Identity, Node, has_effects
from shunter.runtime.jaxpr.rewrite import Replacement, evaluate
from shunter.runtime.jaxpr.terms import Term


def draws(graph: Graph) -> dict[Identity, list[Node]]:
    """Has each mask with its copies: two draws from one key give the same mask."""
    found: dict[Identity, list[Node]] = {}
    for node in graph.nodes("jit"):
        found.setdefault(node.identity, []).append(node)
    return found


def escapes(masks: Sequence[Node], closed: Collection[Node]) -> bool:
    """Whether one of `masks` reaches a result or an effect other than through `closed`."""
    seen, waiting = set(closed), list(masks)
    while waiting:
        if (node := waiting.pop()) not in seen:
            if node.is_result or any(map(has_effects, node.users)):
                return True
            seen.add(node)
            waiting += (out for step in node.users for out in step.outputs)
    return False


def with_choices(kept: Node, dropouts: Sequence[SiteDropout]) -> Replacement:
    """The plain code's mask, with each op's choice in the part that it reads."""
    assert kept.step is not None
    key = operand(Term.whole(kept.inputs[0]))
    inputs = [*kept.inputs, key.term.node]

    def make(*arrays: Any) -> list[Any]:
        (mask,) = evaluate([kept], dict(zip(inputs, arrays, strict=True)))
        for dropout in dropouts:
            mask = dropout.written(mask, key.read(arrays[-1]))
        return [mask]

    return Replacement([kept], inputs, make, kept.step)
