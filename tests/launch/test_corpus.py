"""Tokenising, and the cache of its results."""

import os
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import pytest

from shunter.launch.data import corpus, tokenizer
from shunter.launch.data.tokenizer import Tokenizer
from shunter.launch.errors import UsageError
from tests.launch.corpora import (
    END,
    json_lines,
    load,
    random_text,
    texts,
    token_lists,
    trained_tokenizer,
)
from tests.launch.processes import Program, launch, write_script


@pytest.fixture
def builds(monkeypatch, empty_cache):
    calls, build = [], corpus._build
    monkeypatch.setattr(corpus, "_build", lambda *arguments: calls.append(1) or build(*arguments))
    return calls


def test_with_no_data_it_reads_pythons_help():
    assert texts() == [topics[name] for name in sorted(topics)]


@pytest.mark.parametrize("style", ["bytes", "spaces"])
def test_a_text_in_pieces_gets_the_tokens_that_the_library_gives_it_whole(tmp_path, monkeypatch, style):
    library = trained_tokenizer(tmp_path, style)
    monkeypatch.setattr(tokenizer, "_PIECE", 300)
    monkeypatch.setattr(tokenizer, "_BATCH", 2000)
    documents = [topics["specialnames"][:20000], "a", *(random_text(seed, 400) for seed in range(5))]
    words = topics["specialnames"].split()[:600]
    documents += [separator.join(["list", *words]) for separator in ("\n    ", "\t", ".\n\n", "")]
    (tmp_path / "a.jsonl").write_text(json_lines(documents))
    loaded = load(tmp_path / "a.jsonl", tokenizer=Tokenizer(400, tmp_path, END))
    assert token_lists(loaded) == [[*library.encode(document).ids, END] for document in documents]


def test_a_tokenizer_that_is_damaged_or_another_models_is_named(tmp_path):
    trained_tokenizer(tmp_path)
    with pytest.raises(UsageError, match=r"tokenizer.json.* vocabulary is 100"):
        load(tokenizer=Tokenizer(100, tmp_path))
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(UsageError, match=r"tokenizer.json is not a tokenizer"):
        load(tokenizer=Tokenizer(400, tmp_path))


def test_the_cache_is_used_until_the_file_changes_even_if_it_keeps_its_size_and_date(tmp_path, builds):
    path = tmp_path / "a.txt"
    path.write_text("before")
    first, stamp = load(path), path.stat()
    assert load(path).digest == first.digest
    assert len(builds) == 1
    while path.stat().st_ctime_ns == stamp.st_ctime_ns:
        path.write_text("behind")
        os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert texts(path) == ["behind"]
    assert bytes(first.tokens) == b"before"  # A job that is running keeps its tokens.


def test_the_cache_notices_another_tokenizer_or_field(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": "the object of the class", "title": "other"}')
    for size in (200, 400):
        library = trained_tokenizer(tmp_path, size=size)
        loaded = load(path, tokenizer=Tokenizer(400, tmp_path))
        assert token_lists(loaded) == [library.encode("the object of the class").ids]
    assert (texts(path), texts(path, field="title")) == (["the object of the class"], ["other"])


@pytest.mark.parametrize("name", ["tokens", "starts", "index.json"])
def test_a_truncated_cache_is_made_again(empty_cache, name):
    expected = texts()
    os.truncate(next(empty_cache.glob(f"tokens/*/{name}")), 16)
    assert texts() == expected


def test_the_cache_survives_a_kill_in_the_middle(tmp_path, empty_cache):
    (path := tmp_path / "a.jsonl").write_text(json_lines(["first", "second"]))
    script = f"""
import os
from shunter.launch import storage
from shunter.launch.console import Console
from shunter.launch.data import corpus, tokenizer
storage.sync = lambda file: os.kill(os.getpid(), 9)
corpus.load([{str(path)!r}], tokenizer.Tokenizer(256), None, Console())
"""
    assert Program(tmp_path, [sys.executable, "-c", script], SHUNTER_CACHE_DIR=str(empty_cache)).wait() == -9
    assert list(empty_cache.glob("tokens/*/tokens"))
    assert texts(path) == ["first", "second"]


def test_of_several_readers_at_once_one_does_the_work(builds):
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(lambda _: load(), range(4)))
    assert len(builds) == 1
    assert {bytes(each.tokens) for each in loaded} == {"".join(texts()).encode()}


def test_the_rank_that_tokenises_shows_it_and_all_give_signs_of_life(tmp_path):
    (tmp_path / "a.jsonl").write_text(json_lines(["some words"] * 40))
    source = """
        from shunter.launch import console, lifeline
        from shunter.launch.data import corpus, documents, tokenizer
        console._SECONDS_BETWEEN_LINES = lifeline._SECONDS_BETWEEN_SIGNS = 0
        corpus._WAIT_SECONDS, rank = 0.05, os.environ["SHUNTER_RANK"]
        report, signs, checked = lifeline.report, [], documents._checked_text

        def noted(message):
            signs.append(message)
            open("sign" + rank, "a").close()
            report(message)

        def once_the_other_waits(*arguments):
            open("begun", "a").close()
            while not os.path.exists("sign0"):
                time.sleep(0.01)
            return checked(*arguments)

        lifeline.report, documents._checked_text = noted, once_the_other_waits
        while rank == "0" and not os.path.exists("begun"):
            time.sleep(0.01)
        corpus.load(["a.jsonl"], tokenizer.Tokenizer(256), None, console.Console(silent=rank == "1"))
        assert signs and all(sign == {"step": None} for sign in signs)
    """
    script = write_script(tmp_path, source)
    printed = launch(tmp_path, "-n", 2, script, SHUNTER_CACHE_DIR=str(tmp_path / "cache")).succeeds().out
    assert "[rank 1] tokenising:" in printed
    assert printed.count("[rank 0] data: waiting for another process") == 1


def test_a_tilde_in_the_cache_folder_is_the_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SHUNTER_CACHE_DIR", "~/kept")
    load()
    assert (tmp_path / "kept/tokens").is_dir()


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SHUNTER_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(UsageError, match=r"Cannot keep the tokens in .* SHUNTER_CACHE_DIR"):
        load()


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_memory_does_not_grow_with_the_corpus(tmp_path, name):
    def peak(lines):
        (tmp_path / name).write_text(json_lines(["some words " * 1000]) * lines)
        tracemalloc.start()
        try:
            assert load(tmp_path / name).tokens.size >= lines * 11000
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(3000) < 1.2 * peak(300)
