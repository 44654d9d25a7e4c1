"""Two NCCL ranks that share one GPU: the path of a real multi-GPU job, though not its speed."""

import json
import sys

import numpy as np
import pytest

from tests.support.processes import Program, launch, write_script

pytestmark = pytest.mark.gpu

KERNELS = {
    "attention": "mosaic_gpu",
    "gated_mlp": "cutlass",
    "linear_cross_entropy": "cutlass",
    "rms_norm": "cutlass",
    "rotary": "cutlass",
}
MESHES = ["tensor=2", "fsdp=2", "context=2"]
# One process trains on each mesh in turn, and so loads the compilers once.
TRAIN_ON_EACH = f"""
    from shunter.launch.cli import main as cli
    for mesh in sys.argv[1:]:
        options = ["--steps=10", "--batch=4", "--seq=512", "--lr=3e-3", "--eval-every=0", "--save-every=0"]
        kernels = "{",".join(f"{op}={backend}" for op, backend in KERNELS.items())}"
        try:
            cli.main(["train", *options, "--implementation", kernels, "--mesh", mesh, "--out", mesh])
        except SystemExit as request:
            assert not request.code
"""


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    script = write_script(folder, TRAIN_ON_EACH)
    one = Program(folder, [sys.executable, script, "data=1"])
    two = launch(folder, "-n", 2, "--share-gpus", script, *MESHES)
    yield folder, one, two
    one.process.kill()
    two.process.kill()


def trained(folder, program, number):
    """The metrics of that one of the program's runs."""
    program.wait_for_output("finished at step 10", times=number + 1)
    kernels = [line for line in program.out.splitlines() if "kernels:" in line][number]
    assert all(f"{op}={backend}" in kernels for op, backend in KERNELS.items()), kernels
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return {name: np.array([row[name] for row in rows]) for name in ("loss", "grad_norm")}


@pytest.mark.parametrize("mesh", MESHES)
def test_two_ranks_on_our_kernels_match_one(jobs, mesh):
    folder, alone, launcher = jobs
    one, two = trained(folder / "data=1", alone, 0), trained(folder / mesh, launcher, MESHES.index(mesh))
    print(mesh, {name: np.abs(two[name] / one[name] - 1).max() for name in one})
    assert one["loss"][-1] < one["loss"][0] - 1
    # The activations are bf16, which rounds by 2**-8, and each split sums them in another order.
    np.testing.assert_allclose(two["loss"], one["loss"], rtol=2**-8)
    np.testing.assert_allclose(two["grad_norm"][:3], one["grad_norm"][:3], rtol=2**-6)
