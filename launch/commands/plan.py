"""`shunter plan`."""

import contextlib
import dataclasses
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, Any

from shunter.launch.commands.flags import option, switch
from shunter.launch.errors import as_usage_errors
from shunter.launch.train import settings


def plan(
    model: Annotated[str, option("NAME", "tiny, llama-1b, llama-3b, llama-8b, a hub id or a folder.")],
    target: Annotated[str, option("CHIPxN", "h100, h200, v5e, v5p or v6e, with a count as in h100x8.")],
    seq: Annotated[int | None, option("N", "Tokens in a sequence; by default the trainer's.")] = None,
    batch: Annotated[
        int | None, option("N", "Sequences in a step; by default the trainer's, or one for each device.")
    ] = None,
    precision: Annotated[str, option("f32|bf16|fp8", "By default bf16.")] = "bf16",
    mesh: Annotated[str | None, option("AXIS=N,...", "Try only this mesh.")] = None,
    accumulate: Annotated[int | None, option("N", "Try only this many parts.")] = None,
    remat: Annotated[bool | None, switch("--remat/--no-remat", "Try only with, or without.")] = None,
    offload: Annotated[str | None, option("LIST", "Try only this offload; '' is none.")] = None,
    compiles: Annotated[
        int | None,
        option("N", "Layouts to compile; by default 3, or what 4 minutes allow.", "--compile", min=0),
    ] = None,
    as_json: Annotated[bool, switch("--json", "Print JSON.")] = False,
) -> None:
    """Find the layouts of a model that fit hardware you need not have, and estimate their speed."""
    given: dict[str, Any] = {
        "mesh": None if mesh is None else settings.parse_mesh(mesh),
        "accumulate": accumulate,
        "remat": remat,
        "offload": None if offload is None else settings.parse_list(offload),
    }
    fixed = {name: value for name, value in given.items() if value is not None}
    sizes = {name: value for name, value in {"seq": seq, "batch": batch}.items() if value is not None}
    base = settings.Settings.for_model(model, precision=precision, **sizes)

    # Cards that are present stay untouched, and XLA's remarks on layouts that do not fit stay unprinted.
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from shunter.launch.plan import layouts, presentation, search
    from shunter.launch.train.model_source import ModelSource
    from shunter.runtime.explain.targets import Target

    compiles, patience = (3, 240.0) if compiles is None else (compiles, math.inf)
    with as_usage_errors():
        where = Target.parse(target)
        count = len(where.devices()) if compiles else where.count or 1
    if batch is None:
        base = dataclasses.replace(base, batch=base.batch + -base.batch % (count * max(accumulate or 1, 1)))
    dataclasses.replace(base, **fixed)  # Checks them as the trainer would.
    source = ModelSource.find(model)

    with _progress(compiles) as begin:
        found = search.plan(
            source,
            base,
            where,
            fixed,
            compiles=compiles,
            patience=patience,
            announce=lambda each: begin(layouts.flags(each)),
        )
    print(json.dumps(presentation.as_dict(found), indent=2) if as_json else presentation.as_text(found))
    sys.exit(0 if found.best else 1)


@contextlib.contextmanager
def _progress(expected: int) -> Iterator[Callable[[list[str]], None]]:
    """A bar on a terminal, and a line for each layout in a log. Both go to standard error."""
    from rich import console, progress

    columns = progress.BarColumn(20), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    errors = console.Console(stderr=True)
    with progress.Progress(
        *columns, "{task.description}", console=errors, transient=True, disable=not errors.is_terminal
    ) as bar:
        task, begun = bar.add_task("estimating", total=expected), 0

        def begin(flags: list[str]) -> None:
            nonlocal begun
            text, total = " ".join(["compiling", *flags]), max(expected, begun + 1)
            bar.update(task, completed=begun, total=total, description=text)
            begun += 1
            if not errors.is_terminal:
                print(f"[{begun}/{total}] {text}", file=sys.stderr, flush=True)

        yield begin
