"""What the trainer prints: lines, and progress as a bar on a terminal or as occasional lines in a log."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

_SECONDS_BETWEEN_LINES = 10.0
_SECONDS_BETWEEN_FRAMES = 0.1


class _Expendable:
    """A stream that a run outlives: once its terminal, reader or disk fails, it leads to the null device."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        self._attempt(self._stream.write, text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., Any], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError:
            with open(os.devnull, "w") as null:
                os.dup2(null.fileno(), self._stream.fileno())


class Console:
    """Prints on standard output. The ranks after the first are given a `silent` one."""

    def __init__(self, silent: bool = False) -> None:
        self._silent = silent

    def say(self, line: str) -> None:
        if not self._silent:
            # A file's name need not be valid in the terminal's encoding.
            encoding = sys.stdout.encoding or "utf-8"
            printable = line.encode(encoding, "backslashreplace").decode(encoding)
            print(printable, file=_Expendable(sys.stdout), flush=True)
        # A warning that is stuck in the buffer would turn the exit status into 120.
        if sys.stderr:
            _Expendable(sys.stderr).flush()

    @contextlib.contextmanager
    def bar(self, name: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
        """Gives `show(done, note="")`, which is cheap enough to call for each item."""
        with contextlib.ExitStack() as stack:
            if sys.stdout.isatty() and not self._silent:
                draw, pause = stack.enter_context(_drawn(name, total, done)), _SECONDS_BETWEEN_FRAMES
            else:

                def draw(done: int, note: str) -> None:
                    self.say(f"{name}: {done / max(total, 1):4.0%}  {note}".rstrip())

                pause = _SECONDS_BETWEEN_LINES
            due = time.monotonic() + pause

            def show(done: int, note: str = "") -> None:
                nonlocal due
                if time.monotonic() >= due:
                    due = time.monotonic() + pause
                    draw(done, note)

            yield show


@contextlib.contextmanager
def _drawn(name: str, total: int, done: int) -> Iterator[Callable[[int, str], None]]:
    from rich import console, progress

    columns = (*progress.Progress.get_default_columns(), progress.TextColumn("{task.fields[note]}"))
    stream: Any = _Expendable(sys.stdout)
    screen = console.Console(file=stream)
    with progress.Progress(*columns, console=screen, auto_refresh=False, transient=True) as bar:
        task = bar.add_task(name, total=total, completed=done, note="")
        yield lambda done, note: bar.update(task, completed=done, note=note, refresh=True)
