"""The corpus as a run of format 1 read it.

Such a run recorded only a digest of its tokens. Where the same files now give other tokens, reading them in
the old way is the only way to tell those files from other data.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shunter.launch.console import Console
from shunter.launch.data import corpus, files
from shunter.launch.data.tokenizer import Tokenizer
from shunter.launch.errors import UsageError

# The files that it copied into its folder.
TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja", "generation_config.json",
)  # fmt: skip


class _OldTokenizer(Tokenizer):
    """It went by tokenizer.json and the config's end token alone, and kept all padding."""

    def __init__(self, vocab_size: int, model: Any, end_token: int | None) -> None:
        super().__init__(vocab_size)
        if model is not None:
            import tokenizers

            library = tokenizers.Tokenizer.from_str(model.read("tokenizer.json"))
            library.no_truncation()
            library.no_padding()
            self._use(library, end_token)
        self.identity = ["format 1", vocab_size, model and model.digest, self._end_token]

    def _split(self, tokens: np.ndarray, first: bool, last: bool) -> Iterator[tuple[np.ndarray, bool]]:
        for index, run in enumerate(np.split(tokens, np.flatnonzero(tokens == self._end_token) + 1)):
            yield run, first or index > 0


def read(
    patterns: Sequence[str], field: str | None, config: Any, model: Any, run: Path
) -> corpus.Corpus | None:
    """What the run in the folder `run` would have made of these files. None if it refused them."""
    console, run = Console(silent=True), run.resolve()
    try:
        paths = files.find(
            patterns, console.say, lambda path: files.is_of_a_run(path) and path.parent.resolve() == run
        )
        tokenizer = _OldTokenizer(config.vocab_size, model, config.eos_token_id)
        return corpus.of_files(paths, tokenizer, field, console, screen=None)[0]
    except UsageError:
        return None
