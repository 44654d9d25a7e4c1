"""What the NNX and Linen mixtures of experts share: the parameters and the call."""

from typing import Any

import jax
import jax.numpy as jnp
from flax.nnx.nn import dtypes

from shunter import ops
from shunter.layers.modules.router import route

KERNELS = ("router", "gate", "up", "down")


def check(experts: int, top: int, scoring: str, activation: str, shared_hidden: int) -> None:
    if not 1 <= top <= experts:
        raise ValueError(f"top is {top}. A token can choose from 1 to all {experts} of the experts.")
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"scoring is {scoring!r}. Pass 'softmax' or 'sigmoid'.")
    if shared_hidden and activation == "clamped_swiglu":
        raise ValueError("A shared expert cannot have the activation 'clamped_swiglu'. Choose another.")


def kernel_shapes(features: int, hidden: int, experts: int) -> dict[str, tuple[int, ...]]:
    wide = experts, features, hidden
    return dict(zip(KERNELS, ((features, experts), wide, wide, (experts, hidden, features)), strict=True))


def initial(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Each expert starts as a dense layer would."""
    return jax.nn.initializers.lecun_normal(batch_axis=tuple(range(len(shape) - 2)))(key, shape, dtype)


def mixture(
    layer: Any, x: jax.Array, mask: Any, kernels: list[jax.Array], shared: Any, return_losses: bool
) -> Any:
    x = jnp.asarray(x)
    if x.ndim < 2 or (mask is not None and jnp.shape(mask) != x.shape[:-1]):
        raise ValueError(
            f"MoE takes x as [..., length, features] and mask as [..., length], not {x.shape} and "
            f"{mask if mask is None else jnp.shape(mask)}."
        )
    real = jnp.ones(x.shape[:-1], bool) if mask is None else jnp.asarray(mask, bool)
    x = jnp.where(real[..., None], x, 0)  # Padding may hold anything.
    indices, weights, losses = route(
        x, kernels[0], real, top=layer.top, scoring=layer.scoring, renormalize=layer.renormalize
    )
    gate, up, down = kernels[1:]
    dtype = dtypes.canonicalize_dtype(x, gate, dtype=layer.dtype)
    settings = {"activation": layer.activation, "quantize": layer.quantize, "dtype": dtype}
    out = ops.experts(x, gate, up, down, indices, weights, **settings)
    out = out if shared is None else out + shared(x)
    rows = jnp.maximum(real.any(-1).sum(), 1)
    return (out, jax.tree.map(lambda each: each.sum() / rows, losses)) if return_losses else out
