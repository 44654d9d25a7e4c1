"""Adds each block's gradients to the running sums as the backward pass leaves that block.

Given the whole gradient and then the additions, XLA puts off the weights' matmuls until the end of the pass.
It keeps their operands meanwhile, which for an 8B model is 25 GiB.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from shunter.launch.train.model_source import Parameters, with_parameters


def accumulating(model: Any, parameters: Parameters, sums: Parameters, *, at_once: bool) -> Any:
    """`model` with `parameters`, whose gradients will come out with `sums` added.

    Args:
        at_once: Whether the block before must wait for the additions. On a mesh, they follow a collective
            that should run beside that block.
    """
    seeded = {
        path: weight if path.startswith("layers.") else _adding(False, sums[path], weight, None)[0]
        for path, weight in parameters.items()
    }
    model, totals = with_parameters(model, seeded), with_parameters(model, sums)
    model.layers = nnx.List(
        [_Block(*pair, at_once) for pair in zip(model.layers, totals.layers, strict=True)]
    )
    return model


class _Block(nnx.Module):
    def __init__(self, block: nnx.Module, sums: nnx.Module, at_once: bool) -> None:
        self.block, self.sums, self.at_once = block, sums, at_once

    def __call__(self, stream: jax.Array, *rest: Any) -> Any:
        weights, tree = jax.tree.flatten(self.block)
        weights, stream = _adding(self.at_once, jax.tree.leaves(self.sums), weights, stream)
        return jax.tree.unflatten(tree, weights)(stream, *rest)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _adding(at_once: bool, sums: Any, weights: Any, stream: Any) -> tuple[Any, Any]:
    return weights, stream


def _forward(at_once: bool, sums: Any, weights: Any, stream: Any) -> tuple[Any, Any]:
    return (weights, stream), sums


def _backward(at_once: bool, sums: Any, cotangents: tuple[Any, Any]) -> tuple[Any, ...]:
    gradients, stream = cotangents
    added = jax.tree.map(jnp.add, sums, gradients), stream
    return None, *(jax.lax.optimization_barrier(added) if at_once else added)


_adding.defvjp(_forward, _backward)
