"""`shunter export`."""

from pathlib import Path
from typing import Annotated

import typer

from shunter.launch.cli.flags import option
from shunter.launch.train.option_kinds import require_known

_DTYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}


def export(
    run_dir: Annotated[Path, typer.Argument(help="The --out folder of `shunter train`.")],
    out_dir: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    step: Annotated[
        int | None, typer.Option(metavar="N", help="The checkpoint; by default the newest good one.")
    ] = None,
    dtype: Annotated[
        str, typer.Option(metavar="|".join(_DTYPES), help="What the weights are stored as.")
    ] = "f32",
    adapter: Annotated[
        bool, option(None, "Write LoRA's adapters for PEFT, and do not merge them.", "--adapter")
    ] = False,
    base: Annotated[str | None, option("MODEL", "Where a LoRA run's model is, if it has moved.")] = None,
) -> None:
    """Write a run's weights as a Hugging Face model folder."""
    require_known("--dtype", [dtype], list(_DTYPES))

    import jax

    # The weights only pass through, and the GPUs may be busy with the run itself.
    jax.config.update("jax_platforms", "cpu")

    from shunter.launch.train.export import export_run

    step = export_run(run_dir, out_dir, step, _DTYPES[dtype], adapter=adapter, base=base)
    print(f"Wrote step {step} of {run_dir} to {out_dir}.")
