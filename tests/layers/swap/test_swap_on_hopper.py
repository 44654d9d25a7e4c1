"""Swapped models on the GPU, where `verify` compares real kernels with Flax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import shunter
from tests.support.numerics import normal
from tests.support.serving import drawn, kernel_calls

pytestmark = pytest.mark.gpu

KERNELS = {"attention": "mosaic_gpu", "layer_norm": "cutlass", "rms_norm": "cutlass"}


def backends(fn, *args):
    return {call.op: call.implementation for call in kernel_calls(fn, *args) if call.op in KERNELS}


class Encoder(linen.Module):
    @linen.compact
    def __call__(self, x, mask):
        attention = linen.MultiHeadAttention(4, dropout_rate=0.1, deterministic=False, dtype=jnp.bfloat16)
        return x + attention(linen.LayerNorm(dtype=jnp.bfloat16)(x), mask=mask)


def test_a_padded_linen_encoder_with_dropout_verifies_on_our_kernels():
    x, kept = normal(0, (2, 200, 256), jnp.bfloat16), np.arange(200) < np.array([[200], [77]])
    model, mask = Encoder(), kept[:, None, :, None] & kept[:, None, None, :]
    swapped, rngs = shunter.swap(model, skip="Multi*/*"), {"dropout": jax.random.key(0)}
    variables = drawn(jax.eval_shape(model.init, jax.random.key(0), x, mask), scale=0.1)
    with shunter.options(implementation=KERNELS, strict=True):
        served = backends(lambda variables: swapped.apply(variables, x, mask, rngs=rngs), variables)
        assert served == {"attention": "mosaic_gpu", "layer_norm": "cutlass"}
        assert shunter.verify(model, swapped, variables, x, mask, rngs=rngs).ok


def test_a_packed_llama_verifies_on_our_kernels():
    config = shunter.LlamaConfig(
        vocab_size=1024, features=256, layers=1, heads=4, kv_heads=2, head_dim=64, hidden_features=512
    )
    graph, shapes = nnx.split(
        nnx.eval_shape(lambda: shunter.Llama(config, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    )
    model = nnx.merge(graph, drawn(shapes, scale=0.2))
    swapped = shunter.swap(model, rules=shunter.Llama.swap_rules(), skip="*_proj")
    tokens = np.random.default_rng(0).integers(1024, size=(2, 256), dtype=np.int32)
    segments, positions = np.divmod(np.tile(np.arange(256, dtype=np.int32), (2, 1)), 100)
    batch = tokens, tokens[::-1], positions, segments
    with shunter.options(implementation=KERNELS, strict=True):
        served = backends(lambda model: model.loss(*batch), swapped)
        assert served == {"attention": "mosaic_gpu", "rms_norm": "cutlass"}
        assert shunter.verify(model, swapped, *batch, method="loss").ok
