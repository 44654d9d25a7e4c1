"""The trainer on a Hopper GPU."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shunter
from shunter.launch.train.model_source import ModelSource
from shunter.layers.ops.linear_cross_entropy import exponentials
from shunter.layers.ops.linear_cross_entropy.objective import Objective
from tests.support.runs import column, rows, train, write_pairs

pytestmark = pytest.mark.gpu

# More words than there are bytes, so that the loss is large enough for its fused kernels.
MODEL = ModelSource(
    "small",
    shunter.LlamaConfig(
        vocab_size=1024, features=256, layers=2, heads=4, kv_heads=2, head_dim=64, hidden_features=1024
    ),
)
ON_REAL_TEXT = {
    "source": MODEL,
    "data": (),
    "steps": 300,
    "batch": 16,
    "seq": 256,
    "lr": 1e-3,
    "eval_every": None,
}
OUR_KERNELS = {"attention": "mosaic_gpu", "rms_norm": "cutlass"}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock") / "run"
    assert train(folder, stock=True, **ON_REAL_TEXT) == 0
    return folder


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.01), ("fp8", 0.02)])
def test_after_300_steps_the_held_out_loss_is_stocks(tmp_path, stock, precision, tolerance):
    assert exponentials.serves(Objective(1024), 16 * 256, jax.ShapeDtypeStruct((1024, 256), jnp.bfloat16))
    folder = tmp_path / "run"
    assert train(folder, precision=precision, implementation=OUR_KERNELS, **ON_REAL_TEXT) == 0
    np.testing.assert_allclose(column(folder)[:10], column(stock)[:10], rtol=0.01)
    ours, theirs = (rows(run)[-1]["held_out_loss"] for run in (folder, stock))
    assert theirs < 2.0
    assert ours == pytest.approx(theirs, rel=tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.01), ("fp8", 0.03)])
def test_lora_on_examples_follows_stock(tmp_path, precision, tolerance):
    pairs = write_pairs(tmp_path / "pairs.jsonl", 20000)
    given = ON_REAL_TEXT | {"data": (pairs,), "lora": 16, "steps": 40, "eval_every": 40}
    kernels = OUR_KERNELS | {"gated_mlp": "cutlass", "linear_cross_entropy": "cutlass"}
    assert train(tmp_path / "stock", stock=True, **given) == 0
    assert train(tmp_path / "ours", precision=precision, implementation=kernels, **given) == 0
    ours, theirs = (
        [*column(run), rows(run)[-1]["held_out_loss"]] for run in (tmp_path / "ours", tmp_path / "stock")
    )
    assert theirs[-1] < theirs[0] - 0.5
    np.testing.assert_allclose(ours, theirs, rtol=tolerance)


def test_an_offloaded_run_is_saved_while_it_steps_on_and_resumes_without_offload(tmp_path):
    short = ON_REAL_TEXT | {"steps": 12, "save_every": 6, "eval_every": 0}
    assert train(tmp_path / "run", offload=("optimizer",), **short) == 0
    expected = column(tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints/00000012")
    assert train(tmp_path / "run", **short) == 0
    np.testing.assert_allclose(column(tmp_path / "run"), expected, rtol=1e-3)


def test_state_in_pinned_memory_is_restored_without_passing_through_the_gpu(tmp_path):
    device = jax.devices()[0]
    pinned = jax.sharding.SingleDeviceSharding(device, memory_kind="pinned_host")
    values = np.arange(1 << 24, dtype=np.int32)
    with shunter.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, jax.device_put(values, pinned))
        checkpoints.wait()
        before = device.memory_stats()["num_allocs"]
        _, restored = checkpoints.restore(jax.ShapeDtypeStruct(values.shape, jnp.int32, sharding=pinned))
        assert device.memory_stats()["num_allocs"] == before
    assert restored.sharding == pinned
    np.testing.assert_array_equal(restored, values)
