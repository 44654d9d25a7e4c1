"""What the commands print: lines, and progress as a bar on a terminal or as occasional lines in a log."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, TextIO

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
    """Prints on standard output or error. The ranks after the first are given a `silent` one."""

    def __init__(self, silent: bool = False, stream: Literal["stdout", "stderr"] = "stdout") -> None:
        self._silent, self._stream_name = silent, stream

    @property
    def _stream(self) -> Any:
        # Looked up each time: while a bar is drawn, `rich` has its own in `sys`, which prints above the bar.
        return _Expendable(getattr(sys, self._stream_name))

    def say(self, line: str) -> None:
        if not self._silent:
            # A file's name need not be valid in the terminal's encoding.
            encoding = self._stream.encoding or "utf-8"
            print(line.encode(encoding, "backslashreplace").decode(encoding), file=self._stream, flush=True)
        # A warning that is stuck in the buffer would turn the exit status into 120.
        if sys.stderr:
            _Expendable(sys.stderr).flush()

    @contextlib.contextmanager
    def bar(
        self, name: str, total: int, done: int = 0, *, throttled: bool = True
    ) -> Iterator[Callable[..., None]]:
        """Gives `show(done, note="")`. If `throttled`, most calls do nothing, so each item may make one."""
        with contextlib.ExitStack() as stack:
            if self._stream.isatty() and not self._silent:
                draw = stack.enter_context(_drawn(self._stream, name, total, done))
                pause = _SECONDS_BETWEEN_FRAMES
            else:

                def draw(done: int, note: str) -> None:
                    self.say(f"{name}: {min(done / max(total, 1), 1):4.0%}  {note}".rstrip())

                pause = _SECONDS_BETWEEN_LINES
            due = time.monotonic() + pause

            def show(done: int, note: str = "") -> None:
                nonlocal due
                if time.monotonic() >= due or not throttled:
                    due = time.monotonic() + pause
                    draw(done, note)

            yield show


@contextlib.contextmanager
def _drawn(stream: Any, name: str, total: int, done: int) -> Iterator[Callable[[int, str], None]]:
    from rich import console, progress

    notes = progress.TextColumn("{task.fields[note]}", markup=False)
    columns, screen = (*progress.Progress.get_default_columns(), notes), console.Console(file=stream)
    with progress.Progress(*columns, console=screen, auto_refresh=False, transient=True) as bar:
        task = bar.add_task(name, total=total, completed=done, note="")
        yield lambda done, note: bar.update(task, completed=done, note=note, refresh=True)
