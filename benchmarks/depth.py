"""The time to compile llama-1b's step for an H200 with 80 layers, against 16. Needs no GPU.

It needs the extras `gpu-compiler` and `cutlass`. On an H100, 80 layers would not fit.
"""

import dataclasses
import time
from collections.abc import Iterator

from benchmarks.harness import Row
from shunter.launch.plan import search
from shunter.launch.train.model_source import ModelSource
from shunter.launch.train.settings import Settings
from shunter.runtime.explain.targets import Target

PLATFORMS = ("cpu", "gpu")


def _seconds(layers: int) -> float:
    source = ModelSource.find("llama-1b")
    source = dataclasses.replace(source, config=dataclasses.replace(source.config, layers=layers))
    start = time.process_time()
    search.compiled(
        source, Settings.for_model("llama-1b", batch=1, seq=4096, precision="bf16"), Target("h200")
    )
    return time.process_time() - start


def run() -> Iterator[Row]:
    _seconds(1)  # Builds the kernels, which all depths share.
    shallow, deep = map(_seconds, (16, 80))
    yield Row("Processor time to compile 80 layers", deep, shallow, "16 layers", unit="s", at_most=True)
