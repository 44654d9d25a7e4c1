"""The `shunter` program: the table of commands, and how their failures are printed."""

import importlib
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import shunter
from shunter.launch.distributed import heartbeat
from shunter.launch.errors import UsageError
from shunter.runtime.memory import pinned_pool

# Each is a function with typer's annotations, in the module of that name in this folder. `--help` imports
# all of these modules, so they import JAX, and whatever else is slow to load, inside their functions.
_COMMANDS = ("train", "data", "export", "plan", "launch", "tune", "doctor")


def _print_version(asked: bool) -> None:
    if asked:
        print("shunter", shunter.__version__)
        raise typer.Exit


def _application(arguments: Sequence[str]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
    )

    @app.callback()
    def program(
        version: Annotated[
            bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
        ] = False,
    ) -> None:
        """Fused kernels, placement and fast host callbacks for training Flax models on many devices."""

    for name in [arguments[0]] if arguments and arguments[0] in _COMMANDS else _COMMANDS:
        command = getattr(importlib.import_module(f"shunter.launch.cli.{name}"), name)
        # The flags that follow the script in `launch` are the script's.
        app.command(name, context_settings={"allow_interspersed_args": name != "launch"})(command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command and exits. A `UsageError` is printed as one line, and the exit status is 2."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments[:1] in (["train"], ["launch"]):
        pinned_pool.forget_widening()  # The trainer knows its state's size, and each rank chooses for itself.
    try:
        _application(arguments)(arguments, prog_name="shunter")
    except UsageError as error:
        print("shunter:", " ".join(str(error).splitlines()), file=sys.stderr)
        if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
            heartbeat.abandon(2)
        sys.exit(2)
