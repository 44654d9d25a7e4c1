"""Runs `shunter train` as a user does. It needs the whole GPU, so the calling process must not hold it."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any


def train(flags: str, cache: str | None = None) -> tuple[str, list[dict[str, Any]]]:
    """Returns what it printed, and each step's metrics. `cache` is a folder to use as its only cache."""
    environment = dict(os.environ)
    if cache is not None:
        environment = {name: value for name, value in environment.items() if "COMPILATION_CACHE" not in name}
        environment["SHUNTER_CACHE_DIR"] = cache
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "shunter", "train", "--save-every=0", "--eval-every=0"]
        command += [*flags.split(), "--out", out]
        printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True)
        lines = Path(out, "metrics.jsonl").read_text().splitlines()
    return printed.stdout, [json.loads(line) for line in lines]
