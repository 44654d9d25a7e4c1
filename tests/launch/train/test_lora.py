"""`--lora`, and what a run of it is exported as."""

import dataclasses
import json
import math
import re
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import shunter
from shunter.launch.data.packing import ExampleBatches
from shunter.launch.data.tokenizer import Tokenizer
from shunter.launch.errors import UsageError
from shunter.launch.train.export import export_run
from shunter.launch.train.model_source import ModelSource
from shunter.launch.train.recipe import Recipe
from shunter.launch.train.settings import Settings
from shunter.launch.train.step import Step
from tests.support import corpora
from tests.support.hopper import needs_gpu_compiler
from tests.support.numerics import assert_close
from tests.support.runs import SMALL, column, contents, rows, small_step, train, write_pairs
from tests.support.targets import devices_for

# LoRA on examples, stopped after step 6, with a checkpoint of step 4. Never write it again.
FORMAT_3 = Path(__file__).parents[1] / "format_3"
BASE = FORMAT_3.with_name("format_2") / "model"
ITS_SETTINGS = {
    "lora": 2,
    "lora_alpha": 6.0,
    "lora_targets": ("[qv]_proj", "mlp"),
    "steps": 8,
    "eval_every": 4,
}
# The losses of its steps 5 to 8, had it gone on, and then the held-out loss.
LATER_LOSSES = [2.754519, 2.754376, 2.752204, 2.751365, 2.742607]


def resume(run, model=BASE, **way):
    data = (write_pairs(run.with_name("pairs.jsonl")),)
    return train(run, source=ModelSource.find(str(model)), data=data, save_every=4, **ITS_SETTINGS | way)


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FORMAT_3, tmp_path / "run")


@pytest.mark.parametrize(
    "way",
    [
        {"mesh": {"fsdp": 2, "context": 2, "tensor": 2}, "accumulate": 2, "remat": True},
        pytest.param({}, marks=pytest.mark.slow),
    ],
    ids=["on a mesh", "on one device"],
)
def test_a_run_of_format_3_resumes_with_the_losses_that_plain_flax_would_have_had(run, way):
    assert resume(run, devices=math.prod(way.get("mesh", {}).values()), **way) == 0
    assert rows(run)[:4] == rows(FORMAT_3)[:4]
    np.testing.assert_allclose(
        [*column(run)[4:], rows(run)[-1]["held_out_loss"]], LATER_LOSSES, rtol=0, atol=1e-5
    )
    leaves = json.loads((run / "checkpoints/00000008/checkpoint.json").read_text())["leaves"]
    assert {name.rpartition(".")[2] for name in leaves} == {"lora_a", "lora_b", "step", "count"}


def test_the_merged_export_has_the_runs_held_out_loss_and_peft_gets_the_same_change(run, tmp_path):
    assert export_run(run, tmp_path / "merged", base=str(BASE)) == 4
    assert export_run(run, tmp_path / "adapter", base=str(BASE), adapter=True) == 4
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    base, merged, factors = (
        safetensors.numpy.load_file(path)
        for path in (
            BASE / "model.safetensors",
            *(next((tmp_path / n).glob("*.safetensors")) for n in ("merged", "adapter")),
        )
    )
    assert len(config["target_modules"]) == 5
    for module in config["target_modules"]:
        a, b = (factors[f"base_model.model.{module}.lora_{part}.weight"] for part in "AB")
        base[f"{module}.weight"] = base[f"{module}.weight"] + config["lora_alpha"] / config["r"] * b @ a
    assert_close(merged, base, 1e-6)

    source = ModelSource.find(str(tmp_path / "merged"))
    pairs = corpora.load(write_pairs(tmp_path / "pairs.jsonl"), tokenizer=Tokenizer(16, source.tokenizer()))
    batches = ExampleBatches(pairs, batch=8, seq=32, seed=0, pack=True, split="spread")
    loss = nnx.jit(lambda model: model.loss(**batches.held_out(0, range(16))))(
        shunter.load_model(source.name)
    )
    assert float(loss) == pytest.approx(rows(run)[3]["held_out_loss"], abs=1e-5)


def test_a_base_that_is_gone_or_changed_is_refused(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="name its model with --base"):
        export_run(run, tmp_path / "out")
    weights = safetensors.numpy.load_file(
        path := shutil.copytree(BASE, tmp_path / "other") / "model.safetensors"
    )
    weights["model.norm.weight"] = weights["model.norm.weight"] + 1e-6
    safetensors.numpy.save_file(weights, path)
    for adapter in (False, True):
        with pytest.raises(UsageError, match="has other weights"):
            export_run(run, tmp_path / "out", base="other", adapter=adapter)
    with pytest.raises(UsageError, match="--lora was 2 and is now 4"):
        resume(run, lora=4)
    with pytest.raises(UsageError, match="began with other weights"):
        resume(run, path.parent, stock=True)
    assert not (tmp_path / "out").exists()
    assert contents(run).items() >= contents(FORMAT_3).items()


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", jnp.bfloat16), ("fp8", jnp.float8_e4m3fn)])
def test_the_base_is_stored_as_the_precision_says(precision, dtype):
    step = small_step(
        source=ModelSource.find(str(BASE)), lora=2, lora_targets=("q_proj",), precision=precision
    )
    expected = shunter.lora(shunter.load_model(BASE), 2, base_dtype=dtype, rngs=nnx.Rngs(0))
    frozen = step.first_weights(step.abstract_frozen)
    assert frozen["layers"][0]["mlp"]["up_proj"]["kernel"].dtype == dtype
    assert_close(frozen, nnx.to_pure_dict(nnx.state(expected, nnx.Not(nnx.LoRAParam))), 0)


@pytest.mark.slow
@needs_gpu_compiler
def test_on_hopper_no_matmul_has_the_shape_of_a_frozen_weight(monkeypatch):
    pytest.importorskip("cutlass", reason="needs the CuTe DSL")
    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_90a")
    sizes = {"vocab_size": 1152, "features": 384, "heads": 4, "head_dim": 64, "hidden_features": 640}
    source = ModelSource("small", dataclasses.replace(SMALL.config, **sizes))
    others = ("attention", "rms_norm", "rotary", "linear", "linear_cross_entropy")
    backends = {"gated_mlp": "cutlass"} | dict.fromkeys(others, "xla")  # Fewer kernels to build.
    settings = Settings(batch=2, seq=1024, lora=8, implementation=backends)
    recipe = Recipe.resolve(settings, source=source, devices=devices_for("h100x1"))
    text = Step(dataclasses.replace(recipe, has_examples=True)).compile().as_text()
    matmuls = re.findall(r"= \(?(?:bf16|f32)\[(?:\d+,)*(\d+),(\d+)\].* (?:dot|custom-call)\(", text)
    shapes = {frozenset(map(int, shape)) for shape in matmuls}
    assert {2048, 384} in shapes
    assert not shapes & {frozenset((384, other)) for other in (1152, 640, 512)}
