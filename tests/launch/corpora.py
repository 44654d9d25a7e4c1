"""What the tests of the data pipeline share."""

import json
import random

import numpy as np
import pytest

from shunter.launch.console import Console
from shunter.launch.data import corpus
from shunter.launch.data.tokenizer import Tokenizer

# Line separators that are no line ends, a character outside the basic plane, and what JSON must escape.
_WORDS = [
    "the",
    "train",
    "café",
    "Зуга",
    "卷铬",
    "👩‍🔬",
    "a\u2028b",
    "x\x85y",
    '"q"',
    "b\\s",
    "\t",
    "\n",
    "\n\n",
    "7",
]


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHUNTER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def random_text(seed, words):
    return " ".join(["start", *random.Random(seed).choices(_WORDS, k=words), "end"])


def json_lines(documents, field="text"):
    return "".join(json.dumps({field: document}, ensure_ascii=False) + "\n" for document in documents)


def load(*paths, tokenizer=None, field=None):
    return corpus.load([str(path) for path in paths], tokenizer or Tokenizer(256), field, Console())


def token_lists(loaded):
    return [part.tolist() for part in np.split(np.asarray(loaded.tokens), loaded.starts[1:])]


def texts(*paths, **options):
    return [bytes(tokens).decode() for tokens in token_lists(load(*paths, **options))]
