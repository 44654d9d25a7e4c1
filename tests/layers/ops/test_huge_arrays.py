"""Runs each op's huge_arrays.py, in one process apart from the workers.

JAX's pool never shrinks, so a few workers that had each run one of those tests would fill the GPU.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.gpu
def test_the_last_rows_of_over_2_to_the_31_elements(pytestconfig):
    files = sorted(Path(__file__).parent.glob("*/huge_arrays.py"))
    assert files
    ended = subprocess.run(
        [sys.executable, "-m", "pytest", "--gpu", "-q", *files],
        env={**os.environ, "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
