"""Examples stay whole and apart, fill their rows, and come once in an epoch."""

import collections

import numpy as np
import pytest

from shunter.launch.data import packing
from shunter.launch.data.batches import IGNORED
from shunter.launch.data.corpus import Corpus


def corpus_of(lengths):
    """A token is its own place, from 1. Every third counts."""
    tokens, starts = np.arange(1, sum(lengths) + 1), np.cumsum([0, *lengths[:-1]])
    return Corpus(tokens, starts, counted=(tokens % 3 == 0) & ~np.isin(tokens - 1, starts))


def examples_in(batch, corpus):
    found = []
    for row, tokens in enumerate(batch["tokens"]):
        segments = batch["segment_ids"][row] if "segment_ids" in batch else tokens == 0
        for segment in np.unique(segments):
            part = {name: array[row][segments == segment] for name, array in batch.items()}
            if not part["tokens"].any():
                assert (part["labels"] == IGNORED).all()
                continue
            found.append(int(np.searchsorted(corpus.starts, part["tokens"][0] - 1)))
            ids, counted = corpus.example(found[-1])
            assert part["tokens"].tolist() == ids.tolist()
            assert part["labels"].tolist() == [*np.where(counted, ids, IGNORED)[1:], IGNORED]
            assert list(part.get("positions", range(ids.size))) == list(range(ids.size))
    return found


@pytest.mark.parametrize("pack", [True, False])
def test_each_epoch_has_each_example_once_and_whole_unless_it_is_held_out(pack):
    corpus = corpus_of(np.random.default_rng(0).integers(2, 33, 130).tolist())
    batches = packing.ExampleBatches(corpus, batch=4, seq=32, seed=0, pack=pack, split="spread")
    held = [
        n for i in range(batches.held_out_batches) for n in examples_in(batches.held_out(i, range(4)), corpus)
    ]
    steps = batches.steps_in_epoch
    first, second = (
        [
            n
            for step in range(start, start + steps)
            for n in examples_in(batches.training(step, range(4)), corpus)
        ]
        for start in (1, 1 + steps)
    )
    assert len(held) == 6
    assert sorted(first + held) == sorted(second + held) == list(range(130))
    assert first != second
    assert (batches.training(3, [2])["tokens"] == batches.training(3, range(4))["tokens"][2]).all()


@pytest.mark.parametrize("ranges", [[(50, 70)], [(2, 200)], [(30, 40), (150, 250)], [(100, 1024)]], ids=str)
def test_the_rows_are_nearly_full(ranges):
    lengths = np.concatenate([np.random.default_rng(0).integers(*each, 2000) for each in ranges])
    found = packing.patterns(lengths, 1024)
    assert collections.Counter(n for row, times in found for n in row * times) == collections.Counter(
        lengths.tolist()
    )
    assert max(sum(row) for row, _ in found) <= 1024
    assert lengths.sum() / (1024 * sum(times for _, times in found)) > 0.95


def test_the_default_row_grows_only_to_fill_the_rows_of_much_data():
    assert [packing.fitting_seq(np.full(count, 80), 80, True) for count in (300, 3000)] == [128, 256]
    assert packing.fitting_seq(np.full(3000, 80), 80, False) == 128
