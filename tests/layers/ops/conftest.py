import jax
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import shunter


@pytest.fixture
def cutlass_and_true_float32():
    with shunter.options(implementation="cutlass", strict=True), jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def interpreter_finds_no_race(capfd):
    detecting = plgpu.InterpretGPUParams(detect_races=True)
    with shunter.options(interpret=True), plgpu.force_gpu_interpret_mode(detecting):
        yield
    assert "RACE DETECTED" not in "".join(capfd.readouterr())
