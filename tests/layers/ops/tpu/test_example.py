"""The example of a user's own TPU kernel, in the interpreter."""

import runpy
from pathlib import Path

import pytest

import shunter

pytestmark = pytest.mark.usefixtures("small_tpu_and_no_race")


@pytest.mark.slow
def test_the_example(capfd):
    with shunter.options(strict=False):
        runpy.run_path(str(Path(__file__).parents[4] / "examples" / "kernel_tpu.py"), run_name="__main__")
    printed = capfd.readouterr().out
    assert "mosaic_tpu" in printed and "RACE DETECTED" not in printed
