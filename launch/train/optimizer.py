"""AdamW with clipping, which leaves everything as it was when a step is bad."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

import shunter
from shunter.launch.train.model_source import Parameters
from shunter.launch.train.settings import Settings

# count, and mu and nu shaped like the parameters. The same with and without offload.
type Moments = dict[str, Any]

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
    # XLA counts moments on the host as if they were on the card, and repeats matmuls to make room for them.
    return {"xla_disable_hlo_passes": "rematerialization"} if "optimizer" in settings.offload else {}


def abstract_moments(settings: Settings, parameters: Parameters) -> Moments:
    def moment(parameter: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        if "optimizer" not in settings.offload:
            return parameter
        on_host = parameter.sharding.with_memory_kind("pinned_host")
        if on_host.memory_kind is None:  # A sharding on absent devices forgets it.
            on_host = NamedSharding(on_host.mesh.abstract_mesh, on_host.spec, memory_kind="pinned_host")
        return parameter.update(sharding=on_host)

    mesh = next(iter(parameters.values())).sharding.mesh
    count = jax.ShapeDtypeStruct((), jnp.int32, sharding=NamedSharding(mesh, PartitionSpec()))
    return {"count": count, "mu": jax.tree.map(moment, parameters), "nu": jax.tree.map(moment, parameters)}


def first_moments(settings: Settings, parameters: Parameters) -> Moments:
    state = _adamw(settings, 0.0, 1.0, True).init(parameters)
    return state._asdict()  # type: ignore[union-attr]


def apply(
    settings: Settings,
    parameters: Parameters,
    moments: Moments,
    summed_gradients: Parameters,
    *,
    tokens: jax.Array,
    loss: jax.Array,
    learning_rate: jax.Array,
) -> tuple[Parameters, Moments, jax.Array, jax.Array]:
    """Returns the new parameters and moments, the mean gradient's norm, and whether the step was applied.

    The norm that clipping needs is finite only if every gradient is, so the guard reads nothing more. The
    division by `tokens` rides on the clipping factor.
    """
    norm = optax.tree.norm(summed_gradients) / tokens
    applies = jnp.isfinite(norm) & jnp.isfinite(loss)
    scale = (settings.clip / jnp.maximum(norm, settings.clip) if settings.clip else 1.0) / tokens
    adamw = _adamw(settings, learning_rate, scale, applies)
    changes, state = adamw.update(summed_gradients, optax.ScaleByAdamState(**moments), parameters)
    return optax.apply_updates(parameters, changes), state._asdict(), norm, applies  # type: ignore[union-attr,return-value]
