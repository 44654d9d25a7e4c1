"""What the trainer prints: lines, and progress as a bar on a terminal or as occasional lines in a log."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator

_SECONDS_BETWEEN_LINES = 10.0
_SECONDS_BETWEEN_FRAMES = 0.1


class Console:
    """Prints on standard output. The ranks after the first are given a `silent` one."""

    def __init__(self, silent: bool = False) -> None:
        self._silent = silent

    def say(self, line: str) -> None:
        if not self._silent:
            # A file's name need not be valid in the terminal's encoding.
            encoding = sys.stdout.encoding or "utf-8"
            try:
                print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)
            except BrokenPipeError:  # A run outlives whatever was reading its output.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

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
    from rich import progress

    columns = (*progress.Progress.get_default_columns(), progress.TextColumn("{task.fields[note]}"))
    with progress.Progress(*columns, auto_refresh=False, transient=True) as bar:
        task = bar.add_task(name, total=total, completed=done, note="")
        yield lambda done, note: bar.update(task, completed=done, note=note, refresh=True)
