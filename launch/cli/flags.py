"""How the commands declare their flags. The help gives each default in words."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from shunter.launch.train.settings import OPTIONS, flag

type Command = Callable[..., None]


def option(metavar: str | None, text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False, **limits)


def trainer_flags(*names: str, **reworded: str) -> Callable[[Command], Command]:
    """Gives a command the flags of these trainer options. A keyword gives one with a help text of its own.

    The command's first argument is then a dict of those that the user gave, as `Settings` takes them.
    """
    texts = {name: OPTIONS[name].help for name in names} | reworded

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(**arguments: Any) -> None:
            given = {}
            for name in texts:
                if (value := arguments.pop(name)) is not None:
                    given[name] = OPTIONS[name].kind.read(value, flag(name))
            command(given, **arguments)

        _, *own = inspect.signature(command).parameters.values()
        parameters = [*(_parameter(name, text) for name, text in texts.items()), *own]
        required_first = sorted(parameters, key=lambda parameter: parameter.default is not parameter.empty)
        with_flags.__signature__ = inspect.Signature(required_first)  # type: ignore[attr-defined]
        return with_flags

    return decorate


def _parameter(name: str, text: str) -> inspect.Parameter:
    kind = OPTIONS[name].kind
    annotation: Any = Annotated[kind.flag_type | None, option(kind.metavar, text)]
    return inspect.Parameter(
        name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=annotation
    )
