"""`llama-8b` with every parameter trained and no flag for memory. Needs 80 GB on the GPU, 128 on the host."""

import os
import re
import subprocess
from collections.abc import Iterator

from benchmarks.harness import Row
from benchmarks.trainer_runs import train
from shunter.launch.train.memory import SHARE_OF_A_GPU
from shunter.runtime.hardware import CHIPS

_FLAGS = "--model llama-8b --batch 32 --seq 4096 --no-pack"
_LEAST_TOKENS_A_SECOND = {"bf16": 10_500.0, "fp8": 14_000.0}


def _hold_to_80_gb() -> None:
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    total = int(subprocess.check_output(query).split()[0]) << 20
    os.environ["XLA_CLIENT_MEM_FRACTION"] = str(SHARE_OF_A_GPU * min(CHIPS["h100"].memory_bytes / total, 1))


def measure(flags: str, precision: str) -> Row:
    # The first two steps of a long run's warm-up: at the full rate, Adam's first step overshoots.
    printed, (first, second) = train(f"{flags} --precision {precision} --steps 2 --warmup 2000")
    losses = f"the loss goes from {first['loss']:.3f} to {second['loss']:.3f}"
    if not second["loss"] < first["loss"]:
        raise AssertionError(f"At {second['tokens_per_second']} tokens/s, {losses}, and should fall.")
    return Row(
        f"llama-8b, 131,072 tokens a step, {precision}", second["tokens_per_second"],
        _LEAST_TOKENS_A_SECOND[precision], "the target", unit="tokens/s", higher_is_better=True, target=1.0,
        note="; ".join([*re.findall(r"to fit: .*|first step after \S+ s", printed), losses]),
    )  # fmt: skip


def run() -> Iterator[Row]:
    _hold_to_80_gb()
    for precision in _LEAST_TOKENS_A_SECOND:
        yield measure(_FLAGS, precision)
