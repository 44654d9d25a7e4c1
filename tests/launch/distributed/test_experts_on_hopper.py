"""`expert=2` on two NCCL ranks that share one GPU, which runs the real ragged all-to-all."""

import sys

import numpy as np
import pytest

from tests.support.processes import Program, launch, write_script
from tests.support.runs import column

pytestmark = pytest.mark.gpu

# With a router of zeros that never learns, every token picks the first two experts. One rank has them both,
# so the other receives nothing.
TRAIN_EACH_WAY = """
    from shunter.launch.cli import main as cli
    from shunter.launch.train import blocks
    from shunter.layers.models import mixture

    def train(name, *more, mesh=sys.argv[1]):
        options = ["--steps=6", "--batch=4", "--seq=512", "--lr=3e-3", "--eval-every=0", "--save-every=0"]
        try:
            cli.main(["train", "--model=tiny-moe", *options, *more, f"--mesh={mesh}", f"--out={name}-{mesh}"])
        except SystemExit as request:
            assert not request.code

    train("f32", "--precision=f32")
    train("bf16", "--precision=bf16", "--implementation=experts=cutlass")
    route = mixture.route
    mixture.route = lambda x, kernel, *rest, **options: route(x, 0 * kernel, *rest, **options)
    blocks._call.clear_cache()  # It holds the trace of a block with the real router.
    train("skewed", "--precision=bf16", "--implementation=experts=cutlass")
"""
# bf16 rounds by 2**-8, and each split sums in another order.
TOLERANCES = {"f32": (1e-4, 1e-3), "bf16": (2**-8, 2**-6), "skewed": (2**-8, 2**-6)}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    script = write_script(folder, TRAIN_EACH_WAY)
    one = Program(folder, [sys.executable, script, "data=1"])
    two = launch(folder, "-n", 2, "--share-gpus", script, "expert=2")
    yield folder, (one, two)
    one.process.kill()
    two.process.kill()


@pytest.mark.parametrize("way", TOLERANCES)
def test_two_ranks_with_half_of_the_experts_each_match_one(jobs, way):
    folder, programs = jobs
    for program in programs:
        program.wait_for_output("finished at step 6", times=list(TOLERANCES).index(way) + 1)
    one, two = (
        {
            name: np.array(column(folder / f"{way}-{mesh}", name))
            for name in ("loss", "grad_norm", "busiest_expert")
        }
        for mesh in ("data=1", "expert=2")
    )
    print(way, {name: np.abs(two[name] / one[name] - 1).max() for name in one})
    assert one["loss"][-1] < one["loss"][0] - 0.5
    assert (two["busiest_expert"] == 0.5).all() == (way == "skewed")
    np.testing.assert_allclose(two["loss"], one["loss"], rtol=TOLERANCES[way][0])
    np.testing.assert_allclose(two["grad_norm"][:3], one["grad_norm"][:3], rtol=TOLERANCES[way][1])
