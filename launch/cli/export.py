"""`shunter export`."""

from pathlib import Path
from typing import Annotated

import typer


def export(
    run_dir: Annotated[Path, typer.Argument(help="The --out folder of `shunter train`.")],
    out_dir: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    step: Annotated[
        int | None, typer.Option(metavar="N", help="The checkpoint; by default the newest good one.")
    ] = None,
) -> None:
    """Write a run's weights as a Hugging Face model folder."""
    import jax

    # The weights only pass through, and the GPUs may be busy with the run itself.
    jax.config.update("jax_platforms", "cpu")

    from shunter.launch.train.export import export_run

    print(f"Wrote step {export_run(run_dir, out_dir, step)} of {run_dir} to {out_dir}.")
