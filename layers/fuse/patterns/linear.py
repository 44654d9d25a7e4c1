"""A large matmul with a weight, to be run in FP8."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from shunter import ops
from shunter.layers.fuse.matching.sites import Found, Miss, Site, first_match, operand
from shunter.runtime.jaxpr import algebra
from shunter.runtime.jaxpr.graph import Graph, Node
from shunter.runtime.jaxpr.indices import size_of
from shunter.runtime.jaxpr.layouts import restored
from shunter.runtime.jaxpr.terms import Term, depends, source

# Adapters and routers are narrower, and rounding to FP8 would cost them more time than it saves.
_FEWEST_FEATURES = 128


def find(graph: Graph) -> Found:
    for node in graph.nodes("dot_general"):
        yield from first_match(node, (functools.partial(_site, node, side) for side in (0, 1)))


def _site(node: Node, side: int) -> Site | None:
    root = Term.whole(node)
    if (found := algebra.matmul(root)) is None or node.params["dimension_numbers"][1][0]:
        return None
    x, weight = found.either_way()[side]
    if source(weight, far=True).node.step is not None:  # It is computed, so it is an activation.
        return None
    own = depends(weight)
    out = [axis for axis in root.axes if axis in own]
    tokens = [kept for axes in root.dimensions if (kept := [axis for axis in axes if axis not in own])]
    if min(size_of(found.axes), size_of(out)) < _FEWEST_FEATURES or not tokens:
        return None
    if jax.lax.Precision.HIGHEST in jax.tree.leaves(node.params["precision"]):
        raise Miss("it asks for the highest precision")
    dtype = jnp.result_type(*(x.dtype for x in node.inputs))

    def compute(arrays: Any, quantize: str | None) -> list[jax.Array]:
        return [restored(ops.linear(*arrays, quantize=quantize, dtype=dtype), [*tokens, out], root)]

    return Site(
        [node], [operand(x, *tokens, found.axes), operand(weight, found.axes, out, deepest=True)], compute
    )
