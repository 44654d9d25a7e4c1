"""Run folders that were written before keep opening, and what is exported loads in `transformers`."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import shunter
from shunter.launch import cli
from shunter.launch.train.model_source import ModelSource, parameters_of, with_parameters
from tests.launch.corpora import private_cache  # noqa: F401
from tests.launch.runs import SMALL, column, rows, train, write_sums

# Stopped after step 6, with a checkpoint of step 4. Never write it again: add a folder for a new format.
FORMAT_1 = Path(__file__).with_name("format_1")
# The losses of its steps 5 to 8, had it gone on.
LATER_LOSSES = [4.125619, 4.032975, 3.973351, 3.941984]
TOKENS = np.array([list(b"12 and 12 make 24.")])


@pytest.fixture
def old_run(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "run")


def export(*arguments):
    with pytest.raises(SystemExit) as exit:
        cli.main(["export", *map(str, arguments)])
    return exit.value.code


def trained(run, config, step=None):
    """The model, straight from the run's checkpoint."""
    model = nnx.eval_shape(lambda: shunter.Llama(config, rngs=nnx.Rngs(0)))
    like = {"params": parameters_of(model)}
    _, state = shunter.Checkpoints(run / "checkpoints").restore(like, step=step, partial=True)
    return with_parameters(model, state["params"])


def test_a_run_of_format_1_resumes_with_the_losses_that_it_would_have_had(old_run):
    before = rows(old_run)
    assert train(old_run, steps=8, save_every=4) == 0
    assert rows(old_run)[:4] == before[:4]
    np.testing.assert_allclose(column(old_run)[4:], LATER_LOSSES, rtol=0, atol=1e-4)


def test_a_run_of_format_1_is_exported_and_can_be_trained_on(old_run, tmp_path, capsys):
    assert export(old_run, tmp_path / "model") == 0
    assert "Wrote step 4" in capsys.readouterr().out
    exported = parameters_of(shunter.Llama.from_pretrained(tmp_path / "model"))
    jax.tree.map(np.testing.assert_array_equal, exported, parameters_of(trained(old_run, SMALL.config)))
    source = ModelSource.find(str(tmp_path / "model"))
    assert train(tmp_path / "on", source=source, steps=1, stock=True) == 0
    assert column(tmp_path / "on")[0] < column(old_run)[0] - 0.3


def test_what_cannot_be_exported_gets_one_line(old_run, tmp_path, capsys):
    def refusal(*arguments):
        assert export(*arguments) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    assert "Name the --out folder of a run" in refusal(tmp_path, tmp_path / "model")
    assert "is not an empty folder" in refusal(old_run, old_run)
    assert "no checkpoint of step 3. It has [4]" in refusal(old_run, tmp_path / "model", "--step", 3)
    shutil.rmtree(old_run / "checkpoints")
    assert "has no checkpoint" in refusal(old_run, tmp_path / "model")
    assert not (tmp_path / "model").exists()


def logits_in_transformers(folder, tokens):
    transformers = pytest.importorskip("transformers", reason="needs transformers and torch")
    torch = pytest.importorskip("torch", reason="needs transformers and torch")
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    with torch.no_grad():
        return model(torch.tensor(tokens)).logits.numpy()


@pytest.mark.slow
def test_transformers_gives_our_logits_for_an_untied_model_with_scaled_rotary(tmp_path):
    shape = vars(SMALL.config) | {"tied": False, "rope_scaling": (8.0, 1.0, 4.0, 16), "layers": 2}
    config = shunter.LlamaConfig(**shape)
    way = {"devices": 4, "mesh": {"fsdp": 2, "tensor": 2}, "lr": 0.05, "save_every": 5}
    assert train(tmp_path / "run", source=ModelSource("untied", config), **way) == 0
    assert export(tmp_path / "run", tmp_path / "model", "--step", 5) == 0
    ours = nnx.jit(lambda model: model(TOKENS))(trained(tmp_path / "run", config, step=5))
    np.testing.assert_allclose(logits_in_transformers(tmp_path / "model", TOKENS), ours, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_twenty_steps_lower_smollm2s_loss_and_transformers_loads_the_result(tmp_path):
    transformers = pytest.importorskip("transformers", reason="needs transformers and torch")
    source, run = ModelSource.find("HuggingFaceTB/SmolLM2-135M"), tmp_path / "run"
    data = (write_sums(tmp_path / "sums.jsonl"),)
    assert train(run, source=source, data=data, steps=20, batch=1, seq=32, lr=1e-4, save_every=20) == 0
    losses = column(run)
    assert losses[0] < 5  # Random weights would give ln 49152, which is 10.8.
    assert np.mean(losses[-5:]) < 0.7 * np.mean(losses[:2])

    assert export(run, tmp_path / "model") == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    texts = [json.loads(line)["text"] for line in Path(data[0]).read_text().splitlines()]
    recorded = json.loads((run / "run.json").read_text())["corpus"]["tokens"]
    assert recorded == sum(len(ids) + 1 for ids in tokenizer(texts).input_ids)
    tokens = np.array(tokenizer(texts[123:124]).input_ids)
    ours = nnx.jit(lambda model: model(tokens))(trained(run, source.config))
    np.testing.assert_allclose(logits_in_transformers(tmp_path / "model", tokens), ours, rtol=0, atol=1e-3)
