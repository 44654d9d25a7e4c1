"""`shunter.host_adamw`: AdamW whose state never leaves the host, since the host's cores update it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from shunter.runtime.host import adamw
from shunter.runtime.kernel.op import kernel
from shunter.runtime.memory.spaces import DEVICE, HOST, is_traced, offloaded
from shunter.runtime.offload.host_state import made_on_host


class MasterWeights(NamedTuple):
    """Float32 copies of the bfloat16 parameters, with None for each float32 one."""

    weights: Any


def host_adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any | Callable[[Any], Any] = None,
    *,
    nesterov: bool = False,
    master_weights: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adamw`, computed on the host's cores. Only gradients and updates cross the link.

    The arguments and the state's tree are those of `optax.adamw`. The moments are always float32, lie in
    pinned host memory, and are updated in place if the state is donated to the step.

    Args:
        master_weights: Keeps a float32 copy of each bfloat16 parameter, as a last item of the state, and
            steps that. `optax.apply_updates` then makes each parameter its rounded copy, so nothing else
            may change the updates or the parameters.

    Example:
        >>> import jax.numpy as jnp, optax, shunter
        >>> params, tx = jnp.ones(2), shunter.host_adamw(0.5, weight_decay=0.0)
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> optax.apply_updates(params, updates).round(3).tolist()
        [0.5, 0.5]
    """
    if mu_dtype is not None and jnp.dtype(mu_dtype) != jnp.float32:
        raise ValueError(
            f"`host_adamw` keeps its moments in float32, but `mu_dtype` is {jnp.dtype(mu_dtype)}. "
            "Leave it out, or use shunter.offload(optax.adamw(...))."
        )
    for name, rate in {"b1": b1, "b2": b2}.items():
        if jnp.issubdtype(dtype := jnp.result_type(rate), jnp.floating) and dtype.itemsize < 4:
            raise TypeError(
                f"`host_adamw` got `{name}` in {dtype}, which is too coarse for it: bfloat16 rounds 0.999 to "
                "1, which gives NaN. `optax.inject_hyperparams` rounds to the parameters' dtype, so call "
                "optax.inject_hyperparams(shunter.host_adamw, hyperparam_dtype=jnp.float32)."
            )
    # Chained as in `optax.adamw`, these two keep the counters of the schedules.
    scaling = optax.scale_by_learning_rate(learning_rate)

    def decaying(params: Any) -> optax.GradientTransformation:
        """It is applied to scalars, so a mask that looks at shapes is asked here. A module is a tree."""
        is_function = callable(mask) and all(map(callable, jax.tree.leaves(mask)))
        return optax.add_decayed_weights(weight_decay, mask(params) if is_function else mask)

    def init(params: Any) -> tuple[Any, ...]:
        jax.tree.map_with_path(_require_float, params)
        wide = optax.tree.cast(params, jnp.float32)
        state = optax.scale_by_adam().init(wide), decaying(params).init(params), scaling.init(params)
        if not master_weights:
            return state
        copies = jax.tree.map(lambda p, copy: None if p.dtype == copy.dtype else copy, params, wide)
        return *state, MasterWeights(copies)

    def step(gradients: Any, state: tuple[Any, ...], params: Any) -> tuple[Any, tuple[Any, ...]]:
        adam, decay_state, rate_state = state[:3]
        count = optax.safe_increment(adam.count)
        # What the two make of ones is each parameter's decay, and minus the learning rate.
        ones = jax.tree.map(lambda _: jnp.ones(()), params)
        decays, decay_state = decaying(params).update(optax.tree.zeros_like(ones), decay_state, ones)
        rate, rate_state = scaling.update(-jnp.ones(()), rate_state)

        def step_one(param: Any, gradient: Any, decay: Any, mu: Any, nu: Any, master: Any) -> tuple[Any, ...]:
            numbers = adamw.scalars(
                count, learning_rate=rate, b1=b1, b2=b2, eps=eps, eps_root=eps_root, weight_decay=decay,
                nesterov=nesterov,
            )  # fmt: skip
            if master is None:
                change, mu, nu = _on_host(numbers, gradient, mu, nu)
                return (change - rate * decay * param).astype(jnp.result_type(gradient, param)), mu, nu, None
            new, mu, nu, master = _on_host(numbers, gradient, mu, nu, master)
            return new.astype(jnp.float32) - param.astype(jnp.float32), mu, nu, master

        tree: Any
        leaves, tree = jax.tree.flatten(params)
        masters = state[3].weights if master_weights else jax.tree.map(lambda _: None, params)
        operands = map(tree.flatten_up_to, (gradients, decays, adam.mu, adam.nu, masters))
        results = [step_one(*each) for each in zip(leaves, *operands, strict=True)]
        updates, mu, nu, masters = (tree.unflatten([each[i] for each in results]) for i in range(4))
        new = optax.ScaleByAdamState(count, mu, nu), decay_state, rate_state
        return updates, (*new, MasterWeights(masters)) if master_weights else new

    compiled = jax.jit(step)

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("`host_adamw` needs the parameters: call update(gradients, state, params).")
        return (step if is_traced((updates, state, params)) else compiled)(updates, state, params)

    return optax.GradientTransformationExtraArgs(made_on_host(init), update)


def _require_float(path: Any, param: Any) -> None:
    if param.dtype not in (jnp.float32, jnp.bfloat16):
        raise TypeError(
            f"`host_adamw` takes float32 and bfloat16 parameters, but params{jax.tree_util.keystr(path)} is "
            f"{param.dtype}. Use shunter.offload(optax.adamw(...)), which takes any."
        )


def _on_host(numbers: jax.Array, gradient: jax.Array, *state: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the change, or with master weights the new parameter, and then the new state."""
    op = _OPS[len(state)]
    if gradient.size == 0 or gradient.ndim == 0:
        return op(numbers, gradient, *state, implementation="xla")
    result, *new = op(numbers, gradient, *map(offloaded, state))
    # XLA puts every result of a call on the host if one operand is there, whatever their types say.
    return jax.device_put(result, DEVICE), *(jax.device_put(array, HOST) for array in new)


def _native(numbers: Any, gradient: Any, mu: Any, nu: Any, master: Any = None) -> tuple[Any, ...]:
    dtype = gradient.dtype if master is None else jnp.bfloat16
    mu, nu, master, result = adamw.step(numbers, gradient, mu, nu, master, dtype)
    return (result, mu, nu) if master is None else (result, mu, nu, master)


def _reference(numbers: Any, gradient: Any, *state: Any) -> tuple[Any, ...]:
    """The native pass in plain JAX, on the device."""
    b1, not_b1, b2, not_b2, mu_scale, gradient_scale, nu_scale, eps, eps_root, rate, decay = numbers
    mu, nu, *master = (jax.device_put(array, DEVICE) for array in state)
    wide = gradient.astype(jnp.float32)
    mu, nu = b1 * mu + not_b1 * wide, b2 * nu + not_b2 * wide * wide
    direction = (mu_scale * mu + gradient_scale * wide) / (jnp.sqrt(nu_scale * nu + eps_root) + eps)
    if not master:
        return (-rate * direction).astype(gradient.dtype), mu, nu
    new = master[0] - rate * (direction + decay * master[0])
    return new.astype(jnp.bfloat16), mu, nu, new


def _op(states: int) -> Any:
    arrays = ", ".join(["..."] * (states + 1))
    op = kernel(_reference, f"numbers, {arrays} -> {arrays}", name="host_adamw")
    for platform in adamw.PLATFORMS:
        op.register("native", _native, platform=platform)
    return op


_OPS = {states: _op(states) for states in (2, 3)}
