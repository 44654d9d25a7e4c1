"""A run's data in words, for `shunter data` and for the start of a run."""

import itertools
import re

import numpy as np

from shunter.launch.train.run_data import RunData

_MOST_TOKENS_SHOWN = 2000
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey them.


def schedule(data: RunData) -> str:
    settings = data.recipe.settings
    return (
        f"run: {settings.steps} steps of {settings.batch} x {settings.seq} tokens, "
        f"{settings.steps / data.batches.steps_in_epoch:.3g} epochs, "
        f"with {data.held_out.held_out_tokens:,} tokens held out"
    )


def summary(data: RunData) -> list[str]:
    corpus, batches, seq = data.corpus, data.batches, data.recipe.settings.seq
    least, median, high, most = np.percentile(corpus.lengths, [0, 50, 99, 100], method="nearest")
    lines = [f"lengths: shortest {least:,}, median {median:,}, 99th percentile {high:,}, longest {most:,}"]
    if corpus.counted is not None:
        counted = np.count_nonzero(corpus.counted)
        lines[0] += f" ({corpus.longest})"
        lines.append(f"counted: {counted:,} tokens, {counted / corpus.tokens.size:.0%} of all")
    fill = batches.training_tokens / (batches.rows_in_epoch * seq)
    return [
        *lines,
        f"rows: {batches.rows_in_epoch:,} of {seq} tokens in an epoch, {fill:.1%} full",
        schedule(data),
    ]


def example(data: RunData, number: int, tokens: np.ndarray, counted: np.ndarray) -> str:
    """Its text, with the tokens that count between «guillemets»."""
    parts = []
    pairs = zip(tokens[:_MOST_TOKENS_SHOWN].tolist(), counted, strict=False)
    for counts, run in itertools.groupby(pairs, key=lambda pair: pair[1]):
        ids = [token for token, _ in run]
        if data.tokenizer:
            text = data.tokenizer.backend.decode(ids, skip_special_tokens=False)
        else:
            text = bytes(min(token, 255) for token in ids).decode(errors="replace")
        parts.append(f"«{text}»" if counts else text)
    text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], "".join(parts))
    more = " ..." * (tokens.size > _MOST_TOKENS_SHOWN)
    return f"Example {number}: {tokens.size:,} tokens, of which {counted.sum():,} «count»\n{text}{more}"
