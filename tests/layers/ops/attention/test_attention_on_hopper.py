"""The Mosaic GPU and cuDNN backends, on a card."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest

import shunter
from shunter import ops
from tests.layers.ops.attention.cases import (
    CASES,
    CAUSAL,
    Case,
    assert_documents_are_independent,
    documents,
    errors_with_one_large_weight,
    random_case,
    stock,
)
from tests.numerics import assert_200_runs_are_bit_equal, assert_as_accurate, normal, with_gradients

pytestmark = pytest.mark.gpu

# The first two have odd lengths, whose gradient JAX's cuDNN attention refuses.
NOT_IN_CUDNN = {
    "causal, size 128",
    "one query",
    "soft cap",
    "scores far above the cap",
    "the highest cap with no maximum",
    "dropout",
    "deterministic",
    "size 256",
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


def test_rows_with_one_large_weight_are_as_accurate_as_in_cudnn():
    ours, cudnn, plain = map(errors_with_one_large_weight, ("mosaic_gpu", "cudnn", "xla"))
    print(f"ours {ours}, cuDNN {cudnn}, plain JAX {plain}")
    assert (ours <= 1.2 * cudnn).all()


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


def test_float32_falls_back_and_says_why():
    arrays = dataclasses.replace(CASES["causal"], dtype=jnp.float32).arrays()
    with shunter.options(strict=True), pytest.raises(Exception, match="bfloat16 and float16, not float32"):
        jax.jit(functools.partial(ops.attention, is_causal=True))(*arrays)
