import fnmatch
import json
import shutil

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import shunter
from shunter import Llama
from shunter.layers.models.hub import library as hub_library
from shunter.layers.models.hub import weights as hub_weights
from tests.layers.models.small_llama import build
from tests.support.numerics import assert_close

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
    model = build(tied=False, rope_scaling=(8.0, 1.0, 4.0, 64), eos_token_id=3, pad_token_id=5)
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


def test_a_folder_that_exists_keeps_its_mode(tmp_path):
    (folder := tmp_path / "model").mkdir(0o710)
    before = folder.stat()
    build().save_pretrained(folder)
    assert (folder.stat().st_mode, folder.stat().st_ino) == (before.st_mode, before.st_ino)
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("unusual", [{"features": 30}, {"epsilon": 1, "rope_scaling": (8, 1, 4, 64.0)}])
def test_any_model_is_written_and_one_that_transformers_refuses_names_the_remedy(tmp_path, unusual, caplog):
    (model := build(**unusual)).save_pretrained(tmp_path)
    assert_close(Llama.from_pretrained(tmp_path), model, 0)
    with hub_library.transformers() as transformers:
        if "features" in unusual and not transformers.__version__.startswith("4."):
            assert "not a multiple" in caplog.text and "with transformers 4.57" in caplog.text
        else:
            assert transformers.AutoConfig.from_pretrained(tmp_path).head_dim == 8 and not caplog.text


def test_the_shards_that_the_index_names_are_downloaded_and_no_others(saved, tmp_path, monkeypatch):
    (saved / "model.safetensors").rename(saved / "part[1].safetensors")
    (saved / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {NORM: "part[1].safetensors"}})
    )
    (saved / "model-old.safetensors").touch()
    (snapshot := tmp_path / "commit").mkdir()

    def download(name, revision, allow_patterns):
        for file in saved.iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert_close(Llama.from_pretrained("owner/name"), build(), 0)
    assert not (snapshot / "model-old.safetensors").exists()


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
