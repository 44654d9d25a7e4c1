"""`shunter train`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from shunter.launch.commands.flags import option, switch
from shunter.launch.train import config_file, run_record, settings
from shunter.launch.train.preemption import Preemption


def train(
    model: Annotated[
        str | None, option("NAME", "tiny (the default), llama-1b, llama-3b, llama-8b, a hub id or a folder.")
    ] = None,
    data: Annotated[
        list[str] | None,
        option("PATH", "Text, JSON Lines, Parquet or .npy: a file, a folder or a glob. May be repeated."),
    ] = None,
    text_field: Annotated[str | None, option("NAME", "The field that holds the text, if unusual.")] = None,
    steps: Annotated[int | None, option("N", "Optimizer steps in the whole run.")] = None,
    batch: Annotated[int | None, option("N", "Sequences in a step, over all devices.")] = None,
    seq: Annotated[int | None, option("N", "Tokens in a sequence.")] = None,
    accumulate: Annotated[int | None, option("N", "Run each batch in N parts, to save memory.")] = None,
    pack: Annotated[
        bool | None, switch("--pack/--no-pack", "--no-pack takes a row for one document.")
    ] = None,
    seed: Annotated[int | None, option("N", "Decides the first weights and the order of rows.")] = None,
    lr: Annotated[float | None, option("X", "The peak learning rate.")] = None,
    warmup: Annotated[int | None, option("N", "Warm-up steps; by default a tenth, up to 2000.")] = None,
    weight_decay: Annotated[float | None, option("X", "AdamW's, on matrices; by default 0.1.")] = None,
    clip: Annotated[float | None, option("X", "The largest gradient norm; by default 1. 0 is none.")] = None,
    mesh: Annotated[
        str | None, option("AXIS=N,...", "Sizes of data, fsdp, tensor and context; by default fsdp=-1.")
    ] = None,
    precision: Annotated[str | None, option("f32|bf16|fp8", "By default bf16, or f32 on a CPU.")] = None,
    offload: Annotated[str | None, option("optimizer,activations", "What to keep in host memory.")] = None,
    remat: Annotated[
        bool | None, switch("--remat/--no-remat", "Recompute each block, to save memory.")
    ] = None,
    stock: Annotated[bool | None, switch("--stock/--no-stock", "Train the same model in plain Flax.")] = None,
    implementation: Annotated[str | None, option("OP=BACKEND,...", "The backends that must serve.")] = None,
    out: Annotated[str | None, option("DIR", "The run folder. Give it again to resume.")] = None,
    save_every: Annotated[int | None, option("N", "Steps between checkpoints; 500. 0 saves nothing.")] = None,
    keep: Annotated[int | None, option("N", "Checkpoints to keep; by default 3.")] = None,
    eval_every: Annotated[
        int | None, option("N", "Steps between held-out losses; by default only the last. 0 is never.")
    ] = None,
    config: Annotated[Path | None, option("FILE.toml", "These options as keys. Flags win over it.")] = None,
) -> None:
    """Train a Llama-style model, on Python's own help text unless --data is given."""
    given = {name: value for name, value in locals().items() if value is not None and name != "config"}
    parsers: dict[str, Any] = {
        "data": tuple,
        "mesh": settings.parse_mesh,
        "offload": settings.parse_list,
        "implementation": settings.parse_implementation,
    }
    given = {name: parsers[name](value) if name in parsers else value for name, value in given.items()}
    chosen = run_record.settings_for((config_file.read(config) if config else {}) | given)

    with Preemption() as preemption:
        from shunter.launch.train import job

        status = job.run(chosen, preemption)
    sys.exit(status)
