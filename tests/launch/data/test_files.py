"""A file as people save it gives the tokens of a clean one, or a message that names it."""

import gzip
import io
import json
import os
import random
import re
import sys

import numpy as np
import pytest

from shunter.launch.data import records as reading
from shunter.launch.errors import UsageError
from tests.support.corpora import json_lines, load, random_text, table, texts

pyarrow = pytest.importorskip("pyarrow", reason="needs pyarrow")
pytest.importorskip("pyarrow.parquet", reason="needs pyarrow with Parquet")
zstandard = pytest.importorskip("zstandard", reason="needs zstandard")

DOCUMENTS = [random_text(seed, 30) for seed in range(5)]
COMPRESSIONS = {"": bytes, ".gz": gzip.compress, ".ZST": zstandard.compress}


def parquet(**columns):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer, row_group_size=2)
    return buffer.getvalue()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        path = tmp_path / "données d'été [1]" / name
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.TXT", DOCUMENTS[0].encode(), DOCUMENTS[:1]),
        ("a.JSONL", json_lines(DOCUMENTS).encode(), DOCUMENTS),
        ("no extension", json_lines(DOCUMENTS).encode(), DOCUMENTS),
        ("a.jsonl.txt", json_lines(DOCUMENTS).encode(), DOCUMENTS),
        ("a.log", "Écrit à la main".encode("utf-16-le"), ["Écrit à la main"]),
        ("spaced.jl", b'\n{ "text": "a b" }', ["a b"]),
        ("a.json", json.dumps([{"text": text} for text in DOCUMENTS], indent=1).encode(), DOCUMENTS),
        ("texts.json", json.dumps(DOCUMENTS).encode(), DOCUMENTS),
        ("a.csv", table([{"id": 1, "text": text} for text in DOCUMENTS]).encode(), DOCUMENTS),
        (
            "b.csv",
            ("sep=;\n" + table([{"text": text, "": ""} for text in DOCUMENTS], ";")).encode(),
            DOCUMENTS,
        ),
        ("a.tsv", table([{"text": text} for text in DOCUMENTS], "\t").encode("utf-16"), DOCUMENTS),
        ("c.csv", b'id, text\n1, "a, b"\n2, c', ["a, b", "c"]),
        ("d.csv", b"id,text\n1, a", [" a"]),
        ("e.jsonl", b'{"text": "a b", "messages": []}', ["a b"]),
        ("a.parquet", parquet(id=range(5), text=DOCUMENTS), DOCUMENTS),
        ("a.npy", npy(np.array([[104, 105], [121, 111]], ">i4")), ["hi", "yo"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_format_compressed_or_not(saved, name, content, expected, compression):
    assert texts(saved(name + compression, COMPRESSIONS[compression](content))) == expected


@pytest.mark.parametrize("seed", range(25))
def test_however_it_was_saved_a_file_gives_the_same_tokens(saved, monkeypatch, seed):
    choose = random.Random(seed).choice
    monkeypatch.setattr(reading, "_BLOCK", choose([128, 131, 1 << 16]))
    documents = [random_text(seed * 10 + number, choose([0, 5, 300])) for number in range(4)]

    def as_saved(name, text):
        text = choose(["", "\n", " \n\n"]) + text + choose(["", "\n", "\n \n", "\n\x1a"])
        text = text.replace("\n", choose(["\n", "\r\n", "\r"]))
        content = text.encode(choose(["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be"]))
        return saved(name, choose(list(COMPRESSIONS.values()))(content))

    rows = [
        json.dumps({"id": 1, "text": text, "meta": {"text": "no"}}, ensure_ascii=choose([True, False]))
        for text in documents
    ]
    assert texts(as_saved("a.jsonl", choose(["\n", "\n\n", " \n\ufeff"]).join(rows))) == documents
    assert texts(as_saved("a.json", "[\n" + " ,\n".join(rows) + "]")) == documents
    assert texts(as_saved("a.csv", table([{"id": 1, "text": text} for text in documents]))) == documents
    assert texts(as_saved("a.txt", documents[0])) == documents[:1]


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_compressed_files_joined_with_cat_are_read_whole(saved, compress):
    joined = b"".join(compress(json_lines([document]).encode()) for document in DOCUMENTS)
    assert texts(saved("a.jsonl.gz", joined)) == DOCUMENTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl.gz", gzip.compress(json_lines(DOCUMENTS).encode())),
        ("a.txt.zst", zstandard.compress(DOCUMENTS[0].encode())),
        ("a.parquet", parquet(text=DOCUMENTS)),
        ("a.npy", npy(np.arange(200))),
        ("a.json", json.dumps(DOCUMENTS).encode()),
    ],
    ids=["gzip", "zstd", "parquet", "npy", "array"],
)
def test_a_truncated_file_is_never_taken_for_a_shorter_one(saved, name, content):
    for length in random.Random(0).sample(range(1, len(content)), 20):
        with pytest.raises(UsageError, match=name):
            load(saved(name, content[:length]))


