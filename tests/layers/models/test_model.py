import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import shunter
from shunter import Llama
from tests.layers.models.small_llama import CONFIG, TOKENS, build
from tests.support.numerics import assert_close
from tests.support.serving import drawn, kernel_calls, ops_in

SEGMENTS = np.tile((np.arange(16) >= 6).astype(np.int32), (4, 1))
POSITIONS = np.tile(np.r_[:6, :10].astype(np.int32), (4, 1))
LABELS = np.where(np.arange(16) % 5 == 0, -100, TOKENS[::-1])


def fused(model):
    return shunter.swap(model, rules=Llama.swap_rules())


def loss(model):
    return model.loss(TOKENS, LABELS, POSITIONS, SEGMENTS)


def loss_and_gradients(model):
    return jax.tree.leaves(jax.jit(jax.value_and_grad(loss))(model))


@functools.cache
def of_the_stock_model():
    return loss_and_gradients(build())


def test_only_the_swapped_model_calls_our_ops():
    assert kernel_calls(loss, build()) == set()
    assert ops_in(loss, fused(build())) == {
        "attention", "gated_mlp", "linear", "linear_cross_entropy", "rms_norm", "rotary",
    }  # fmt: skip


def test_the_swapped_model_has_the_stock_loss_and_gradients():
    assert_close(loss_and_gradients(fused(build())), of_the_stock_model(), 2e-5)


@pytest.mark.parametrize(
    ("form", "sizes"),
    [
        (fused, {"fsdp": 2, "tensor": 4}),  # More tensor shards than KV heads.
        pytest.param(fused, {"data": 2, "tensor": 2, "context": 2}, marks=pytest.mark.slow),
        pytest.param(nnx.clone, {"fsdp": 2, "tensor": 2, "context": 2}, marks=pytest.mark.slow),
    ],
)
def test_the_mesh_does_not_change_the_result(form, sizes):
    mesh = shunter.mesh(**sizes)
    model = shunter.shard(form(build()), mesh, rules=CONFIG.sharding_rules(mesh))
    with jax.set_mesh(mesh):
        actual = loss_and_gradients(model)
    assert_close(actual, of_the_stock_model(), 2e-5)


@pytest.mark.parametrize("sizes", [{"fsdp": 4}, {"data": 2, "context": 2, "tensor": 2}], ids=str)
def test_on_a_mesh_the_embedding_is_jnp_take_and_sums_its_gradient_in_float32(sizes):
    model = build()
    model.embed_tokens.dtype = jnp.bfloat16
    embed, table = fused(model).embed_tokens, model.embed_tokens.embedding[...]
    ids = np.array([[0, 31, 32, 63], [-1, -33, -64, -65], [64, 1000, 5, 5], [7, 7, 7, 7]])
    expected = jnp.take(table, ids, axis=0).astype(jnp.bfloat16)
    with jax.set_mesh(shunter.mesh(devices=jax.devices()[: math.prod(sizes.values())], **sizes)):
        rows = jax.jit(lambda embed: embed(ids))(embed)
        # A sum of ones in bfloat16 stops at 256.
        gradient = jax.jit(jax.grad(lambda embed: embed(np.full((4, 512), 40)).sum(dtype=float)))(embed)
        with pytest.raises(TypeError, match="integer"):
            jax.eval_shape(embed, ids + 0.5)
    np.testing.assert_array_equal(np.float32(rows), np.float32(expected))
    np.testing.assert_array_equal(gradient.embedding[...][:, 0], 2048 * (np.arange(64) == 40))


@pytest.mark.parametrize("form", [nnx.clone, fused])
def test_a_packed_document_is_scored_as_it_is_alone(form):
    losses = jax.jit(lambda model, *batch: model.loss(*batch, reduction="none"))
    model = form(build())
    packed = losses(model, TOKENS, LABELS, POSITIONS, SEGMENTS)
    assert_close(packed[:, 6:], losses(model, TOKENS[:, 6:], LABELS[:, 6:]), 1e-5)
    assert np.array_equal(packed == 0, LABELS == -100)


def test_a_tensor_axis_that_does_not_divide_the_heads_is_refused():
    with pytest.raises(ValueError, match=r"tensor=8.*4 attention heads"):
        CONFIG.sharding_rules(shunter.mesh(tensor=8))


