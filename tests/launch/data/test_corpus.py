"""Tokenising, and the cache of its results."""

import errno
import fcntl
import itertools
import os
import shutil
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import pytest
from tokenizers import normalizers, processors

from shunter.launch.data import cache, corpus, tokenizer
from shunter.launch.errors import UsageError
from shunter.layers.models.hub import library as hub_library
from shunter.runtime import storage
from tests.support.corpora import (
    END,
    TURN,
    json_lines,
    load,
    model_folder,
    random_text,
    texts,
    token_lists,
    tokenizer_of,
    trained_tokenizer,
)
from tests.support.processes import Program, launch, write_script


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
    loaded = load(tmp_path / "a.jsonl", tokenizer=tokenizer_of(tmp_path, eos_token_id=END))
    assert token_lists(loaded) == [[*library.encode(document).ids, END] for document in documents]


def test_another_models_tokenizer_is_refused(tmp_path):
    trained_tokenizer(tmp_path)
    with pytest.raises(UsageError, match=r"vocabulary is 100.* tokenizer.json"):
        load(tokenizer=tokenizer_of(tmp_path, 100))


def test_a_document_has_the_special_tokens_of_every_file_of_the_tokenizer(tmp_path):
    library = model_folder(tmp_path)
    (path := tmp_path / "a.txt").write_text("the<|end|>")
    assert token_lists(load(path, tokenizer=tokenizer_of(tmp_path))) == [
        [*library.encode("the").ids, TURN, END]
    ]
    model_folder(tmp_path, eos_token="<|end|>")
    assert token_lists(load(path, tokenizer=tokenizer_of(tmp_path))) == [[*library.encode("the").ids, TURN]]


@pytest.mark.parametrize("family", ["PreTrained", "Llama", "GPT2", "GPTNeoX", "Qwen2", "Gemma"])
def test_a_document_begins_as_autotokenizer_begins_it_whatever_add_bos_token_says(tmp_path, family):
    """Which of the two files wins depends on the tokenizer's class, and on the version of `transformers`."""
    (path := tmp_path / "a.txt").write_text(text := "objects")
    for add_bos_token, in_tokenizer_json in itertools.product([True, False], repeat=2):
        settings = {"tokenizer_class": f"{family}TokenizerFast", "add_bos_token": add_bos_token}
        library = model_folder(tmp_path, **settings, unk_token="<pad>")
        if not in_tokenizer_json:
            library.post_processor = processors.ByteLevel()
        if family == "GPTNeoX":  # As in its real files. Without it, the class and the file would disagree.
            library.normalizer = normalizers.NFC()
        library.save(str(tmp_path / "tokenizer.json"))
        with hub_library.transformers() as transformers:
            theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids
        assert token_lists(load(path, tokenizer=tokenizer_of(tmp_path))) == [[*theirs, END]]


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
        loaded = load(path, tokenizer=tokenizer_of(tmp_path))
        assert (
            token_lists(loaded)[0][: len(expected := library.encode("the object of the class").ids)]
            == expected
        )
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
from shunter.runtime import storage
from shunter.launch.console import Console
from shunter.launch.data import corpus, tokenizer
storage.sync = lambda file: os.kill(os.getpid(), 9)
corpus.load([{str(path)!r}], tokenizer.Tokenizer(256), None, Console())
"""
    assert Program(tmp_path, [sys.executable, "-c", script], SHUNTER_CACHE_DIR=str(empty_cache)).wait() == -9
    assert list(empty_cache.glob("tokens/*/tokens"))
    assert texts(path) == ["first", "second"]
    assert len(list(empty_cache.glob("tokens/*"))) == 1


def entries(folder):
    return sorted(path.read_text() for path in folder.glob("tokens/*/tokens"))


def test_only_its_owner_can_read_an_entry_and_the_cache_keeps_its_mode(tmp_path, empty_cache):
    (old := empty_cache / "tokens" / ("0" * 32)).mkdir(parents=True)
    old.parent.chmod(0o1777)
    (path := tmp_path / "a.txt").write_text("a secret")
    loaded = load(path)
    assert {each.stat().st_mode & 0o077 for each in old.parent.rglob("*")} == {0}
    assert (old.parent.stat().st_mode & 0o7777, bytes(loaded.tokens)) == (0o1777, b"a secret")


def test_machines_with_their_own_copies_share_an_entry_and_remove_none_that_is_mapped(tmp_path, builds):
    def on_a_machine_that_has(text):
        (path := tmp_path / "a.txt").unlink(missing_ok=True)
        path.write_text(text)
        os.utime(path, (0, len(mapped)))
        mapped.append(load(path))

    mapped = []
    for text in ("the same", "the same", "another"):
        on_a_machine_that_has(text)
    assert len(builds) == 2
    assert all(os.path.exists(each.tokens.filename) for each in mapped)
    mapped.clear()
    on_a_machine_that_has("another")
    assert entries(tmp_path / "cache") == ["another"]


def test_another_machines_claim_holds_until_it_is_no_longer_renewed(tmp_path, empty_cache, monkeypatch):
    (path := tmp_path / "a.txt").write_text("before")
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(cache, "_machine", lambda: ["another"])
        elsewhere.setattr(cache.Entry, "release", lambda self: None)
        load(path)
    path.write_text("and after")
    load(path)
    assert entries(empty_cache) == ["and after", "before"]
    os.utime(next(empty_cache.glob("tokens/*.claim")), (0, time.time() - 2 * 86400))
    load(path)
    assert entries(empty_cache) == ["and after"]


def test_entries_go_with_their_files_or_with_age_and_nothing_else_does(tmp_path, empty_cache):
    for name in ("deleted", "unused", "kept"):
        (tmp_path / name).write_text(name)
        folder = os.path.dirname(load(tmp_path / name).tokens.filename)
        if name == "unused":
            aged = [folder, shutil.copytree(folder, empty_cache / "tokens" / ("0" * 32))]
    (empty_cache / "tokens/mine").mkdir()
    for folder in (*aged, empty_cache / "tokens/mine"):
        os.utime(folder, (0, time.time() - 15 * 86400))
    (tmp_path / "deleted").unlink()
    (tmp_path / "new").write_text("new")
    load(tmp_path / "new")
    assert entries(empty_cache) == ["kept", "new"]
    assert len(list(empty_cache.glob("tokens/*"))) == 3


def test_without_flock_the_lock_of_a_job_that_was_killed_runs_out(tmp_path, empty_cache, monkeypatch):
    (path := tmp_path / "a.txt").write_text("some text")
    script = f"""
