"""`rotary` with the query and key norms in the same pass."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from shunter import ops
from tests.support.hopper import both_passes, cute_kernels, lower_for_hopper
from tests.support.numerics import assert_as_accurate, assert_close, normal, with_gradients


def operands(tokens, heads, key_heads, dim, dtype):
    angles = normal(1, (tokens, dim // 2), scale=3.0)
    x = normal(0, (2, tokens, heads + 2 * key_heads, dim), dtype, 0.3)
    return x, 1 + normal(2, (heads + key_heads, dim), scale=0.3), np.cos(angles), np.sin(angles)


def ours(x, scale, cos, sin, **options):
    key_heads = x.shape[-2] - len(scale)
    return ops.rotary(x, cos, sin, key_heads=key_heads, norm_scale=scale, epsilon=0.01, **options)


def plain(x, scale, cos, sin):
    norm = nnx.RMSNorm(x.shape[-1], epsilon=0.01, use_scale=False, rngs=nnx.Rngs(0))
    normed = (norm(x[:, :, : len(scale)]) * scale).astype(x.dtype)
    turned = ops.rotary(normed, cos, sin, implementation="xla")
    return *jnp.split(turned, [2 * len(scale) - x.shape[-2]], 2), x[:, :, len(scale) :]


def test_it_is_flaxs_norm_and_then_rope():
    arguments = operands(5, 4, 2, 8, jnp.float32)
    assert_close(with_gradients(ours, *arguments), with_gradients(plain, *arguments), 1e-5)


def test_a_scale_without_a_row_for_each_head_is_refused():
    x, scale, *angles = operands(5, 4, 2, 8, jnp.float32)
    with pytest.raises(ValueError, match="a row for each query and key head"):
        ops.rotary(x, *angles, key_heads=2, norm_scale=scale[0])


@pytest.mark.slow
def test_each_pass_is_one_kernel():
    pytest.importorskip("cutlass", reason="needs the cutlass extra")
    text = lower_for_hopper(both_passes(ours, 2), *operands(64, 16, 8, 128, jnp.bfloat16))
    assert len(cute_kernels(text)) == 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((1001, 16, 8, 128), jnp.bfloat16),
        ((777, 4, 1, 256), jnp.bfloat16),
        ((7, 3, 1, 64), jnp.float32),
    ],
)
def test_on_hopper(sizes, dtype):
    x, *rest = operands(*sizes, dtype)
    actual = with_gradients(functools.partial(ours, implementation="cutlass"), x, *rest)
    exact = with_gradients(plain, x.astype(jnp.float32), *rest)
    assert_as_accurate(actual, with_gradients(plain, x, *rest), exact)
