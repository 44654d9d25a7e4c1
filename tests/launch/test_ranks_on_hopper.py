"""Two NCCL ranks that share one card: the path of a real multi-GPU job, though not its speed."""

import json
import sys

import numpy as np
import pytest

from tests.launch.processes import Program, launch

pytestmark = pytest.mark.gpu

KERNELS = {
    "attention": "mosaic_gpu",
    "gated_mlp": "cutlass",
    "linear_cross_entropy": "cutlass",
    "rms_norm": "cutlass",
    "rotary": "cutlass",
}
TRAIN = [
    *("-m", "shunter", "train", "--steps", 10, "--batch", 4, "--seq", 512, "--eval-every", 0, "--out", "run"),
    *("--implementation", ",".join(f"{op}={backend}" for op, backend in KERNELS.items())),
]


def trained(folder, program):
    (kernels,) = [line for line in program.succeeds().out.splitlines() if "kernels:" in line]
    assert all(f"{op}={backend}" in kernels for op, backend in KERNELS.items()), kernels
    rows = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    return {name: np.array([row[name] for row in rows]) for name in ("loss", "grad_norm")}


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-rank")
    return folder, Program(folder, [sys.executable, *TRAIN])


@pytest.mark.parametrize("mesh", ["context=2", "tensor=2", "fsdp=2"])
def test_two_ranks_on_our_kernels_match_one(tmp_path, one_rank, mesh):
    two = trained(tmp_path, launch(tmp_path, "-n", 2, "--share-gpus", *TRAIN, "--mesh", mesh))
    one = trained(*one_rank)
    print(mesh, {name: np.abs(two[name] / one[name] - 1).max() for name in one})
    assert one["loss"][-1] < one["loss"][0] - 1
    # The activations are bf16, which rounds by 2**-8, and each split sums them in another order.
    np.testing.assert_allclose(two["loss"], one["loss"], rtol=2**-8)
    np.testing.assert_allclose(two["grad_norm"][:3], one["grad_norm"][:3], rtol=2**-6)
