"""The data of a run: its corpus, what is held out of it, and whether it is what the run has trained on."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from shunter.launch.console import Console
from shunter.launch.data import corpus, format_1
from shunter.launch.data.batches import Batches, Split
from shunter.launch.data.tokenizer import Tokenizer
from shunter.launch.distributed import ranks
from shunter.launch.errors import UsageError
from shunter.launch.train import run_record
from shunter.launch.train.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class RunData:
    corpus: corpus.Corpus
    split: Split
    batches: Batches
    tokenizer: Any  # The model's, or None for bytes.
    corrects: str | None = None  # The digest of other tokens that the stored run made of this same data.

    @classmethod
    def load(cls, recipe: Recipe, console: Console) -> "RunData":
        """Every rank calls it."""
        settings, source = recipe.settings, recipe.source
        folder = Path(settings.out or "").expanduser()
        stored = ranks.on_first(lambda: run_record.of_trained_run(folder)) if settings.out else None
        tokenizer = source.tokenizer()
        encoder = functools.partial(Tokenizer, source.config.vocab_size, tokenizer)
        text = corpus.load(
            settings.data,
            encoder(),
            settings.text_field,
            console,
            resuming=stored is not None,
        )
        if len(set(digests := ranks.gather(text.digest))) > 1:
            other = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
            raise UsageError(f"Ranks 0 and {other} read different data. Give every machine the same files.")
        split: Split = "none" if settings.eval_every == 0 else "spread"
        if stored is not None:
            split = stored["corpus"].get("held_out", "tail")
        batches = Batches(
            text, batch=settings.batch, seq=settings.seq, seed=settings.seed, pack=settings.pack, split=split
        )
        data = cls(text, split, batches, tokenizer)
        if stored is None or (old := stored["corpus"])["sha256"] == text.digest:
            return data

        if "text_sha256" in old:
            read = text
            if old["text_sha256"] != text.text_digest:  # It may have trained on what is now left out.
                read = corpus.unscreened(settings.data, encoder(), settings.text_field) or text
            same = [old["text_sha256"], old["tokenizer_sha256"]] == [
                read.text_digest,
                data.record["tokenizer_sha256"],
            ]
        else:
            field = stored["settings"]["text_field"]
            # On every rank, so that all show signs of life. Naming another field makes it other data.
            then = format_1.read(settings.data, field, source.config, tokenizer, folder)
            same = all(
                ranks.gather(bool(then and then.digest == old["sha256"] and text.fields <= then.fields))
            )
        return dataclasses.replace(data, corrects=old["sha256"] if same else None)

    @property
    def record(self) -> dict[str, Any]:
        """The `corpus` of run.json."""
        return {
            "tokens": self.corpus.tokens.size,
            "documents": self.corpus.starts.size,
            "sha256": self.corpus.digest,
            "text_sha256": self.corpus.text_digest,
            "tokenizer_sha256": self.tokenizer and self.tokenizer.digest,
            "held_out": self.split,
        }