@pytest.mark.parametrize(
    ("row", "field"),
    [
        ({"url": "no", "Content ": "yes"}, None),
        ({"id": 3, "story": "yes"}, None),
        ({"text": "no", "question": "yes"}, "question"),
    ],
)
def test_the_text_field_is_found_or_named(saved, capsys, row, field):
    assert texts(saved("a.jsonl", json.dumps(row)), field=field) == ["yes"]
    assert texts(saved("a.parquet", parquet(**{k: [v] for k, v in row.items()})), field=field) == ["yes"]
    assert f"field {list(row)[1]!r}" in capsys.readouterr().out


REFUSED = {
    "empty": ("a.txt", " \n", "the corpus is empty"),
    "cp1252": ("a.txt", "one\ncafé au lait".encode("cp1252"), "line 2: byte 0xe9 .* iconv"),
    "late bad byte": ("a.txt", b"line\r\n" * 30000 + b"\xe9 ", "line 30001: byte 0xe9"),
    "cut character": ("a.jsonl", '{"text": "a"}\r{"text": "é'.encode()[:-1], "line 2: byte 0xc3"),
    "zero": ("a.txt", b"one\ntwo\0", "line 2: it holds a zero byte"),
    "cut UTF-16": ("a.txt", "text".encode("utf-16")[:-1], "truncated or damaged"),
    "broken line": ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "line 3: it is not JSON .* column 10"),
    "two arrays of JSON": ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2: .* has more after it"),
    "broken item": ("a.json", '[\n{"text": "a"},\n{"text": b}]', "line 3, item 2: it is not JSON"),
    "list of lists": ("a.json", "[[1]]", "item 1: it must be an object"),
    "missing": ("a.jsonl", '{"text": "a"}\n{"txt": "b"}', "line 2: the field 'text' is missing.*'txt'"),
    "twice": ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: the field 'text' is there twice"),
    "ambiguous": ("a.jsonl", '{"q": "a", "a": "b"}', "line 1: cannot tell .* 'q', 'a'.* --text-field"),
    "chat": ("a.jsonl", '{"id": "7", "notes": [{"content": "a"}]}', "cannot tell which field"),
    "late text": ("a.jsonl", '{"title": "a"}\n{"title": "b", "text": "c"}', "line 2: .* in 'text'"),
    "null at first": (
        "a.jsonl",
        '{"id": "a", "story": null}\n{"id": "b", "story": "c"}',
        "line 2: .*'story'",
    ),
    "number": ("a.jsonl", '{"text": 12}', "line 1: the field 'text' is of type int"),
    "surrogate": ("a.jsonl", '{"text": "a\\ud83d"}', "line 1: .* half of a character"),
    "deep": ("a.jsonl", '{"text": ' + "[" * 200_000, "line 1: it is not JSON"),
    "list column": ("a.parquet", parquet(text=[[1], [2]]), "row 1: the field 'text' is of type list"),
    "floats": ("a.npy", npy(np.ones(4)), "holds float64"),
    "pickle": ("a.npy", npy(np.array([{}, {}])), "holds object"),
    "vocabulary": ("a.npy", npy(np.array([1, 2, 256])), "token 256, at index 2"),
    "negative": ("a.npy", npy(np.array([1, -100])), "token -100, at index 1"),
    "two arrays": ("a.npy", npy(np.arange(4)) * 2, "more than one array"),
    "bad zstd": ("a.txt.zst", b"\x28\xb5\x2f\xfd" + b"\xff" * 40, "truncated or damaged"),
    "zip": ("a.txt", b"PK\x03\x04....", "a zip archive"),
    "no header": ("a.CSV", "one\ntwo\n", "line 2: cannot tell which field"),
    "no quotes": ("a.csv", 'text\n"a\nb"\nc, d\n', "line 4: it has 2 cells"),
    "open quote": ("a.csv", 'text\na\n"b\n', "line 3: it is not CSV"),
    "lfs": ("a.parquet", "version https://git-lfs.example/spec/v1\n", "Git LFS pointer"),
}


