"""The defaults that depend on the model's size and on the data."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from shunter.launch.data import packing
from shunter.launch.data.corpus import Corpus
from shunter.launch.errors import UsageError
from shunter.launch.train.recipe import Recipe
from shunter.launch.train.settings import Settings

# The rates in common use fall with a model's width: 1e-4 at 576 features, and 1e-5 to 2e-5 at 4096.
_RATE_TIMES_FEATURES = 0.064
_HIGHEST_RATE = 1e-4
_FOR_LORA = 10


def fitted(recipe: Recipe, corpora: Sequence[Corpus], stored: dict[str, Any] | None) -> Settings:
    """Settles `recipe.open_settings`. The first corpus is trained on, and a `stored` run has settled them."""
    settings, config = recipe.settings, recipe.source.config
    if stored is not None:
        return dataclasses.replace(
            settings, **{name: stored["settings"][name] for name in recipe.open_settings}
        )
    if "lr" in recipe.open_settings and recipe.source.pretrained:
        rate = min(float(f"{_RATE_TIMES_FEATURES / config.features:.0e}"), _HIGHEST_RATE)
        settings = dataclasses.replace(settings, lr=rate * (_FOR_LORA if settings.lora else 1))
    examples = [corpus for corpus in corpora if corpus.has_examples]
    if "seq" in recipe.open_settings and examples:
        worst = max(examples, key=lambda corpus: corpus.lengths.max())
        if (longest := int(worst.lengths.max())) > config.max_length:
            raise UsageError(
                f"{worst.longest}: it has {longest:,} tokens, and the model was made for "
                f"{config.max_length:,}. Shorten or remove such examples, or give --seq {longest} anyway."
            )
        seq = packing.fitting_seq(examples[0].lengths, longest, settings.pack)
        seq, pieces = seq if corpora[0].has_examples else max(seq, settings.seq), recipe.mesh.shape["context"]
        settings = dataclasses.replace(settings, seq=math.ceil(seq / pieces) * pieces)
    return settings
