"""Rows of packed documents. A batch is a pure function of the corpus, the seed and the step.

A run folder stores no more than that, so which rows a step gets is part of its format: it must not change.
"""

import hashlib
import math
from collections.abc import Iterable

import numpy as np

from shunter.launch.data.corpus import Corpus

IGNORED = -100

_HELD_OUT_SHARE = 20  # One token in this many.
_MOST_HELD_OUT = 1 << 18


def _random(*key: int) -> int:
    # A hash, since NumPy does not promise that its generators stay the same.
    text = repr(tuple(map(int, key)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def shuffled(index: int, count: int, *key: int) -> int:
    """Where a permutation of `range(count)` takes `index`: a Feistel network, so nothing is stored."""
    bits = (max(count - 1, 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(4):
            left, right = right, left ^ (_random(*key, turn, right) & mask)
        index = left << bits | right
        if index < count:
            return index


class Batches:
    """The end of the corpus is held out. The rest is a ring, which each epoch cuts anew and shuffles."""

    def __init__(self, corpus: Corpus, *, batch: int, seq: int, seed: int, pack: bool) -> None:
        self._corpus, self._batch, self._seq, self._seed, self._pack = corpus, batch, seq, seed, pack
        held_out = min(corpus.tokens.size // _HELD_OUT_SHARE, _MOST_HELD_OUT)
        self.held_out_tokens = held_out if held_out > 1 else 0
        self.training_tokens = corpus.tokens.size - self.held_out_tokens
        self.held_out_batches = math.ceil(max(self.held_out_tokens - 1, 0) / (batch * seq))

    def training(self, step: int, rows: Iterable[int]) -> dict[str, np.ndarray]:
        """Returns these rows of the batch of `step`, which counts from 1."""
        rows_in_epoch = math.ceil(self.training_tokens / self._seq)
        firsts = []
        for row in rows:
            epoch, index = divmod((step - 1) * self._batch + int(row), rows_in_epoch)
            turn = _random(self._seed, epoch) % self.training_tokens
            firsts.append(turn + self._seq * shuffled(index, rows_in_epoch, self._seed, epoch))
        return rows_at(self._corpus, self._spans(firsts) % self.training_tokens, pack=self._pack)

    def held_out(self, index: int, rows: Iterable[int]) -> dict[str, np.ndarray]:
        """Returns these rows of a held-out batch. Labels past the end of the corpus are ignored."""
        last = self._corpus.tokens.size - 1
        places = self._spans([self.training_tokens + (index * self._batch + row) * self._seq for row in rows])
        batch = rows_at(self._corpus, np.minimum(places, last), pack=self._pack)
        batch["labels"][places[:, 1:] > last] = IGNORED
        return batch

    def _spans(self, firsts: list[int]) -> np.ndarray:
        return np.array(firsts, np.int64)[:, None] + np.arange(self._seq + 1)


def rows_at(corpus: Corpus, places: np.ndarray, *, pack: bool) -> dict[str, np.ndarray]:
    """The rows whose tokens lie at `places`, `[rows, seq + 1]`, with their labels and documents."""
    tokens = np.asarray(corpus.tokens[places], np.int32)
    inputs, labels = tokens[:, :-1].copy(), tokens[:, 1:].copy()
    if not pack:
        return {"tokens": inputs, "labels": labels}
    starts = corpus.starts
    begins = np.asarray(starts[np.searchsorted(starts, places, side="right") - 1]) == places
    begins[:, 0] = True
    # Nothing in a document tells how the next begins.
    labels[begins[:, 1:]] = IGNORED
    begins, columns = begins[:, :-1], np.arange(inputs.shape[1], dtype=np.int32)
    return {
        "tokens": inputs,
        "labels": labels,
        "positions": columns - np.maximum.accumulate(np.where(begins, columns, 0), axis=1),
        "segment_ids": np.cumsum(begins, axis=1, dtype=np.int32),
    }