@pytest.mark.parametrize(("name", "content", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_broken_or_ambiguous_file_is_named_with_the_cause(saved, name, content, cause):
    path = saved(name, content)
    with pytest.raises(UsageError, match=cause) as refusal:
        load(path)
    assert str(path) in str(refusal.value)


def test_a_line_past_the_limit_is_refused(saved, monkeypatch):
    monkeypatch.setattr(reading, "LONGEST_LINE", 13)
    with pytest.raises(UsageError, match="line 2: it is longer than the limit of 13 characters"):
        load(saved("a.jsonl", json_lines(["a", "ab"])))


PROSE = "The cat sat on the mat."


@pytest.mark.parametrize(
    "row",
    [
        {"question": PROSE, "answer": 4},
        {"q": PROSE, "a": True},
        {"question": PROSE, "answerKey": 2},
        {"text": PROSE, "sql": "SELECT count(*) FROM singer"},
        {"text": PROSE, "comments": [PROSE]},
        {"text": PROSE, "qa": {"q": PROSE}},
        {"text": PROSE, "sections": [{"heading": "One", "words": PROSE}]},
        {"text": PROSE, "extra": json.dumps({"reply": PROSE})},
        {"text": PROSE, "prompt": "Go"},
        {"document": PROSE, "summary": "Cat"},
        {"text": PROSE, "content": "Cat"},
        {"text": PROSE, "correctAnswers": [4]},
        {"text": PROSE, "german": "Die Katze sass auf der Matte."},
        {"text": PROSE, "zh": "那只猫一直安静地坐在垫子上面。"},
    ],
    ids=lambda row: ",".join(row),
)
def test_a_record_with_several_fields_of_content_is_refused(saved, row):
    first, second = row
    rows = [row | {second: None}, row]
    columns = {name: [each[name] for each in rows] for name in row}
    for path in saved("a.jsonl", "\n".join(map(json.dumps, rows))), saved("a.parquet", parquet(**columns)):
        with pytest.raises(UsageError, match=f"2: .* several fields, '{first}', '{second}'.* --text-field"):
            load(path)
        assert texts(path, field=first) == [PROSE] * 2


def test_what_only_describes_the_text_may_stand_beside_it(saved):
    row = {"id": "<urn:1>", "url": "a.org", "title": PROSE, "text": "yes", "label": 1, "prompt_id": 7}
    row |= {"meta": {"summary": PROSE}, "language_score": 0.9, "book": "War and Peace", "input": ""}
    row |= {"publisher": "The New York Times Company", "published": "Wed, 10 Oct 2018 20:19:24 GMT"}
    row |= {"journal": "Journal of the American Chemical Society", "signals": '{"a": 1, "b": 2, "c": 3}'}
    row |= {"num_turns": 4, "num_answers": 2, "has_answer": True, "in_reply_to": 123, "licenses": ["mit"]}
    assert texts(saved("a.jsonl", json.dumps(row))) == ["yes"]
    assert texts(saved("a.parquet", parquet(**{k: [v] for k, v in row.items()}))) == ["yes"]


TOKENS = np.array([72, 105, 32, 1500, 20000, 97], "<u2")
NOT_DATA = {
    "b.jsonl.gz": b'{"error": "Invalid username or password."}',
    "c.jsonl.gz": gzip.compress(b'{"error": "The token has expired"}'),
    "b.jsonl": b'{"message": "Not Found"}',
    "b.txt.gz": b"Entry not found",
    "c.txt.gz": gzip.compress(b"Entry not found"),
    "d.txt.zst": b"Please try again later\n",
    "b.txt": b"404: Not Found",
    "c.txt": b"<html>\n<head><title>502 Bad Gateway</title>" + b"<br>\n" * 2000,
    "d.txt": b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>',
    "e.txt": b"Found. Redirecting to https://cdn.example.org/a?Expires=1",
    "f.txt": b"error code: 1020",
    "g.txt": b"upstream connect error or disconnect/reset before headers. reset reason: overflow",
    "h.txt": b"<!DOCTYPE html><html><head><title>Just a moment...</title>" + b"<br>\n" * 2000,
    "i.txt": b'<a href="https://example.org/a">Found</a>.',
    "j.txt": b"404 page not found\n",
    "progress.json": b'{"step": 5, "status": "done"}',
    "train.bin": TOKENS.tobytes(),
    "bytes.bin": bytes(range(33, 99)),
    "train.tokens": TOKENS.astype("<u4").tobytes(),
    "tokens.txt": np.insert(TOKENS, 0, 1).tobytes(),
}


@pytest.mark.parametrize("name", NOT_DATA)
def test_what_is_not_data_stops_a_new_run_and_is_left_out_of_a_resumed_one(saved, capsys, name):
    good, bad = (
        saved("a.jsonl.gz", gzip.compress(json_lines(DOCUMENTS).encode())),
        saved(name, NOT_DATA[name]),
    )
    for _ in ("new", "in the cache"):
        with pytest.raises(UsageError, match=re.escape(str(bad))):
            load(good, bad)
        assert texts(good, bad, resuming=True) == DOCUMENTS
        assert f"left out {bad}" in capsys.readouterr().out


def test_short_files_that_are_data_are_read(saved):
    saved("a.jsonl", json_lines(["one", "two"], "story"))
    saved("b.jsonl", json_lines(["three"], "story"))
    saved("c.jsonl", '{"text": "Not found", "error": null}')
    saved("d.txt", "It was forbidden.")
    saved("e.txt", "An error of mine.")
    folder = saved("f.txt", "Good.").parent
    assert texts(folder)[2:] == ["three", "Not found", "It was forbidden.", "An error of mine.", "Good."]


def test_web_pages_are_read_if_they_are_named_so_or_are_most_of_the_corpus(saved):
    pages = [f"<html><title>{title}</title>" for title in ("Forbidden fruit", "Pears", "Plums")]
    assert texts(saved("a.html", pages[0])) == pages[:1]
    paths = [saved(f"{number}.txt", page) for number, page in enumerate(pages)]
    assert texts(*paths) == pages
    with pytest.raises(UsageError, match=r"3.txt is a web page, '302 Found'"):
        load(*paths, saved("3.txt", "<html><title>302 Found</title>"))


@pytest.mark.parametrize("pattern", [".", "*", "**", "**/*.*"])
def test_what_tools_and_runs_write_beside_the_data_is_left_out(saved, capsys, monkeypatch, pattern):
    names = [
        "state.json",
        "README.md",
        "_log.txt",
        "_temporary/0/a.txt",
        "__MACOSX/a.txt",
        "model/merges.txt",
    ]
    names += ["model/config.json", "runs/a/run.json", "runs/a/metrics.jsonl", "runs/a/checkpoints/1/a.txt"]
    for name in [*names, "runs/logs/1/rank-0.log"]:
        saved(name, "no")
    saved("runs/a/notes.txt", "notes")
    saved("model/a.txt", "more")
    monkeypatch.chdir(saved("a.txt", "yes").parent)
    assert texts(pattern) == ["yes", "more", "notes"]
    assert "as not data" in capsys.readouterr().out
    assert texts("_log.txt", "_temp*/*/*.txt", "READ*") == ["no"] * 3


def test_a_text_field_that_no_file_has_is_refused(saved):
    with pytest.raises(UsageError, match="--text-field is 'story', but no data was read as JSON Lines"):
        load(saved("a.txt", json_lines(["one"], "story")), field="story")


def test_parquet_without_pyarrow_says_what_to_install(saved, monkeypatch):
    path = saved("a.parquet", parquet(text=DOCUMENTS))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UsageError, match="pip install pyarrow"):
        load(path)


def test_empty_documents_are_counted(saved, capsys):
    assert texts(saved("a.jsonl", json_lines(["one", "", None, "two"]))) == ["one", "two"]
    assert "left out 2 empty documents" in capsys.readouterr().out


def test_a_folder_gives_its_data_files_in_order_and_names_the_rest(saved, capsys):
    for name in ("b.txt", "a.md", "deep/c.txt", ".hidden/d.txt", "README.md", "picture.png", "x.csv"):
        folder = saved(name, name).parents[name.count("/")]
    (folder / "deep" / "up").symlink_to(folder)
    assert texts(folder) == ["a.md", "b.txt", "deep/c.txt"]
    assert "as not data: README.md, picture.png, x.csv" in capsys.readouterr().out


def test_globs_keep_the_order_named_and_read_a_file_once(saved, capsys, monkeypatch):
    monkeypatch.chdir([saved(name, name) for name in ("deep/b.txt", "z.log", "a.txt")][-1].parent)
    assert texts("z.log", "**/*.txt", "a.txt") == ["z.log", "a.txt", "deep/b.txt"]
    assert "read once: a.txt" in capsys.readouterr().out


def test_what_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "bare").mkdir()
    causes = {"none.txt": "does not exist", "*.txt": "matches no file", "pipe": "a pipe", "bare": "holds no"}
    for name, cause in causes.items():
        with pytest.raises(UsageError, match=cause):
            load(tmp_path / name)


