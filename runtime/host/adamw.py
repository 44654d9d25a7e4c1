"""AdamW on the host's cores, in one pass over memory."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from shunter.runtime.host import library

PLATFORMS = library.PLATFORMS


def scalars(
    count: ArrayLike,
    *,
    learning_rate: ArrayLike,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    weight_decay: ArrayLike = 0.0,
    nesterov: bool = False,
) -> jax.Array:
    """The numbers of step `count`, from 1, in the order of `AdamWScalars` in native/adamw.h."""
    count = jnp.asarray(count, jnp.float32)
    if nesterov:
        moment_scale, gradient_scale = b1 / (1 - b1 ** (count + 1)), (1 - b1) / (1 - b1**count)
    else:
        moment_scale, gradient_scale = 1 / (1 - b1**count), jnp.zeros(())
    numbers = (b1, 1 - b1, b2, 1 - b2, moment_scale, gradient_scale, 1 / (1 - b2**count))
    return jnp.stack(
        [jnp.asarray(x, jnp.float32) for x in (*numbers, eps, eps_root, learning_rate, weight_decay)]
    )


def step(
    scalars: jax.Array,
    gradient: jax.Array,
    mu: jax.Array,
    nu: jax.Array,
    weights: jax.Array | None = None,
    out_dtype: DTypeLike | None = None,
    *,
    instruction_set: str = "",
) -> tuple[jax.Array, jax.Array, jax.Array | None, jax.Array | None]:
    """Steps one shard in place, and returns `(mu, nu, weights, out)`.

    Args:
        scalars: From `scalars`.
        gradient: f32 or bf16.
        mu: The first moment, in f32. Likewise `nu` and `weights`.
        weights: With them, `out` is their new value. Without, it is the update with no weight decay.
        out_dtype: f32 or bf16, or None for no `out`.
        instruction_set: One of `_native.instruction_sets()`. By default, the fastest.
    """
    state = [mu, nu] if weights is None else [mu, nu, weights]
    narrow = [gradient.dtype, *([] if out_dtype is None else [jnp.dtype(out_dtype)])]
    if any(x.dtype != jnp.float32 for x in state) or any(
        d not in (jnp.float32, jnp.bfloat16) for d in narrow
    ):
        found = ", ".join(str(dtype) for dtype in (*(x.dtype for x in state), *narrow))
        raise TypeError(f"The CPU AdamW takes f32 state, with f32 or bf16 gradients and output; got {found}.")
    if any(x.shape != gradient.shape for x in state):
        raise ValueError(
            f"The gradient has shape {gradient.shape}, and the state {[x.shape for x in state]}."
        )
    types: list[Any] = [jax.typeof(x) for x in state]
    if out_dtype is not None:
        types.append(jax.typeof(gradient).update(dtype=narrow[1], weak_type=False))
    library.load()
    aliases = {2 + i: i for i in range(len(state))}
    call = jax.ffi.ffi_call("shunter_adamw", types, input_output_aliases=aliases)
    results = call(scalars, gradient, *state, instruction_set=instruction_set)
    return (
        results[0],
        results[1],
        None if weights is None else results[2],
        None if out_dtype is None else results[-1],
    )
