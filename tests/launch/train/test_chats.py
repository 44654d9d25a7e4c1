"""Training on conversations, from the command line to the export."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest
from flax import nnx

import shunter
from shunter.launch.cli import main as cli
from shunter.launch.errors import UsageError
from shunter.launch.train import job, run_data, run_record
from shunter.launch.train.model_source import ModelSource
from shunter.launch.train.settings import Settings
from shunter.layers.models.hub import library as hub_library
from tests.support.corpora import CHAT, END, TURN, model_folder
from tests.support.runs import SMALL, rows

FLAGS = "--model model --data chats.jsonl --chat-template chat.jinja"


def chat(number):
    turns = ("user", f"the class {number}"), ("assistant", "an object " * (1 + number % 5))
    return [{"role": role, "content": text} for role, text in turns]


def write_chats(path, numbers):
    path.write_text("".join(json.dumps({"messages": chat(number)}) + "\n" for number in numbers))


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A base model, which has no template and does not stop at the end of a turn."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(job, "_set_defaults", lambda: None)  # They would outlast the tests.
    model_folder(tmp_path / "tokenizer")
    config = dataclasses.replace(SMALL.config, vocab_size=410, eos_token_id=END, max_length=100)
    shunter.Llama(config, rngs=nnx.Rngs(0)).save_pretrained("model", tokenizer="tokenizer")
    write_chats(tmp_path / "chats.jsonl", range(40))
    (tmp_path / "chat.jinja").write_text(CHAT, "utf-8-sig", newline="\r\n")
    return tmp_path


@pytest.fixture
def command(capsys):
    def run(line, status=0):
        with pytest.raises(SystemExit) as exit:
            cli.main(line.split())
        printed = capsys.readouterr()
        assert exit.value.code == status, printed
        return printed.err if status else printed.out

    return run


def test_data_shows_what_is_trained_on(here, command):
    shown = command(f"data {FLAGS} --show 1")
    assert re.search(
        r"in 40 examples.*longest \d+ \(chats.jsonl, line \d+\).*% full.*3 epochs", shown, re.DOTALL
    )
    assert shown.endswith("<s>user\nthe class 0<|end|>\n<s>assistant\n«an object <|end|>»\n\n")
    examples = [json.loads(line) for line in command(f"data {FLAGS} --json").splitlines()]
    assert len(examples) == 38
    assert all(np.array(each["tokens"])[each["counted"]][-1] == TURN for each in examples)


def test_an_example_that_does_not_fit_is_named(here, command):
    assert re.search(r"examples are longer than --seq 30.* line \d+", command(f"train {FLAGS} --seq 30", 2))
    (here / "long.json").write_text(json.dumps([{"prompt": "a", "completion": "an object " * 99}]))
    assert "item 1: it has" in command(f"train {FLAGS} --eval-data long.json", 2)
    assert "Give one of them" in command(f"train {FLAGS} --steps 1 --epochs 1", 2)


def test_a_run_has_the_mean_loss_of_its_answers_and_its_export_can_chat(here, command):
    write_chats(here / "chats.jsonl", range(12))
    write_chats(here / "more.jsonl", range(12))
    command(f"train {FLAGS} --eval-data more.jsonl --batch 8 --mesh fsdp=2,data=-1 --seq 64 --out run")
    model, losses = shunter.Llama.from_pretrained("model"), []
    logits_of = nnx.jit(lambda model, tokens: nnx.log_softmax(model(tokens)[0]))
    for line in command(f"data {FLAGS} --json").splitlines():
        tokens, counted = map(np.array, json.loads(line).values())
        logits = np.asarray(logits_of(model, np.pad(tokens, (0, 64 - tokens.size))[None]))
        losses += [-logits[place - 1, tokens[place]] for place in np.flatnonzero(counted)]
    first, *_ = metrics = rows(here / "run")
    assert [first["loss"], first["first_held_out_loss"]] == pytest.approx([np.mean(losses)] * 2, abs=1e-5)
    assert first["learning_rate"] == 3e-5
    assert ["held_out_loss" in row for row in metrics] == [True] * 3

    (here / "chat.jinja").unlink()
    assert "--train-on was assistant" in command("train --out run --train-on all", 2)
    assert run_record.settings_for({"out": "run", "steps": 9}).with_epochs_of(1).steps == 9
    command("export run out")
    with hub_library.transformers() as transformers:
        assert transformers.AutoTokenizer.from_pretrained("out").chat_template == CHAT
        assert transformers.GenerationConfig.from_pretrained("out").eos_token_id == [END, TURN]


def test_lora_refuses_to_teach_a_base_model_a_new_end_token(here):
    with pytest.raises(UsageError, match=r"ends a turn with <\|end\|>.* --lora cannot teach it"):
        run_data._with_template(
            ModelSource.find("model").tokenizer(),
            Settings(chat_template="chat.jinja", lora=2),
            Path("run"),
            None,
        )
