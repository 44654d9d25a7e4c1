"""The time from typing `shunter train` to the first step of llama-1b, against `--stock`."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from benchmarks.harness import Row

_COMMAND = "train --model llama-1b --batch 4 --seq 4096 --no-pack --steps 1 --save-every 0 --eval-every 0"


def _seconds(cache: str, *flags: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-u", "-m", "shunter", *_COMMAND.split(), "--out", out, *flags]
        start, environment = time.perf_counter(), os.environ | {"SHUNTER_CACHE_DIR": cache}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout is not None
            moments = [time.perf_counter() for line in process.stdout if line.startswith("first step")]
    if process.returncode or not moments:
        raise RuntimeError(f"`shunter {_COMMAND} {' '.join(flags)}` failed. Its error is above.")
    return moments[0] - start


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as of_stock, tempfile.TemporaryDirectory() as cache:
        stock = _seconds(of_stock, "--stock")
        for name, target in (("empty", 2.0), ("warm", 0.5)):
            label = f"Time to the first step, {name} compile cache"
            yield Row(label, _seconds(cache), stock, "stock, empty cache", "s", target=target, at_most=True)
