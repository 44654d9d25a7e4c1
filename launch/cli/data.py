"""`shunter data`."""

import itertools
import json
from pathlib import Path
from typing import Annotated, Any

from shunter.launch.cli.flags import option, trainer_flags
from shunter.launch.console import Console
from shunter.launch.train import config_file
from shunter.launch.train.settings import Settings, left_open

_SHOWN = 3


@trainer_flags(
    *("model", "data", "text_field", "train_on", "chat_template", "eval_data", "eval_every"),
    *("epochs", "steps", "batch", "seq", "pack", "seed"),
)
def data(
    given: dict[str, Any],
    config: Annotated[Path | None, option("FILE.toml", "The trainer's options. Flags win over it.")] = None,
    show: Annotated[
        int | None, option("N", f"Examples to print; by default {_SHOWN}, or all with --json.", min=0)
    ] = None,
    as_json: Annotated[bool, option(None, "Print each example's tokens, and which count.", "--json")] = False,
) -> None:
    """Show what `shunter train` would train on, with the same flags."""
    given = config_file.under(given, config) | {"out": None, "mesh": {}}
    settings = Settings.for_model(**given)

    import jax

    jax.config.update("jax_platforms", "cpu")  # The GPUs may be busy.

    from shunter.launch.train import preview
    from shunter.launch.train.recipe import Recipe
    from shunter.launch.train.run_data import RunData

    console = Console(stream="stderr" if as_json else "stdout")
    recipe = Recipe.resolve(settings, devices=jax.devices()[:1], open_settings=left_open(given))
    loaded = RunData.load(recipe, console)
    for line in preview.summary(loaded):
        console.say(line)
    examples = itertools.islice(loaded.batches.examples(), _SHOWN if show is None and not as_json else show)
    for number, (tokens, counted) in enumerate(examples, 1):
        if as_json:
            print(json.dumps({"tokens": tokens.tolist(), "counted": counted.tolist()}))
        else:
            console.say(f"\n{preview.example(loaded, number, tokens, counted)}")
