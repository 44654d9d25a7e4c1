"""The Mosaic GPU kernels in the interpreter, with its race detector on."""

import jax
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import shunter
from tests.layers.ops.attention.cases import CASES, Case, assert_documents_are_independent

QUICK = ("causal", "packed")


@pytest.fixture(autouse=True)
def interpreter_finds_no_race(capfd):
    detecting = plgpu.InterpretGPUParams(detect_races=True)
    with shunter.options(interpret=True), plgpu.force_gpu_interpret_mode(detecting):
        yield
    assert "RACE DETECTED" not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_is_as_accurate_as_stock(name):
    CASES[name].assert_right("mosaic_gpu")


@pytest.mark.slow
def test_documents_are_independent():
    assert_documents_are_independent("mosaic_gpu", 140)


def test_too_few_threads_are_refused_and_do_not_hang(monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", "2")
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    with pytest.raises(shunter.FallbackError, match="set PJRT_NPROC=8"):
        Case(24).assert_right("mosaic_gpu")
