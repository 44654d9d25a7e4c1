"""The documents in a .npy file: chats stay whole, and padding is left out."""

import json

import numpy as np
import pytest

from shunter.launch.data import documents
from shunter.launch.errors import UsageError
from tests.support.corpora import CHATML, END, PAD, START, TURN, load, model_folder, token_lists, tokenizer_of


@pytest.fixture
def read(tmp_path):
    def documents_of(array, tokenizer):
        np.save(tmp_path / "a.npy", array)
        return token_lists(load(tmp_path / "a.npy", tokenizer=tokenizer))

    return documents_of


def padded(rows, pad, left=False):
    longest = max(map(len, rows))
    return [
        [pad] * (longest - len(row)) * left + row + [pad] * (longest - len(row)) * (not left) for row in rows
    ]


def chats(tokenizer):
    model = tokenizer._model
    turns = [{"role": role, "content": "the class"} for role in ("user", "assistant") * 3]
    return [model.backend.encode(model.render(turns[:n]), add_special_tokens=False).ids for n in (2, 6, 4)]


@pytest.mark.parametrize("piece", [3, 1000])
def test_a_document_ends_after_each_end_token(tmp_path, read, monkeypatch, piece):
    monkeypatch.setattr(documents, "_TOKENS_AT_ONCE", piece)
    model_folder(tmp_path)
    tokens = [5, 7000 + piece, END, 6, END, 7, 8]
    assert read(tokens, tokenizer_of(tmp_path, 70001)) == [tokens[:3], [6, END], [7, 8]]


@pytest.mark.parametrize("pad", [PAD, END, 0], ids=["pad", "end", "zero"])
@pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
def test_padding_is_left_out_and_the_end_token_is_not(tmp_path, read, pad, left):
    model_folder(tmp_path, pad_token="<pad>")
    rows = [[START, *range(5, 5 + length), END] for length in (1, 6, 7)]
    assert read(padded(rows, pad, left), tokenizer_of(tmp_path)) == rows
    assert read(np.ravel(padded(rows, pad, left)), tokenizer_of(tmp_path)) == rows


def test_an_ordinary_token_is_padding_only_where_it_repeats(tmp_path, read):
    model_folder(tmp_path)
    rows = [[9, 5, 6, 9], [5, 6, 9, 9], [5, 6, END, 9], [5, 6, 6, 6], [9, 9, 9, 9]]
    expected = [[9, 5, 6, 9], [5, 6], [5, 6, END], [5, 6, 6, 6]]
    assert read(rows, tokenizer_of(tmp_path, pad_token_id=9)) == expected


def test_rows_of_bytes_are_padded_with_zeros(read):
    assert read([[104, 105, 0], [121, 0, 0], [0, 0, 0]], None) == [[104, 105], [121]]


@pytest.mark.parametrize("pad", ["<pad>", "<|end|>", "</s>"])
def test_a_token_that_ends_a_turn_ends_no_document(tmp_path, read, pad):
    model_folder(tmp_path, chat_template=CHATML, eos_token="<|end|>", pad_token=pad)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [TURN, END]}))
    tokenizer = tokenizer_of(tmp_path, eos_token_id=TURN)
    rows = chats(tokenizer)
    assert rows[1].count(TURN) == 6
    assert read(padded(rows, tokenizer._model.pad_tokens[0]), tokenizer) == rows
    assert read(np.concatenate(rows), tokenizer) == [np.concatenate(rows).tolist()]
    apart = [[*row, END] for row in rows]
    assert read(np.concatenate(apart), tokenizer) == apart


@pytest.mark.parametrize("piece", [4, 1000])
@pytest.mark.parametrize("separator", [END, TURN], ids=["end of text", "end of turn"])
def test_a_chat_models_flat_array_is_split_where_no_turn_follows(
    tmp_path, read, monkeypatch, separator, piece
):
    """The model's files name only the token that ends a turn."""
    monkeypatch.setattr(documents, "_TOKENS_AT_ONCE", piece)
    model_folder(tmp_path, chat_template=CHATML, eos_token="<|end|>")
    tokenizer = tokenizer_of(tmp_path, eos_token_id=TURN)
    plain = [[*range(5, 5 + length), separator] for length in (3, 1, 6)]
    assert read(np.concatenate(plain), tokenizer) == plain
    rows = chats(tokenizer)
    found = read(np.concatenate([[*row, separator] for row in rows] + plain), tokenizer)
    assert found == [row + [END] * (separator == END) for row in rows] + plain


def test_a_template_that_fails_matters_only_to_ready_made_tokens(tmp_path, read):
    model_folder(tmp_path, chat_template="{{ raise_exception('No.') }}")
    (tmp_path / "a.txt").write_text("the class")
    assert load(tmp_path / "a.txt", tokenizer=tokenizer_of(tmp_path)).starts.size == 1
    with pytest.raises(UsageError, match=r"chat template fails \(No.\).* \.npy"):
        read([5, 6], tokenizer_of(tmp_path))
