"""The time from typing `shunter train` to the end of its first step, at the reference step's shape.

Each run is a process of its own that needs the whole card, so this one must not hold it.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.harness import Row

_FLAGS = "--model llama-1b --batch 4 --seq 4096 --no-pack --steps 1 --save-every 0 --eval-every 0"


def _first_step(flags: str, cache: str) -> tuple[float, float]:
    """Returns its seconds and its loss."""
    environment = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "shunter", "train", *flags.split(), "--out", out]
        environment |= {"SHUNTER_CACHE_DIR": cache, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        printed = subprocess.run(
            command, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout
    ((seconds, loss),) = re.findall(r"first step after (\S+) s: loss (\S+)", printed)
    return float(seconds), float(loss)


def run(flags: str = _FLAGS) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        stock, expected = _first_step(f"{flags} --stock", cache)
    with tempfile.TemporaryDirectory() as cache:
        for name, target in (("an empty", 2.0), ("a warm", 0.5)):
            ours, loss = _first_step(flags, cache)
            if not abs(loss - expected) <= 0.01 * expected:
                raise AssertionError(f"The first loss is {loss}, and stock's is {expected}.")
            yield Row(
                f"Time to the first step, with {name} compile cache", ours, stock, "stock, with an empty one",
                unit="s", target=target, at_most=True,
            )  # fmt: skip