import fcntl, os
from shunter.runtime import storage
from shunter.launch.console import Console
from shunter.launch.data import corpus, tokenizer
def flock(*_): raise OSError({errno.ENOSYS}, "no flock")
fcntl.flock, storage.LEASE_SECONDS, corpus._build = flock, 0.5, lambda *_: os.kill(os.getpid(), 9)
corpus.load([{str(path)!r}], tokenizer.Tokenizer(256), None, Console())
"""
    assert Program(tmp_path, [sys.executable, "-c", script], SHUNTER_CACHE_DIR=str(empty_cache)).wait() == -9
    assert list(empty_cache.glob("tokens/*.lease"))

    def flock(*_):
        raise OSError(errno.ENOSYS, "no flock")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(storage, "LEASE_SECONDS", 0.5)
    assert texts(path) == ["some text"]


def test_of_several_readers_at_once_one_does_the_work(builds):
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(lambda _: load(), range(4)))
    assert len(builds) == 1
    assert {bytes(each.tokens) for each in loaded} == {"".join(texts()).encode()}


def test_the_rank_that_tokenises_shows_it_and_all_give_signs_of_life(tmp_path):
    (tmp_path / "a.jsonl").write_text(json_lines(["some words"] * 40))
    source = """
        from shunter.launch import console
        from shunter.launch.distributed import heartbeat
        from shunter.runtime import storage
        from shunter.launch.data import corpus, documents, tokenizer
        console._SECONDS_BETWEEN_LINES = heartbeat._SECONDS_BETWEEN_SIGNS = 0
        storage._POLL_SECONDS, rank = 0.05, os.environ["SHUNTER_RANK"]
        report, signs, checked = heartbeat.report, [], documents._checked_text

        def noted(message):
            signs.append(message)
            open("sign" + rank, "a").close()
            report(message)

        def once_the_other_waits(*arguments):
            open("begun", "a").close()
            while not os.path.exists("sign0"):
                time.sleep(0.01)
            return checked(*arguments)

        heartbeat.report, documents._checked_text = noted, once_the_other_waits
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
