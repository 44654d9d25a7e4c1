"""The first code in a rank's process: it wires the rank to its launcher, then runs the user's program.

The program runs inside this process so that the launcher hears of a failure when it happens, and not
after JAX's exit handler has waited for the other ranks.
"""

import builtins
import contextlib
import faulthandler
import importlib.util
import json
import os
import signal
import sys
import traceback
import types
from pathlib import Path
from typing import Any, TextIO

from shunter.launch.distributed import heartbeat
from shunter.launch.errors import UsageError

# Ignored by default, so it harms no rank that is still starting, and schedulers do not use it.
STACK_SIGNAL = signal.SIGURG

# How programs say that they stopped because they were asked to.
STOPPED_STATUSES = tuple(128 + number for number in heartbeat.STOP_SIGNALS)


def main() -> None:
    setup, command = json.loads(sys.argv[1]), sys.argv[2:]
    if setup["cores"]:
        os.sched_setaffinity(0, setup["cores"])
    heartbeat.connect(setup["channel"])
    traces = os.fdopen(setup["traces"], "w", errors="backslashreplace")
    os.set_inheritable(traces.fileno(), False)
    faulthandler.enable(traces)
    faulthandler.register(STACK_SIGNAL, traces)

    launched = os.getpid()
    status = _run(command, setup["is_module"], traces)
    # A child that the program forked leaves through here too.
    if status not in (0, *STOPPED_STATUSES) and os.getpid() == launched:
        heartbeat.abandon(status)
    sys.exit(status)


def _execute(target: str, is_module: bool) -> None:
    """As Python does. `runpy` would put `__main__` back before threads and exit handlers end."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if is_module:
        spec: Any = importlib.util.find_spec(target)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(target := f"{target}.__main__")
        if spec is None:
            raise ImportError(f"No module named {target}")
        vars(main).update(__spec__=spec, __package__=spec.parent, __loader__=spec.loader)
        sys.argv[0] = path = spec.origin
        code = spec.loader.get_code(target)
    else:
        path = os.path.abspath(target)
        code = compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
    vars(main).update(__file__=path, __builtins__=builtins)
    exec(code, vars(main))


def _run(command: list[str], is_module: bool, traces: TextIO) -> int:
    sys.argv = command
    if not sys.flags.safe_path:
        del sys.path[0]
    if not os.environ.get("PYTHONSAFEPATH"):
        sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(command[0])))
    try:
        _execute(command[0], is_module)
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return (request.code or 0) % 256
        print(request.code, file=sys.stderr)
        return 1
    except UsageError as error:
        print("shunter:", error, file=sys.stderr)
        return 2
    except BaseException as error:
        frames = error.__traceback__
        while frames and any(frames.tb_frame.f_globals is ours for ours in (globals(), vars(importlib.util))):
            frames = frames.tb_next
        if frames is None and isinstance(error, ImportError):
            print(f"shunter: {error}. Check the name after -m.", file=sys.stderr)
            return 2
        error.__traceback__ = frames
        with contextlib.suppress(OSError):
            print("".join(traceback.format_exception(error)), file=traces, flush=True)
        sys.excepthook(type(error), error, frames)
        return 1
    return 0


if __name__ == "__main__":
    main()
