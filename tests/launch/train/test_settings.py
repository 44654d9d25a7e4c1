"""The options of `shunter train`, from flags and from `--config`."""

import dataclasses
import itertools
import random
import re
from pathlib import Path

import pytest

from shunter.launch.cli import main as cli
from shunter.launch.errors import UsageError
from shunter.launch.train import config_file
from shunter.launch.train.settings import OPTIONS, Settings
from shunter.runtime.sharding.axes import MESH_AXES

DOCS = Path(__file__).parents[3] / "docs"
CONFIG = """\
# A comment.
steps = 1e3
save-every = 10
lr = 1
no_pack = true
data = ['C:\\data\\café.txt', "b.jsonl"]
offload = "optimizer, activations"
implementation = { attention = "xla" }

[mesh]
fsdp = -1
"""


def options_in(text):
    return {name.replace("-", "_") for name in re.findall(r"--(?:no-)?([a-z-]+)", text)}


def test_the_help_and_the_manual_list_each_option(capsys):
    with pytest.raises(SystemExit):
        cli.main(["train", "--help"])
    in_help = re.findall(r"^  (--\S+)", capsys.readouterr().out, re.MULTILINE)
    in_manual = re.findall(r"^\| (`--.*?) \|", (DOCS / "guides/training.md").read_text("utf-8"), re.MULTILINE)
    assert options_in(" ".join(in_help)) - {"help"} == options_in(" ".join(in_manual)) == {*OPTIONS, "config"}


@pytest.mark.parametrize(
    ("on_resume", "place"),
    [
        ("reset", r"go back to their defaults: ([^.]*)"),
        ("free", r"([^|]*)\| Carries on, and prints the change"),
        ("fixed", r"([^|]*)\| Refused, with the difference"),
    ],
)
def test_the_manual_says_what_resuming_does_with_each_option(on_resume, place):
    listed = options_in(re.search(place, (DOCS / "guides/checkpoints.md").read_text("utf-8"))[1])
    assert listed == {name for name, option in OPTIONS.items() if option.on_resume == on_resume} - {"out"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    (path := tmp_path / "mes réglages.TOML").write_text(CONFIG, encoding, newline=line_end)
    assert Settings(**config_file.read(path)) == Settings(
        steps=1000, save_every=10, lr=1.0, pack=False, data=("C:\\data\\café.txt", "b.jsonl"),
        offload=("optimizer", "activations"), implementation={"attention": "xla"}, mesh={"fsdp": -1},
    )  # fmt: skip


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# stpes\n\nstpes = 3", "line 3: 'stpes' is not known. Did you mean 'steps'?"),
        ("seq = 8\n  'steps' = 0", "line 2: steps is 0. Give a number from 1"),
        ("seq = 8\nmesh.fdsp = 2", "line 2: mesh: 'fdsp' is not known. Did you mean 'fsdp'?"),
        ("seq = 8\n[mesh]\ndata = 2\nsteps = 3", r"line 2: steps comes after \[mesh\]"),
        ("[train]\nsteps = 3", "'train' is not known"),
        ("steps = 3\nmodel = tiny", "is not TOML: .*line 2"),
        ("steps = '3'", "steps is '3'. It must be a whole number"),
        ("steps = true", "must be a whole number"),
        ("pack = 'no'", "must be true or false"),
        ("pack = true\nno-pack = true", "set twice"),
        ("mesh = { data = 1.5 }", "must be a table like"),
    ],
)
def test_a_bad_config_is_named_with_the_cause(tmp_path, content, cause):
    (path := tmp_path / "run.toml").write_text(content)
    with pytest.raises(UsageError, match=rf"run\.toml.*{cause}"):
        config_file.read(path)


def test_a_config_past_the_limit_is_refused_unread(tmp_path):
    with (path := tmp_path / "weights.bin").open("wb") as file:
        file.truncate(config_file.LARGEST_FILE + 1)
    with pytest.raises(UsageError, match="over the limit of 16 MiB"):
        config_file.read(path)


def test_any_value_of_any_key_gives_settings_or_a_usage_error(tmp_path):
    values = [
        "0",
        "-1",
        "2.5",
        "inf",
        "nan",
        "9" * 400,
        "true",
        "''",
        "'a=1'",
        "[]",
        "[1]",
        "{a=1}",
        "2020-01-01",
    ]
    outcomes = set()
    for field, value in itertools.product(dataclasses.fields(Settings), values):
        (path := tmp_path / "run.toml").write_text(f"{field.name} = {value}")
        try:
            outcomes.add(type(Settings.for_model(**config_file.read(path))))
        except UsageError:
            outcomes.add(UsageError)
    assert outcomes == {Settings, UsageError}


@pytest.mark.parametrize("seed", range(20))
def test_a_mesh_is_read_back_as_it_was_written(seed):
    chance = random.Random(seed)
    sizes = {axis: chance.randint(-1, 64) for axis in chance.sample(list(MESH_AXES), chance.randint(1, 4))}
    text = chance.choice([",", ", "]).join(
        f"{axis}{chance.choice(['=', ' = '])}{sizes[axis]}" for axis in sizes
    )
    assert OPTIONS["mesh"].kind.read(text + chance.choice(["", ","]), "--mesh") == sizes


@pytest.mark.parametrize(
    ("text", "cause"), [("2", "not NAME=VALUE"), ("data=two", "whole numbers"), ("data=2,data=2", "twice")]
)
def test_a_bad_mesh_is_refused_with_an_example(text, cause):
    with pytest.raises(UsageError, match=f"{cause}.* like data=2"):
        OPTIONS["mesh"].kind.read(text, "--mesh")


def test_the_learning_rate_warms_up_and_decays_to_a_tenth():
    rates = [Settings(steps=101, lr=2.0).learning_rate(step) for step in (1, 5, 10, 11, 56, 101)]
    assert rates == pytest.approx([0.2, 1.0, 2.0, 2.0, 1.1, 0.2])
    assert Settings(steps=1, lr=2.0).learning_rate(1) == 2.0
