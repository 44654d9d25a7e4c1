import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import shunter
from shunter import Llama
from shunter.layers.llama import hub_weights
from tests.layers.llama.small_llama import build
from tests.numerics import assert_close

NORM, HEAD, TABLE = "model.norm.weight", "lm_head.weight", "model.embed_tokens.weight"


@pytest.fixture
def saved(tmp_path):
    build().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def edit(folder, change):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


def test_a_checkpoint_in_several_files_loads_onto_a_mesh(tmp_path, monkeypatch):
    monkeypatch.setattr(hub_weights, "_FILE_BYTES", 20_000)
    model = build(tied=False, rope_scaling=(8.0, 1.0, 4.0, 64), eos_token_id=3)
    model.save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    loaded = Llama.from_pretrained(tmp_path, mesh=shunter.mesh(fsdp=4, tensor=2))
    assert loaded.config == model.config
    assert loaded.layers[0].mlp.up_proj.kernel[...].sharding.spec == jax.P("fsdp", "tensor")
    assert_close(loaded, model, 0)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors.update({HEAD: tensors[TABLE]}),
        lambda tensors: tensors.update({HEAD: tensors.pop(TABLE)}),
        lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4)}),
    ],
)
def test_harmless_differences_in_a_checkpoint_are_accepted(saved, change):
    edit(saved, change)
    assert_close(Llama.from_pretrained(saved), build(), 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(NORM), f"lacks {NORM}"),
        (lambda tensors: tensors.update({NORM: np.ones(3, np.float32)}), r"has shape \[3\].*\[32\]"),
        (lambda tensors: tensors.update({NORM: np.ones(32, np.int8)}), "stored as I8"),
        (lambda tensors: tensors.update({"model.norm.bias": tensors[NORM]}), "model.norm.bias, for which"),
        (lambda tensors: tensors.update({HEAD: tensors[TABLE] + 1}), "tie_word_embeddings=true"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(saved, change, message):
    edit(saved, change)
    with pytest.raises(ValueError, match=message):
        Llama.from_pretrained(saved)


def test_damaged_and_missing_files_are_named(saved):
    weights = saved / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(ValueError, match=r"model\.safetensors is missing or damaged"):
        Llama.from_pretrained(saved)
    weights.unlink()
    with pytest.raises(ValueError, match="Only safetensors are read"):
        Llama.from_pretrained(saved)
    (saved / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NORM: "../other"}}))
    with pytest.raises(ValueError, match="outside its folder"):
        Llama.from_pretrained(saved)


def test_saving_overwrites_nothing(saved):
    with pytest.raises(ValueError, match="already exists"):
        build(layers=2).save_pretrained(saved)
    assert Llama.from_pretrained(saved).config.layers == 1


def test_shared_and_frozen_weights_are_saved_under_each_name(tmp_path):
    model = build(layers=2, tied=False)
    model.lm_head.embedding = model.embed_tokens.embedding
    model.layers[1] = model.layers[0]
    model.norm.scale = nnx.Variable(model.norm.scale[...])
    model.wrap_blocks(shunter.remat)
    model.save_pretrained(tmp_path)
    assert_close(jax.tree.leaves(Llama.from_pretrained(tmp_path)), jax.tree.leaves(model), 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.layers.pop(), "lacks layers.0"),
        (lambda model: setattr(model.norm, "scale", nnx.Param(np.ones(3))), r"norm.scale is \[3\]"),
        (
            lambda model: setattr(
                model.layers[0].mlp, "up_proj", nnx.LoRALinear(32, 48, lora_rank=2, rngs=nnx.Rngs(0))
            ),
            "also has layers.0.mlp.up_proj",
        ),
    ],
)
def test_a_model_that_its_config_no_longer_describes_is_not_saved(tmp_path, change, message):
    change(model := build())
    with pytest.raises(ValueError, match=message):
        model.save_pretrained(tmp_path / "model")
    assert not list(tmp_path.iterdir())
