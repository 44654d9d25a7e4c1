"""AdamW with clipping, which leaves everything as it was when a step is bad."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding

import shunter
from shunter.launch.train.settings import Settings
from shunter.launch.train.state import State, Weights

_B1, _B2, _EPSILON = 0.9, 0.95, 1e-8


def _adamw(settings: Settings, learning_rate: Any, scale: Any, applies: Any) -> optax.GradientTransformation:
    """Elementwise throughout, so XLA makes it one pass and `offload` can stream it in slices."""
    adam = optax.scale_by_adam(_B1, _B2, _EPSILON)

    def update(gradients: Any, old: Any, parameters: Any = None) -> tuple[Any, Any]:
        def change(direction: jax.Array, parameter: jax.Array) -> jax.Array:
            decay = settings.weight_decay * parameter if parameter.ndim > 1 else 0
            return jnp.where(applies, -learning_rate * (direction + decay), 0)

        directions, new = adam.update(jax.tree.map(lambda gradient: gradient * scale, gradients), old)
        kept = jax.tree.map(lambda after, before: jnp.where(applies, after, before), new, old)
        return jax.tree.map(change, directions, parameters), kept

    plain = optax.GradientTransformation(adam.init, update)
    return shunter.offload(plain) if "optimizer" in settings.offload else plain


def compiler_options(settings: Settings) -> dict[str, Any]:
    # XLA counts moments on the host as if they were on the GPU, and repeats matmuls to make room for them.
    return {"xla_disable_hlo_passes": "rematerialization"} if "optimizer" in settings.offload else {}


def abstract_state(settings: Settings, params: Weights, count: Any) -> optax.ScaleByAdamState:
    """Offloading changes only where the moments lie, so checkpoints pass both ways."""

    def moment(parameter: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        if "optimizer" not in settings.offload:
            return parameter
        on_host = parameter.sharding.with_memory_kind("pinned_host")
        if on_host.memory_kind is None:  # A sharding on absent devices forgets it.
            on_host = NamedSharding(on_host.mesh.abstract_mesh, on_host.spec, memory_kind="pinned_host")
        return parameter.update(sharding=on_host)

    return optax.ScaleByAdamState(count, jax.tree.map(moment, params), jax.tree.map(moment, params))


def first_state(settings: Settings, params: Weights, count: jax.Array) -> optax.ScaleByAdamState:
    """`count` is a zero on the whole mesh. Optax would make its own on one device."""
    moments: Any = _adamw(settings, 0.0, 1.0, True).init(params)
    return moments._replace(count=count)


def apply(
    settings: Settings,
    state: State,
    summed_gradients: Weights,
    *,
    tokens: jax.Array,
    loss: jax.Array,
    learning_rate: jax.Array,
) -> tuple[Any, Any, jax.Array, jax.Array]:
    """Returns the new parameters and moments, the mean gradient's norm, and whether the step was applied.

    The norm that clipping needs is finite only if every gradient is, so the guard reads nothing more. The
    division by `tokens` rides on the clipping factor.
    """
    norm = optax.tree.norm(summed_gradients) / tokens
    applies = jnp.isfinite(norm) & jnp.isfinite(loss)
    scale = (settings.clip / jnp.maximum(norm, settings.clip) if settings.clip else 1.0) / tokens
    adamw = _adamw(settings, learning_rate, scale, applies)
    changes, moments = adamw.update(summed_gradients, state["optimizer"], state["params"])
    return optax.apply_updates(state["params"], changes), moments, norm, applies
