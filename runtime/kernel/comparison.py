"""Made-up values, and the comparison of two backends' results and gradients."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from shunter.runtime.kernel.primitive import Arrays, Function, is_float, over_floats
from shunter.runtime.sharding.rules import Shape


def sample(shape: Shape, seed: int) -> jax.Array:
    """Random floats, as small as a trained model's. Masks hide nothing, and integers are 0."""
    if jax.dtypes.issubdtype(shape.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(seed), shape.shape)
    if not is_float(shape):
        return jnp.full(shape.shape, shape.dtype == bool, shape.dtype)
    return _normal(seed, shape.shape, shape.dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _normal(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    # A matrix is taken for a weight, and scaled so that a matmul with it stays near 1.
    scale = max(min(shape), 1) ** -0.5 if len(shape) == 2 else 1.0
    return (scale * jax.random.normal(jax.random.key(seed), shape, jnp.float32)).astype(dtype)


def with_gradients(function: Function, operands: Arrays) -> tuple[Callable[..., Any], list[jax.Array]]:
    """`run(cotangents, *operands)`, which returns the results and the gradients, and random cotangents."""

    def run(cotangents: Arrays, *operands: jax.Array) -> tuple[Arrays, Arrays]:
        every: list[jax.Array] = []

        def kept(*operands: jax.Array) -> Arrays:
            every[:] = function(*operands)
            return every

        of_floats, floats = over_floats(kept, operands)
        _, pull_back, results = jax.vjp(lambda *x: (of_floats(*x), list(every)), *floats, has_aux=True)
        return results, pull_back(list(cotangents))

    shapes = filter(is_float, jax.eval_shape(function, *operands))
    return run, [sample(shape, seed=100 + number) for number, shape in enumerate(shapes)]


def relative_errors(actual: Any, expected: Any) -> list[float]:
    """For each leaf, the norm of the difference over that of `expected`. NaN against a number is infinite."""
    return [float(error) for error in _errors(jax.tree.leaves(actual), jax.tree.leaves(expected))]


@jax.jit
def _errors(actual: Arrays, expected: Arrays) -> list[jax.Array]:
    errors = []
    for found, wanted in zip(actual, expected, strict=True):
        if not is_float(wanted):
            errors.append(jnp.where(jnp.all(found == wanted), 0.0, jnp.inf))
            continue
        wide = jnp.float32 if wanted.dtype.itemsize < 4 else wanted.dtype
        found, wanted = found.astype(wide), wanted.astype(wide)
        same = (found == wanted) | (jnp.isnan(found) & jnp.isnan(wanted))
        difference = jnp.linalg.norm(jnp.where(same, 0, found - wanted).ravel())
        norm = jnp.linalg.norm(jnp.where(jnp.isfinite(wanted), wanted, 0).ravel())
        errors.append(jnp.where(jnp.isnan(difference), jnp.inf, difference / jnp.where(norm > 0, norm, 1)))
    return errors
