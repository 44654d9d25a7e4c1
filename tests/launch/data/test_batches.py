import numpy as np
import pytest

from shunter.launch.data.batches import IGNORED, Batches, held_out_spans, rows_at, shuffled
from shunter.launch.data.corpus import Corpus


def numbered(size, documents=1, seed=0):
    """A corpus whose tokens are their own places."""
    later = np.random.default_rng(seed).choice(np.arange(1, size), documents - 1, replace=False)
    return Corpus(np.arange(size), np.sort([0, *later]))


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_the_shuffle_is_a_permutation(count):
    assert sorted(shuffled(index, count, 5, 1) for index in range(count)) == list(range(count))


def test_a_packed_row_restarts_its_positions_and_predicts_nothing_across_documents():
    corpus = Corpus(np.arange(10, 20), np.array([0, 3, 4, 8]))
    rows = rows_at(corpus, np.arange(1, 9)[None], pack=True)
    assert {name: array[0].tolist() for name, array in rows.items()} == {
        "tokens": [11, 12, 13, 14, 15, 16, 17],
        "labels": [12, IGNORED, IGNORED, 15, 16, 17, IGNORED],
        "positions": [0, 1, 0, 0, 1, 2, 3],
        "segment_ids": [1, 1, 2, 3, 3, 3, 3],
    }


def test_without_packing_a_row_is_one_document():
    rows = rows_at(Corpus(np.arange(10, 20), np.array([0, 3])), np.arange(1, 5)[None], pack=False)
    assert {name: array.tolist() for name, array in rows.items()} == {
        "tokens": [[11, 12, 13]],
        "labels": [[12, 13, 14]],
    }


def test_a_row_depends_on_seed_and_step_alone():
    def tokens(step, rows, seed=3):
        return Batches(numbered(5000, 9), batch=4, seq=8, seed=seed, pack=True, split="spread").training(
            step, rows
        )["tokens"]

    np.testing.assert_array_equal(tokens(7, np.array([3, 1])), tokens(7, range(4))[[3, 1]])
    assert (tokens(7, [0]) != tokens(8, [0])).all()
    assert (tokens(7, [0]) != tokens(7, [0], seed=4)).all()


@pytest.mark.parametrize("seed", range(10))
def test_the_tail_split_trains_on_the_rest_and_counts_each_held_out_token_once(seed):
    size, seq, batch = map(int, np.random.default_rng(seed).integers((100, 1, 1), (2000, 40, 5)))
    batches = Batches(numbered(size), batch=batch, seq=seq, seed=seed, pack=False, split="tail")
    kept, rows = size - size // 20, -(-(size - size // 20) // seq)
    steps = [batches.training(step, range(batch))["labels"] for step in range(1, 2 * rows // batch + 2)]
    first, second = np.concatenate(steps)[: 2 * rows].reshape(2, -1)
    for epoch in (first, second):
        assert set(epoch) == set(range(kept))
    assert (first != second).any()
    held_out = np.ravel(
        [batches.held_out(i, range(batch))["labels"] for i in range(batches.held_out_batches)]
    )
    assert held_out[held_out != IGNORED].tolist() == list(range(kept + 1, size))


@pytest.mark.parametrize("seed", range(10))
def test_each_token_is_trained_on_or_held_out_and_no_label_crosses_a_gap(seed):
    size, documents, seq = map(int, np.random.default_rng(seed).integers((3000, 1, 8), (20000, 90, 64)))
    corpus = numbered(size, documents, seed)
    batches = Batches(corpus, batch=1, seq=seq, seed=seed, pack=True, split="spread")
    epoch = batches.training(1, range(-(-batches.training_tokens // seq)))
    held = batches.held_out(0, range(batches.held_out_batches + 1))
    trained, held_out = set(epoch["tokens"].ravel()), set(held["tokens"].ravel())
    assert sorted([*trained, *held_out]) == list(range(size))
    assert {0, size - 1} <= trained
    assert {4 * token // size for token in held_out} == {0, 1, 2, 3}
    assert size / 40 < len(held_out) < size / 13
    for rows, own in (epoch, trained), (held, held_out):
        counted = rows["labels"] != IGNORED
        np.testing.assert_array_equal(rows["labels"][counted], rows["tokens"][counted] + 1)
        assert set(rows["labels"][counted]) == {token + 1 for token in own} & own - set(corpus.starts)


def test_the_spans_are_whole_documents_and_never_change_since_runs_depend_on_them():
    corpus = Corpus(np.arange(6000), np.arange(0, 6000, 70))
    assert held_out_spans(corpus, "spread") == [(770, 840), (2240, 2310), (3780, 3850), (5250, 5320)]
    assert held_out_spans(corpus, "none") == []


def test_a_corpus_shorter_than_a_row_repeats_as_separate_documents():
    batches = Batches(numbered(3), batch=1, seq=10, seed=0, pack=True, split="spread")
    rows = batches.training(1, [0])
    assert batches.held_out_batches == 0
    np.testing.assert_array_equal(rows["labels"], np.where(rows["tokens"] == 2, IGNORED, rows["tokens"] + 1))
