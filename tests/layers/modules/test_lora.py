"""`shunter.lora` gives the model whose kernels have the adapters merged in, swapped or not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import shunter
from tests.support.numerics import assert_close, normal, relative_error
from tests.support.runs import SMALL


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
        self.mlp = shunter.nnx.GatedMLP(16, 32, rngs=rngs)
        self.head = nnx.Linear(16, 4, rngs=rngs)

    def __call__(self, x):
        return self.head(self.mlp(self.attention(x)))


def trained(model):
    """The adapters' values, with none left at zero."""
    leaves, tree = jax.tree.flatten(nnx.to_pure_dict(nnx.state(model, nnx.LoRAParam)))
    return tree.unflatten(normal(i, leaf.shape, scale=0.1) for i, leaf in enumerate(leaves))


def merged(base, adapters, scale):
    weights = nnx.traversals.flatten_mapping(nnx.to_pure_dict(nnx.state(base)))
    flat = nnx.traversals.flatten_mapping(adapters)
    for *layer, _, name in flat:
        if name == "lora_a":
            change = scale * flat[*layer, "lora", "lora_a"] @ flat[*layer, "lora", "lora_b"]
            weights[*layer, "kernel"] += change.reshape(weights[*layer, "kernel"].shape)
    return nnx.merge(nnx.graphdef(base), nnx.traversals.unflatten_mapping(weights))


def assert_acts_as_merged(model, base, scale, loss):
    graph, _, frozen = nnx.split(model, nnx.LoRAParam, ...)
    ours = jax.jit(jax.value_and_grad(lambda values: loss(nnx.merge(graph, values, frozen))))
    theirs = jax.jit(jax.value_and_grad(lambda values: loss(merged(base, values, scale))))
    with shunter.options(strict=True, implementation="xla"):
        assert_close(ours(trained(model)), theirs(trained(model)), 1e-4)


@pytest.mark.parametrize("swap_first", [False, True])
def test_any_model_acts_as_its_merged_weights_do(swap_first):
    base, x = Block(nnx.Rngs(0)), normal(0, (2, 5, 16))
    model = shunter.lora(shunter.swap(base) if swap_first else base, 3, alpha=12, rngs=nnx.Rngs(1))
    assert len(jax.tree.leaves(trained(model))) == 2 * 8
    assert not jax.tree.leaves(nnx.state(base, nnx.LoRAParam))
    assert model.head.kernel is base.head.kernel
    assert_acts_as_merged(shunter.swap(model), base, 4, lambda model: jnp.sum(model(x) * x[..., :4]))


def test_the_decoder_keeps_its_fused_ops_with_some_projections_adapted():
    base, tokens = shunter.Decoder(SMALL.config, rngs=nnx.Rngs(0)), np.arange(16).reshape(2, 8)
    model = shunter.lora(base, 2, only=["*/[qvo]_proj", "*/up_proj", "*/down_proj"], rngs=nnx.Rngs(1))
    model = shunter.swap(model, rules=model.swap_rules())
    assert_acts_as_merged(model, base, 2, lambda model: model.loss(tokens, tokens + 1))


def test_a_base_in_fp8_is_the_rounded_base():
    base, x = Block(nnx.Rngs(0)), normal(0, (2, 5, 16))
    model = shunter.lora(base, 2, only="head", base_dtype=jnp.float8_e4m3fn, rngs=nnx.Rngs(1))
    assert (model.mlp.up.kernel.dtype, base.mlp.up.kernel.dtype) == (jnp.float8_e4m3fn, jnp.float32)
    assert 0.01 < relative_error(*(nnx.jit(lambda model: model(x))(each) for each in (model, base))) < 0.15


def test_what_cannot_be_adapted_is_refused():
    base, rngs = Block(nnx.Rngs(0)), nnx.Rngs(1)
    with pytest.raises(ValueError, match=r"'mpl' in `only` matches nothing.*'mlp'"):
        shunter.lora(base, only="mpl", rngs=rngs)
    with pytest.raises(ValueError, match="head has an adapter already"):
        shunter.lora(shunter.lora(base, only="head", rngs=rngs), rngs=rngs)
    with pytest.raises(ValueError, match="nothing to adapt"):
        shunter.lora(nnx.RMSNorm(4, rngs=rngs), rngs=rngs)
