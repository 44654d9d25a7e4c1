import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "torch_transformer.py"


def test_the_transformer_gets_the_losses_of_its_twin(torch, device):
    ours, twin = zip(*runpy.run_path(str(EXAMPLE))["main"](device), strict=True)
    assert ours == pytest.approx(twin, rel=1e-4 if device == "cpu" else 5e-3)  # A GPU computes in bf16.
    assert ours[-1] < ours[0] - 1
