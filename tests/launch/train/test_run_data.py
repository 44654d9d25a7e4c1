"""The data of a stored run: what is held out stays so, corrected tokens are taken, and other data is not."""

import dataclasses
import hashlib
import json
import re
import shutil

import numpy as np
import pytest

from shunter.launch.console import Console
from shunter.launch.data import corpus, screening, tokenizer
from shunter.launch.errors import UsageError
from shunter.launch.train import run_folder, run_record
from shunter.launch.train.model_source import ModelSource
from shunter.launch.train.recipe import Recipe
from shunter.launch.train.run_data import RunData
from shunter.launch.train.settings import Settings
from tests.support.corpora import CHATML, END, PAD, TURN, json_lines, model_folder

TEXTS = ["the object<|end|> of a class", "a class"]


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Does all that a start does with its data, and returns the record and what it says has changed."""
    monkeypatch.chdir(tmp_path)
    for name in ("data", "run"):
        (tmp_path / name).mkdir()

    def begin(**given):
        source = ModelSource.find("model")
        source = dataclasses.replace(source, config=dataclasses.replace(source.config, eos_token_id=END))
        settings = Settings(**{"data": ("data",), "out": "run"} | given)
        recipe = Recipe.resolve(settings, source=source)
        data = RunData.load(recipe, Console())
        record, notes = run_folder.begin(tmp_path / "run", recipe, data)
        run_folder.commit(tmp_path / "run", record, data)
        (tmp_path / "run/metrics.jsonl").write_text('{"step": 1}\n')
        return record, "\n".join(notes)

    return begin


def store_format_1(folder, documents):
    """Turns the record into that of a run of format 1, which had these documents."""
    lengths = list(map(len, documents))
    parts = np.concatenate(documents).astype("<u2"), np.cumsum([0, *lengths[:-1]]).astype("<i8")
    digest = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()
    record = run_record.read(folder)
    del record["model"]["config"]["pad_token_id"]
    corpus = {"tokens": sum(lengths), "documents": len(lengths), "sha256": digest}
    record = {"format": 1, "model": record["model"], "corpus": corpus, "settings": record["settings"]}
    run_record.write(folder, record)


@pytest.mark.parametrize("fault", ["special token", "chat", "padding", "failed download", "state.json"])
def test_a_run_of_format_1_resumes_on_its_corrected_tokens_and_on_no_others(tmp_path, start, fault):
    template = (
        {"chat_template": CHATML.replace("<|end|>", "</s>").replace("<s>", "<pad>")}
        if fault == "chat"
        else {}
    )
    library = model_folder(tmp_path / "model", **template)
    texts = TEXTS if fault == "special token" else TEXTS[1:]
    (good := tmp_path / "data/a.jsonl").write_text(json_lines(texts))
    start()
    old = [[*library.encode(text).ids, END] for text in texts]
    if fault in ("chat", "padding"):
        np.save(tmp_path / "data/b.npy", [[5, END, PAD, 6, END]] if fault == "chat" else [[5, END, END, END]])
        old += [[5, END], [PAD, 6, END]] if fault == "chat" else [[5, END], [END], [END]]
    elif fault != "special token":
        name, content = ("b.txt.gz", "Entry not found") if fault != "state.json" else (fault, '{"at": "end"}')
        (tmp_path / "data" / name).write_text(content)
        old.append([*library.encode("end" if fault == "state.json" else content).ids, END])
    store_format_1(tmp_path / "run", old)

    good.write_text(json_lines([*texts[:-1], "a name"]))
    with pytest.raises(UsageError, match="holds another run: the corpus was"):
        start()
    good.write_text(json_lines(texts))
    record, notes = start()
    assert f"The run had {sum(map(len, old))} tokens in {len(old)} documents" in notes
    assert "goes on with the corrected tokens" in notes
    assert (record["format"], record["corpus"]["held_out"]) == (run_record.FORMAT, "tail")
    assert start() == (record, "")


def test_a_run_of_format_1_with_several_fields_resumes_on_its_own(tmp_path, start):
    library = model_folder(tmp_path / "model")
    (tmp_path / "data/a.jsonl").write_text(json.dumps({"prompt": "a name", "text": TEXTS[0]}))
    start(text_field="text")
    record = run_record.read(tmp_path / "run")
    run_record.write(tmp_path / "run", record | {"settings": record["settings"] | {"text_field": None}})
    store_format_1(tmp_path / "run", [[*library.encode(TEXTS[0]).ids, END]])
    with pytest.raises(UsageError, match="holds another run"):
        start(text_field="prompt")
    assert "corrected tokens" in start()[1]
    with pytest.raises(UsageError, match="several fields"):
        start(out="new")


def test_a_later_run_resumes_without_a_file_that_is_now_known_not_to_be_data(tmp_path, start, monkeypatch):
    model_folder(tmp_path / "model")
    (tmp_path / "data/a.jsonl").write_text(json_lines(TEXTS))
    (tmp_path / "data/b.txt").write_text("error code: 1020")
    with monkeypatch.context() as older:
        older.setattr(corpus, "_VERSION", 0)
        older.setattr(screening, "not_data", lambda *_: {})
        start()
    assert re.search("had .* in 3 documents, .* corrected tokens: .* in 2 documents", start()[1])


def test_a_later_run_takes_other_tokens_only_of_the_same_text_and_tokenizer(tmp_path, start, monkeypatch):
    model_folder(tmp_path / "model")
    (path := tmp_path / "data/a.jsonl").write_text(json_lines(TEXTS))
    start()
    path.write_text(json_lines(["".join(TEXTS)]))
    with pytest.raises(UsageError, match="holds another run"):
        start()
    path.write_text(json_lines(TEXTS))
    model_folder(tmp_path / "model", eos_token="<|end|>")
    with pytest.raises(UsageError, match="holds another run"):
        start()
    model_folder(tmp_path / "model")
    # As another version of transformers may.
    monkeypatch.setenv("SHUNTER_CACHE_DIR", str(tmp_path / "cache"))
    use = tokenizer.Tokenizer._use
    monkeypatch.setattr(tokenizer.Tokenizer, "_use", lambda self, library, _: use(self, library, TURN))
    assert "corrected tokens" in start()[1]


def test_a_stored_run_keeps_to_its_text_where_a_new_one_finds_examples(tmp_path, start):
    model_folder(tmp_path / "model")
    (tmp_path / "data/a.jsonl").write_text(json.dumps({"prompt": "a", "completion": "b", "text": TEXTS[0]}))
    record, _ = start(text_field="text")
    del record["corpus"]["examples"]
    run_record.write(tmp_path / "run", record | {"settings": record["settings"] | {"text_field": None}})
    assert start()[0]["corpus"] == record["corpus"] | {"examples": False}
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "run").mkdir()
    assert start()[0]["corpus"]["examples"]


@pytest.mark.parametrize(("first", "then", "split"), [(0, 5, "none"), (None, 0, "spread")])
def test_a_run_keeps_the_split_that_it_began_with(tmp_path, start, first, then, split):
    model_folder(tmp_path / "model")
    (tmp_path / "data/a.jsonl").write_text(json_lines(TEXTS))
    assert [start(eval_every=every)[0]["corpus"]["held_out"] for every in (first, then)] == [split] * 2
