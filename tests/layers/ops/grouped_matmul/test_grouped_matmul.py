"""`grouped_matmul` against `jax.lax.ragged_dot`, on any groups and any mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import shunter
from shunter import ops
from shunter.layers.ops.grouped_matmul import calls, reference
from tests.layers.fuse.fusing import assert_equal, counts
from tests.support.hopper import both_passes, cute_kernels, lower_for_hopper
from tests.support.numerics import (
    assert_200_runs_are_bit_equal,
    assert_as_accurate,
    assert_close,
    normal,
    with_gradients,
)

BF16 = jnp.bfloat16
SIZES = np.int32([[4, 4, 4, 4], [0, 16, 0, 0], [1, 0, 9, 2], [0, 0, 0, 0], [7, 0, 0, 9], [9, 9, 9, 0]])
X, KERNELS = normal(0, (16, 8)), normal(1, (4, 8, 6))


@functools.partial(jax.jit, static_argnums=0)
def with_sizes(fn, x, kernels, sizes):
    return with_gradients(lambda x, kernels: fn(x, kernels, sizes), x, kernels)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_groups_may_be_empty_or_all_or_leave_rows_over(sizes):
    found, wanted = (with_sizes(fn, X, KERNELS, sizes) for fn in (ops.grouped_matmul, jax.lax.ragged_dot))
    assert_close(found, wanted, 1e-6)


def test_a_nan_stays_in_its_group():
    out, (dx, d_kernels) = with_sizes(
        ops.grouped_matmul, X.at[np.array([0, 15])].set(np.nan), KERNELS, SIZES[2]
    )
    assert np.isfinite(out[1:]).all() and np.isfinite(dx).all() and np.isfinite(d_kernels[1:]).all()


IN_FP8 = functools.partial(ops.grouped_matmul, quantize="fp8")


def test_fp8_rounds_the_operands_and_ignores_rows_in_no_group():
    found = with_sizes(IN_FP8, X.at[15].set(np.nan), KERNELS, SIZES[2])
    exact = with_sizes(jax.lax.ragged_dot, X, KERNELS, SIZES[2])
    for x, y in zip(*map(jax.tree.leaves, (found, exact)), strict=True):
        assert 0.01 < np.linalg.norm(x - y) / np.linalg.norm(y) < 0.1


@pytest.mark.parametrize(
    "specs", [(P("data"), P("tensor")), (P("data", "tensor"), P(None, "tensor"))], ids=str
)
def test_each_device_works_on_its_rows_and_groups(specs):
    with jax.set_mesh(shunter.mesh(data=4, tensor=2)):
        x, kernels = jax.device_put((X, KERNELS), specs)
        found = with_sizes(ops.grouped_matmul, x, kernels, SIZES[2])
        report = shunter.explain(ops.grouped_matmul, x, kernels, SIZES[2])
    assert_close(found, with_sizes(jax.lax.ragged_dot, X, KERNELS, SIZES[2]), 1e-6)
    assert {row.kind for row in report.collectives} == {"all-reduce"}


def test_the_backend_for_tpus_takes_groups_that_begin_after_the_first_row():
    bounds = jnp.arange(4, 20), jnp.int32([7, 9, 9, 15]), jnp.int32([9, 9, 15, 18])
    assert_close(*(fn(X, KERNELS, *bounds) for fn in (reference.ragged_dot, reference.grouped_matmul)), 1e-6)


def test_the_fallback_does_not_work_on_rows_times_groups():
    shapes = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((4096, 64), (64, 64, 64)))
    lowered = jax.jit(ops.grouped_matmul).lower(*shapes, np.zeros(64, np.int32))
    assert lowered.compile().cost_analysis()["flops"] < 2.5 * (2 * 4096 * 64 * 64)


def test_fuse_takes_ragged_dot():
    def fn(x, kernels, sizes):
        return jnp.tanh(jax.lax.ragged_dot(x, kernels, sizes))

    assert counts(shunter.fuse(fn), X, KERNELS, SIZES[2]) == {"grouped_matmul": 1}
    assert_equal(fn, shunter.fuse(fn), X, KERNELS, SIZES[2])
    in_fp8 = shunter.fuse(jax.lax.ragged_dot, quantize="fp8")
    assert_close(*(with_sizes(fn, X, KERNELS, SIZES[2]) for fn in (in_fp8, IN_FP8)), 1e-6)


def test_fuse_keeps_a_wider_result_unless_it_is_rounded_at_once():
    wide = functools.partial(jax.lax.ragged_dot, preferred_element_type=jnp.float32)
    args = np.full((8, 16), 101, np.float16), np.full((1, 16, 8), 101, np.float16), np.int32([8])
    assert (jax.jit(shunter.fuse(wide))(*args) == 16 * 101 * 101).all()
    report = shunter.explain(shunter.fuse(lambda *args: wide(*args).astype(jnp.float16)), *args)
    assert report.kernels[0].shard_shapes[0] == "float16[8,16]"


@pytest.mark.parametrize(
    ("args", "message"), [((X, KERNELS.mT, SIZES[0]), "Transpose"), ((X, KERNELS, SIZES[0, :3]), "bincount")]
)
def test_wrong_shapes_are_named(args, message):
    with pytest.raises(ValueError, match=message):
        ops.grouped_matmul(*args)


@pytest.mark.slow
@pytest.mark.usefixtures("only_cutlass")
def test_both_passes_compile_for_hopper():
    args = X.astype(BF16), normal(1, (4, 8, 24), BF16), SIZES[2]
    assert len(cute_kernels(lower_for_hopper(both_passes(ops.grouped_matmul, 2), *args))) == 3


def one_by_one(x, kernels, sizes):
    """Plain matmuls, for sizes that are known."""
    *groups, rest = jnp.split(x, np.cumsum(sizes))
    products = [rows @ kernel for rows, kernel in zip(groups, kernels, strict=True)]
    return jnp.concatenate([*products, jnp.zeros((len(rest), kernels.shape[2]), x.dtype)])


@pytest.mark.gpu
@pytest.mark.usefixtures("cutlass_and_true_float32")
@pytest.mark.parametrize("seed", range(4))
def test_on_hopper_it_is_as_accurate_as_plain_matmuls(seed):
    rng = np.random.default_rng(seed)
    rows, groups, features = rng.integers(2, 6000), rng.integers(2, 9), 8 * rng.integers(1, 150, 2)
    dtype = (BF16, jnp.float16)[seed % 2]
    x, kernels = normal(0, (rows, features[0]), dtype), normal(1, (groups, *features), dtype, 0.05)
    uneven = rng.multinomial(rows, rng.dirichlet(np.full(groups + 1, 0.4)))[:-1]
    for sizes in (uneven, rows * (np.arange(groups) == 1), np.arange(groups) % 2):
        plain = functools.partial(one_by_one, sizes=sizes)
        exact = with_gradients(plain, x.astype(jnp.float32), kernels.astype(jnp.float32))
        ours = with_sizes(ops.grouped_matmul, x, kernels, np.int32(sizes))
        assert_as_accurate(ours, with_gradients(plain, x, kernels), exact)


@pytest.mark.gpu
@pytest.mark.usefixtures("only_cutlass")
def test_on_hopper_a_nan_stays_in_its_group_and_runs_repeat():
    x, kernels = normal(0, (20000, 512), BF16), normal(1, (4, 512, 768), BF16)
    run = functools.partial(with_sizes, ops.grouped_matmul, sizes=np.int32([7001, 1, 0, 12001]))
    out, (_, d_kernels) = run(x.at[np.array([7001, 19003])].set(np.nan), kernels)
    assert np.isnan(np.float32(out)).any(1).nonzero()[0].tolist() == [7001]
    assert np.isnan(np.float32(d_kernels)).any((1, 2)).tolist() == [False, True, False, False]
    assert_200_runs_are_bit_equal(run, x, kernels)


@pytest.mark.gpu
@pytest.mark.usefixtures("cutlass_and_true_float32")
@pytest.mark.parametrize("seed", range(2))
def test_on_hopper_fp8_is_as_accurate_as_its_rounding(seed):
    rng = np.random.default_rng(seed)
    rows, groups, features = rng.integers(2000, 6000), 7, 16 * rng.integers(4, 75, 2)
    x, kernels = normal(0, (rows, features[0]), (BF16, jnp.float16)[seed]), normal(1, (groups, *features))
    emulated = functools.partial(IN_FP8, implementation="xla")
    uneven = rng.multinomial(rows, rng.dirichlet(np.full(groups + 1, 0.4)))[:-1]
    for sizes in np.int32([uneven, rows * (np.arange(groups) == 1), np.arange(groups) % 2]):
        exact = with_gradients(functools.partial(one_by_one, sizes=sizes), x.astype(jnp.float32), kernels)
        assert_as_accurate(*(with_sizes(fn, x, kernels, sizes) for fn in (IN_FP8, emulated)), exact)


@pytest.mark.parametrize("sizes", [[128, 2048, 0, 1536, 1664], [0, 0], [4096, 4096]])
def test_every_group_is_in_one_of_the_two_launches_of_fp8s_weight_gradient(sizes):
    ends = jnp.cumsum(jnp.array(sizes))
    short, long = (
        table[: table[0, 3] // 6] for table in calls.short_and_long(6, ends - jnp.array(sizes), ends)
    )
    assert sorted(long[:, 0].tolist()) == [group for group, size in enumerate(sizes) if size > 1536]
    rows = sorted(row[:3] for row in short.tolist() + long.tolist())
    assert rows == [[group, ends[group] - size, ends[group]] for group, size in enumerate(sizes)]