def test_on_a_gpu_heads_that_cudnn_refuses_go_to_xla_with_a_warning():
    model = nnx.eval_shape(
        lambda: Llama(dataclasses.replace(CONFIG, head_dim=6), dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    )
    gpu = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", 132, "cuda")
    with (
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=gpu)),
        pytest.warns(UserWarning, match="Attention runs in XLA"),
    ):
        assert jax.eval_shape(loss, model).shape == ()


@pytest.mark.parametrize("owner, name", [("self_attn", "q_proj"), ("mlp", "up_proj")])
def test_the_rules_keep_an_adapter_that_was_put_in(owner, name):
    config = shunter.LlamaConfig(
        vocab_size=16, features=8, layers=1, heads=2, kv_heads=1, head_dim=4, hidden_features=8
    )
    model = shunter.Llama(config, rngs=nnx.Rngs(0))
    adapted = nnx.LoRALinear(8, 8, lora_rank=2, use_bias=False, rngs=nnx.Rngs(1))
    setattr(getattr(model.layers[0], owner), name, adapted)
    model, run = drawn(model), jax.jit(lambda model: model(jnp.arange(6)[None]))
    assert_close(run(shunter.swap(model, rules=shunter.Llama.swap_rules())), run(model), 1e-5)


def test_with_an_adapter_the_mlp_keeps_fp8_and_says_that_it_is_not_fused():
    model = build(layers=1)
    mlp = model.layers[0].mlp
    mlp.up_proj = nnx.LoRALinear(*mlp.up_proj.kernel.shape, lora_rank=2, use_bias=False, rngs=nnx.Rngs(1))
    swapped = shunter.swap(mlp, rules=Llama.swap_rules(), quantize="fp8")
    report = shunter.explain(lambda mlp, x: mlp(x), swapped, jnp.ones((2, 4, CONFIG.features)))
    assert [k.module for k in report.kernels if k.confirmed] == ["gate_proj", "up_proj", "down_proj"]
    for said in (report.warnings[0].problem, shunter.swap_summary(swapped).left[-1].reason):
        assert "its up_proj is not a plain Linear" in said


def test_the_rules_keep_a_matmul_that_was_put_in():
    model = build(layers=1)
    for layer in (model.layers[0].self_attn.k_proj, model.layers[0].mlp.down_proj):
        layer.dot_general = lambda *args, **kwargs: 9 * jax.lax.dot_general(*args, **kwargs)
    assert_close(nnx.jit(loss)(fused(model)), nnx.jit(loss)(model), 1e-5)


def test_labels_that_are_bytes_all_count():
    model, text = build(vocab_size=256), np.array([[156, 200, 255, 3]], np.uint8)
    losses = nnx.jit(lambda model, text: model.loss(text, text, reduction="none"))
    assert_close(losses(model, text), losses(model, text.astype(np.int32)), 1e-6)


@pytest.mark.parametrize("name", ["labels", "positions", "segment_ids"])
@pytest.mark.parametrize("shape", [(16,), (4, 1)])
def test_an_argument_that_would_only_broadcast_is_refused(name, shape):
    with pytest.raises(ValueError, match=f"{name} must have the shape of tokens"):
        build().loss(TOKENS, **{"labels": LABELS, name: np.zeros(shape, np.int32)})


def test_a_users_layer_keeps_its_state_under_fsdp():
    class Counting(nnx.Module):
        def __call__(self, x):
            self.seen = nnx.Intermediate(jnp.ones(()))
            return x

    def state_after(mesh):
        model = build(layers=3)
        model.layers[1].mlp = Counting()
        model.layers[2].mlp = nnx.BatchNorm(32, rngs=nnx.Rngs(0))
        with jax.set_mesh(mesh):
            nnx.jit(lambda model: model(TOKENS))(model)
        return jax.device_get(nnx.state(model, nnx.Not(nnx.Param)))

    split, whole = state_after(shunter.mesh(data=4, fsdp=2)), state_after(shunter.mesh(data=8))
    assert len(jax.tree.leaves(split)) == 3
    assert_close(split, whole, 1e-5)


def test_the_rules_keep_the_methods_of_a_users_subclass():
    model = build(tied=False)

    def doubling(module, method):
        def doubled(*arguments):
            return jax.tree.map(lambda x: 2 * x, getattr(kind, method)(*arguments))

        kind = type(module)
        object.__setattr__(module, "__class__", type("Doubling", (kind,), {method: doubled}))

    doubling(model.embed_tokens, "table")
    doubling(model.layers[0].self_attn, "heads")
    doubling(model.lm_head, "logits")
    assert_close(nnx.jit(loss)(fused(model)), nnx.jit(loss)(model), 1e-5)
