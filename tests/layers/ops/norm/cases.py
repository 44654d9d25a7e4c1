"""What the tests of both norms share."""

import jax.numpy as jnp

from shunter import ops

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32

# Widths that reach each vector size, rows narrower than a warp, overhanging steps and the limit.
NORM_CASES = [
    ((3, 700, 2048), BF16),
    ((1201, 3072), F16),
    ((37, 1001), F32),
    ((40001, 20), BF16),
    ((300, 16384), BF16),
    ((1, 578), BF16),
]


def rms_norm(x, scale, residual, **settings):
    return ops.rms_norm(x, scale, residual=residual, **settings)
