"""How the commands declare their flags. The help gives each default in words."""

from typing import Any

import typer


def option(metavar: str, text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False, **limits)


def switch(names: str, text: str) -> Any:
    return typer.Option(names, help=text, show_default=False)
