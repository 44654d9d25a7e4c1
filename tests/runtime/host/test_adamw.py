"""The CPU AdamW against optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from shunter import _native
from shunter.runtime.host import adamw
from tests.support.numerics import assert_close, normal

SETTINGS = {"learning_rate": 0.1, "b1": 0.8, "b2": 0.9, "eps": 1e-3, "eps_root": 1e-4, "weight_decay": 0.2}


@pytest.mark.parametrize(("dtype", "nesterov"), [(jnp.float32, False), (jnp.bfloat16, True)])
def test_three_steps_equal_optax(platform, dtype, nesterov):
    # Several threads' shares and a ragged end. On a GPU, more chunks than the ring has slots.
    size = (4 << 16 if platform == "cpu" else 4 << 22) + 77
    start, gradients = normal(0, (size,)), normal(1, (3, size), dtype)
    tx = optax.adamw(**SETTINGS, nesterov=nesterov)

    def stock(carry, gradient):
        updates, state = tx.update(gradient.astype(jnp.float32), carry[1], carry[0])
        return (carry[0] + updates, state), None

    def ours(carry, gradient):
        scalars = adamw.scalars(carry[0], **SETTINGS, nesterov=nesterov)
        update = adamw.step(scalars, gradient, *carry[1:3], None, jnp.float32)[3]
        *state, out = adamw.step(scalars, gradient, *carry[1:], dtype)
        return (carry[0] + 1, *state), (out, carry[3] * (1 - 0.1 * 0.2) + update)

    weights, (moments, *_) = jax.lax.scan(stock, (start, tx.init(start)), gradients)[0]
    (_, *state), (outs, updated) = jax.lax.scan(ours, (1, start * 0, start * 0, start), gradients)
    assert_close((*state, updated[-1]), (moments.mu, moments.nu, weights, weights), 1e-6)
    np.testing.assert_array_equal(outs[-1], state[2].astype(dtype))


def test_every_instruction_set_gives_the_same_bits(platform):
    gradient = normal(0, (1003,), jnp.bfloat16).at[:3].set(jnp.array([0, np.nan, np.inf], jnp.bfloat16))
    state, scalars = [abs(normal(seed, (1003,))) for seed in (1, 2, 3)], adamw.scalars(4, **SETTINGS)
    names = _native.instruction_sets()
    results = [adamw.step(scalars, gradient, *state, jnp.bfloat16, instruction_set=name) for name in names]
    assert names[-1] == "portable"
    for result in results:
        for actual, expected in zip(result, results[-1], strict=True):
            np.testing.assert_array_equal(np.float32(actual), np.float32(expected))
    assert np.isnan(np.float32(results[0][3])).tolist() == [False, True, True] + [False] * 1000


def test_bad_arguments():
    x, scalars = jnp.ones(3), adamw.scalars(1, learning_rate=1)
    with pytest.raises(TypeError, match="float16"):
        adamw.step(scalars, x.astype(jnp.float16), x, x)
    with pytest.raises(ValueError, match=r"\(2,\)"):
        adamw.step(scalars, x, x, x[:2])
    with pytest.raises(jax.errors.JaxRuntimeError, match="cannot run abacus"):
        jax.block_until_ready(adamw.step(scalars, x, x, x, instruction_set="abacus"))
