"""AdamW with clipping, which leaves everything as it was when a step is bad."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.nnx.traversals import flatten_mapping

import shunter
from shunter.launch.train import master_weights
from shunter.launch.train.settings import Settings
from shunter.launch.train.stacking import rank_in_a_layer
from shunter.launch.train.state import State, Weights, name_of, on_host

_B1, _B2, _EPSILON = 0.9, 0.95, 1e-8


def _adamw(
    settings: Settings, params: Weights, learning_rate: Any, scale: Any, applies: Any
) -> optax.GradientTransformation:
    """Elementwise throughout, so XLA makes it one pass and `offload` can stream it in slices.

    Its state is the moments and the weights' remainders. It returns new weights, since a change that was
    added to a rounded weight would not give the next one exactly.
    """
    adam = optax.scale_by_adam(_B1, _B2, _EPSILON)

    def changed(path: jax.tree_util.KeyPath, direction: jax.Array, weight: jax.Array) -> jax.Array:
        # Experts stack their biases.
        is_matrix = rank_in_a_layer(path, weight) > 1 and not name_of(path).endswith("bias")
        decay = settings.weight_decay * weight if is_matrix else 0
        return weight + jnp.where(applies, -learning_rate * (direction + decay), 0)

    def update(gradients: Any, state: Any, _: Any = None) -> tuple[Any, Any]:
        old, remainders = state
        directions, new = adam.update(jax.tree.map(lambda gradient: gradient * scale, gradients), old)
        kept = jax.tree.map(lambda after, before: jnp.where(applies, after, before), new, old)
        weights = jax.tree.map_with_path(changed, directions, master_weights.joined(params, remainders))
        rounded, remainders = master_weights.split(weights, flatten_mapping(remainders))
        return rounded, (kept, remainders)

    plain = optax.GradientTransformation(adam.init, update)
    return shunter.offload(plain) if "optimizer" in settings.offload else plain


def abstract_state(settings: Settings, params: Weights, count: Any) -> optax.ScaleByAdamState:
    """Offloading changes only where the moments lie, so checkpoints pass both ways."""
    moments = jax.tree.map(on_host, params) if "optimizer" in settings.offload else params
    return optax.ScaleByAdamState(count, moments, moments)


def first_state(settings: Settings, params: Weights, count: jax.Array) -> optax.ScaleByAdamState:
    """`count` is a zero on the whole mesh. Optax would make its own on one device."""
    moments: Any = _adamw(settings, params, 0.0, 1.0, True).init(params)
    return moments._replace(count=count)


def apply(
    settings: Settings,
    state: State,
    summed_gradients: Weights,
    *,
    tokens: jax.Array,
    loss: jax.Array,
    learning_rate: jax.Array,
) -> tuple[State, jax.Array, jax.Array]:
    """Returns the next state, the mean gradient's norm, and whether the step was applied.

    The norm that clipping needs is finite only if every gradient is, so the guard reads nothing more. The
    division by `tokens` rides on the clipping factor.
    """
    norm = optax.tree.norm(summed_gradients) / tokens
    applies = jnp.isfinite(norm) & jnp.isfinite(loss)
    scale = (settings.clip / jnp.maximum(norm, settings.clip) if settings.clip else 1.0) / tokens
    adamw = _adamw(settings, state["params"], learning_rate, scale, applies)
    results: Any = adamw.update(summed_gradients, (state["optimizer"], state.get("remainders", {})))
    params, (moments, remainders) = results
    after = State(step=state["step"] + 1, params=params, optimizer=moments)
    return after | {"remainders": remainders} if remainders else after, norm, applies
