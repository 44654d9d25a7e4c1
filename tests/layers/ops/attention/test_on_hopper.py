"""The Mosaic GPU and cuDNN backends, on a GPU."""

import functools

import jax
import jax.numpy as jnp
import pytest

import shunter
from shunter import ops
from tests.layers.ops.attention.cases import (
    CASES,
    CAUSAL,
    FLOAT32_SIZES,
    Case,
    assert_documents_are_independent,
    assert_float32_has_its_whole_range,
    documents,
    random_case,
    stock,
)
from tests.support.numerics import (
    assert_200_runs_are_bit_equal,
    assert_as_accurate,
    assert_close,
    normal,
    with_gradients,
)

pytestmark = pytest.mark.gpu

NOT_IN_CUDNN = {
    "one query",
    "soft cap",
    "scores far above the cap",
    "the highest cap with no maximum",
    "dropout",
    "deterministic",
    "size 160, dropout",
    *(name for name in CASES if "sinks" in name or "logsumexp" in name or "float32" in name),
    "size 256, soft cap",
}


@pytest.mark.parametrize("name", CASES)
def test_mosaic(name):
    CASES[name].assert_right("mosaic_gpu")


@pytest.mark.parametrize("name", [name for name in CASES if name not in NOT_IN_CUDNN])
def test_cudnn(name):
    CASES[name].assert_right("cudnn")


@pytest.mark.parametrize("seed", range(8))
def test_mosaic_with_random_options(seed):
    random_case(seed, 1500).assert_right("mosaic_gpu")


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(
    "options", [CAUSAL, {**CAUSAL, "segment_ids": documents(2048, 7, 2)}, {**CAUSAL, "soft_cap": 5.0}]
)
def test_mosaic_with_many_tasks_for_each_block(size, options):
    Case(2048, size, options, batch=2, heads=(24, 12)).assert_right("mosaic_gpu")


@pytest.mark.parametrize("implementation", ["mosaic_gpu", "cudnn"])
def test_documents_are_independent(implementation):
    assert_documents_are_independent(implementation, 1000)


@pytest.mark.parametrize(("size", "sharpness"), [(128, 64), (64, 16), (256, 256)])
def test_rows_with_one_large_weight_are_as_accurate_as_stock(size, sharpness):
    Case(1024, size, {**CAUSAL, "scale": sharpness * size**-0.5}, heads=(8, 4)).assert_right("mosaic_gpu")


@pytest.mark.parametrize("sizes", FLOAT32_SIZES)
def test_float32_has_its_whole_range(sizes):
    assert_float32_has_its_whole_range(*sizes)


@pytest.mark.parametrize("size", [64, 128])
def test_float32_is_as_accurate_as_stock_on_long_rows(size):
    Case(4096, size, heads=(4, 2), dtype=jnp.float32).assert_right("mosaic_gpu")


@pytest.mark.parametrize("size", [40, 128, 192])
def test_few_keys_for_many_queries(size):
    Case(4096, size, keys=77, heads=(4, 2)).assert_right("mosaic_gpu")


@pytest.mark.parametrize("shape", [(1, 2, 128, 128), (3, 2, 128, 128), (3, 1, 1, 128)])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.filterwarnings("ignore:attention falls back")
def test_a_bias_gets_its_gradient(shape, dtype):
    args = *Case(128, batch=3).arrays(), normal(5, shape, dtype)
    with jax.default_matmul_precision("highest"):
        exact = with_gradients(stock, *(x.astype(jnp.float32) for x in args))
    ours = with_gradients(ops.attention, *args)
    assert ours[1][3].dtype == dtype
    assert_as_accurate(ours, with_gradients(stock, *args), exact)


@pytest.mark.parametrize("lowest", [-1e9, float(jnp.finfo(jnp.bfloat16).min)])
def test_cudnn_with_a_bias_that_hides_whole_rows(lowest):
    real = jnp.arange(128) < 90
    arrays, bias = Case(128).arrays(), jnp.where(real[:, None] & real, 0, lowest).astype(jnp.bfloat16)
    out, (dq, _, dv) = with_gradients(
        functools.partial(ops.attention, bias=bias, implementation="cudnn"), *arrays
    )
    wanted, (wanted_dq, _, wanted_dv) = with_gradients(functools.partial(stock, bias=bias), *arrays)
    assert_close((out, dq, dv), (wanted, wanted_dq, wanted_dv), 1e-2)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("deterministic", [False, True])
def test_200_runs_are_bit_equal(size, deterministic):
    case = Case(2048, size, {**CAUSAL, "deterministic_gradient": deterministic}, batch=2, heads=(16, 8))
    arrays = case.arrays()

    @jax.jit
    def run(*arrays):
        out, pull_back = jax.vjp(case.function("mosaic_gpu"), *arrays)
        dq, dk, dv = pull_back(arrays[0])
        return (out, dq, dk, dv) if deterministic else (out, dk, dv)

    assert_200_runs_are_bit_equal(run, *arrays)


def test_float32_at_a_higher_precision_falls_back_and_says_why():
    attend, arrays = jax.jit(functools.partial(ops.attention, is_causal=True)), CASES["float32"].arrays()
    with shunter.options(strict=True):
        attend(*arrays)
        with jax.default_matmul_precision("highest"), pytest.raises(Exception, match="not at 'highest'"):
            attend(*arrays)
