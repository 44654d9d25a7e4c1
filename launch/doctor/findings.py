"""What a check reports, and how a check is run where its crash does no harm."""

import contextlib
import dataclasses
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from shunter.launch.distributed.protocol import readable
from shunter.launch.launcher.children import module_command

_SILENCE_SECONDS = 180.0


@dataclasses.dataclass(frozen=True)
class Finding:
    topic: str
    text: str
    fix: str = ""
    problem: bool = False  # With a fix and no problem, it is advice.


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]


def apart(check: str, *arguments: str, topic: str, fix: str) -> Iterator[Finding]:
    """Runs `check`, a "module:function" of this package. If its process fails, that is the last finding."""
    reading, writing = os.pipe()
    with tempfile.TemporaryFile() as output, open(reading, "rb", buffering=0) as pipe:
        process = subprocess.Popen(
            [*module_command(__name__), str(writing), check, *arguments],
            env={**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[writing],
        )
        os.close(writing)
        failure = f"the check hung for {_SILENCE_SECONDS:g} s"
        try:
            while readable([pipe], _SILENCE_SECONDS):
                if not (line := pipe.readline()):
                    status = process.wait()
                    output.seek(0)
                    how = f"crashed ({signal.strsignal(-status)})" if status < 0 else "failed"
                    said = output.read().decode(errors="replace").strip().rpartition("\n")[2]
                    failure = f"the check {how}: {said[:300]}"
                    break
                if (fields := json.loads(line)) is None:
                    return
                yield Finding(**fields)
        finally:
            process.kill()
            # A process that is stuck in a driver outlives SIGKILL.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
    yield Finding(topic, failure.removesuffix(": "), fix, problem=True)


def _serve(descriptor: str, check: str, *arguments: str) -> None:
    module, function = check.split(":")
    with open(int(descriptor), "w") as pipe:
        os.set_inheritable(pipe.fileno(), False)
        for finding in getattr(importlib.import_module(f"{__package__}.{module}"), function)(*arguments):
            print(json.dumps(dataclasses.asdict(finding)), file=pipe, flush=True)
        print(json.dumps(None), file=pipe, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
