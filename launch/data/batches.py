"""Rows of packed documents. A batch is a pure function of the corpus, its split, the seed and the step.

A run folder stores no more than that, so which rows a step gets is part of its format: it must not change.
"""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np

from shunter.launch.data.corpus import Corpus

IGNORED = -100

# Which tokens are held out. A run keeps its own: "tail" is that of runs that began in format 1.
# "all" is for the corpus of --eval-data.
type Split = Literal["spread", "tail", "none", "all"]

HELD_OUT_SHARE = 20  # One token in this many.
MOST_HELD_OUT = 1 << 18
_MOST_SPANS = 64
_SHORTEST_SPAN = 32


def hashed(*key: int) -> int:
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
            left, right = right, left ^ (hashed(*key, turn, right) & mask)
        index = left << bits | right
        if index < count:
            return index


def held_out_spans(corpus: Corpus, split: Split) -> list[tuple[int, int]]:
    """Where each span of held-out tokens starts and ends."""
    size, starts = corpus.tokens.size, corpus.starts
    wanted = min(size // HELD_OUT_SHARE, MOST_HELD_OUT)
    if split == "all":
        return [(0, size)]
    if split == "none" or wanted < 2:
        return []
    if split == "tail":
        return [(size - wanted, size)]
    # A span is as long as a document if that leaves a few of them.
    count = max(1, min(_MOST_SPANS, wanted // _SHORTEST_SPAN, max(4, wanted * starts.size // size)))
    length = wanted // count

    def at_a_document(place: int) -> int:
        after = int(np.searchsorted(starts, place))
        nearest = min(map(int, starts[max(after - 1, 0) : after + 1]), key=lambda start: abs(start - place))
        return nearest if abs(nearest - place) <= length // 2 else place

    # In the middle of equal parts, so that the first file and the last are trained on, however small.
    firsts = [at_a_document((2 * part + 1) * size // (2 * count)) for part in range(count)]
    return [(first, at_a_document(first + length)) for first in firsts]


class _Joined:
    """Spans of the corpus, one after the other."""

    def __init__(self, spans: list[tuple[int, int]]) -> None:
        starts, self._ends = np.array(spans, np.int64).reshape(-1, 2).T
        self._totals = np.cumsum(self._ends - starts)
        self.size = int((self._ends - starts).sum())

    def places(self, indices: np.ndarray) -> np.ndarray:
        span = np.searchsorted(self._totals, indices, side="right")
        return self._ends[span] - self._totals[span] + indices


class Batches:
    """Some spans of the corpus are held out. The rest is a ring, which each epoch cuts anew and shuffles."""

    def __init__(self, corpus: Corpus, *, batch: int, seq: int, seed: int, pack: bool, split: Split) -> None:
        self._corpus, self._batch, self._seq, self._seed, self._pack = corpus, batch, seq, seed, pack
        spans = held_out_spans(corpus, split)
        edges = [0, *(edge for span in spans for edge in span), corpus.tokens.size]
        self._training_spans = list(zip(edges[::2], edges[1::2], strict=True))
        self._held_out, self._training = _Joined(spans), _Joined(self._training_spans)
        self.held_out_tokens, self.training_tokens = self._held_out.size, self._training.size
        self.held_out_batches = math.ceil(max(self.held_out_tokens - 1, 0) / (batch * seq))
        self.rows_in_epoch = math.ceil(self.training_tokens / seq)
        self.steps_in_epoch = self.rows_in_epoch / batch

    def training(self, step: int, rows: Iterable[int]) -> dict[str, np.ndarray]:
        """Returns these rows of the batch of `step`, which counts from 1."""
        rows_in_epoch = self.rows_in_epoch
        firsts = []
        for row in rows:
            epoch, index = divmod((step - 1) * self._batch + int(row), rows_in_epoch)
            turn = hashed(self._seed, epoch) % self.training_tokens
            firsts.append(turn + self._seq * shuffled(index, rows_in_epoch, self._seed, epoch))
        places = self._training.places(self._spans(firsts) % self.training_tokens)
        return rows_at(self._corpus, places, pack=self._pack)

    def held_out(self, index: int, rows: Iterable[int]) -> dict[str, np.ndarray]:
        """Returns these rows of a held-out batch. Labels past the end of a span are ignored."""
        indices = self._spans([(index * self._batch + row) * self._seq for row in rows])
        places = self._held_out.places(np.minimum(indices, self.held_out_tokens - 1))
        batch = rows_at(self._corpus, places, pack=self._pack)
        batch["labels"][np.diff(places) != 1] = IGNORED
        return batch

    def examples(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The tokens of each document that is trained on, less what is held out, and which of them count."""
        starts = self._corpus.starts
        for first, end in self._training_spans:
            inside = starts[np.searchsorted(starts, first, side="right") : np.searchsorted(starts, end)]
            for start, stop in itertools.pairwise(itertools.chain([first], inside, [end] * (end > first))):
                yield self._corpus.tokens[start:stop], np.arange(stop - start) > 0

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
    begins[:, 1:] |= np.diff(places) != 1  # What follows a held-out span is a document of its own.
    # Nothing in a document tells how the next begins.
    labels[begins[:, 1:]] = IGNORED
    begins, columns = begins[:, :-1], np.arange(inputs.shape[1], dtype=np.int32)
    return {
        "tokens": inputs,
        "labels": labels,
        "positions": columns - np.maximum.accumulate(np.where(begins, columns, 0), axis=1),
        "segment_ids": np.cumsum(begins, axis=1, dtype=np.int32),
    }