@pytest.mark.parametrize(("content", "cause"), [(b"", "empty"), (b"\n<!DOCTYPE html><p>404", "a web page")])
def test_a_failed_download_is_refused_among_good_files(tmp_path, content, cause):
    (tmp_path / "a.txt.gz").write_bytes(b"unpacked by a browser")
    assert texts(tmp_path) == ["unpacked by a browser"]
    (tmp_path / "b.txt.gz").write_bytes(content)
    with pytest.raises(UsageError, match=f"b.txt.gz should be compressed, and is {cause}"):
        texts(tmp_path)


def test_a_glob_over_everything_says_nothing_was_left_out(tmp_path, capsys):
    (tmp_path / "data/inner").mkdir(parents=True)
    for name in ("inner/a.txt", "notes.log"):
        (tmp_path / "data" / name).write_text(name)
    assert texts(tmp_path / "data/**") == ["inner/a.txt", "notes.log"]
    assert not re.search("left out|more than once", "".join(capsys.readouterr()))


def test_a_parquet_id_is_not_taken_for_text_that_is_stored_as_bytes(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"id": ["7"], "story": [b"Once"]}), tmp_path / "a.parquet")
    with pytest.raises(UsageError, match="--text-field"):
        texts(tmp_path / "a.parquet")
    assert texts(tmp_path / "a.parquet", field="story") == ["Once"]
