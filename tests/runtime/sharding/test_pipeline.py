"""`shunter.pipeline`, against a loop over the stages."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import shunter
from shunter.runtime.sharding.pipeline import ticks


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def in_turn(stage_fn, stacked, x, **_):
    return jax.lax.scan(lambda x, params: (stage_fn(params, x), None), x, stacked)[0]


def value_and_gradients(run, kernels, shared, rows):
    def result(kernels, shared, rows):
        shift = 1 if shared is None else shared

        def stage(kernel, x):
            return x | {"h": jnp.tanh(x["h"] @ kernel + shift) * x["sign"] + x["h"]}

        return run(stage, kernels, {"h": rows, "sign": jnp.where(rows[:, :1] > 0, 1, -1)})["h"]

    out, pull_back = jax.vjp(result, kernels, shared, rows)
    return out, pull_back(jnp.cos(rows))


@pytest.mark.parametrize(
    "sizes, kind, rounds, microbatches, remat",
    [
        ({"pipeline": 4, "data": 2}, AxisType.Auto, None, 3, False),
        ({"pipeline": 4, "data": 2}, AxisType.Auto, 2, 6, True),
        ({"pipeline": 2, "data": 4}, AxisType.Explicit, 2, 3, False),
        (None, None, 4, 2, False),
    ],
)
def test_values_and_gradients_equal_a_loops(sizes, kind, rounds, microbatches, remat):
    arrays = normal(0, 8, 4, 4) / 3, None if kind == AxisType.Explicit else normal(1, 4), normal(2, 12, 4)
    expected = jax.jit(value_and_gradients, static_argnums=0)(in_turn, *arrays)

    def run(stage, kernels, x):
        return shunter.pipeline(stage, kernels, x, microbatches=microbatches, rounds=rounds, remat=remat)

    arrays = arrays[0].reshape(*[rounds, -1] if rounds else [-1], 4, 4), *arrays[1:]
    with jax.set_mesh(shunter.mesh(**sizes, axis_types=kind)) if sizes else contextlib.nullcontext():
        if sizes:
            arrays = jax.device_put(arrays, (P(*[None] * bool(rounds), "pipeline"), P(), P("data")))
        compiled = jax.jit(value_and_gradients, static_argnums=0).lower(run, *arrays).compile()
        found = compiled(*arrays)
    for actual, wanted in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(np.reshape(np.asarray(actual), wanted.shape), wanted, rtol=1e-4, atol=1e-4)
    if sizes:
        assert found[1][0].sharding.is_equivalent_to(arrays[0].sharding, arrays[0].ndim)
        assert {row.kind for row in shunter.explain(compiled).collectives} == {
            "all-reduce",
            "collective-permute",
        }


def test_what_a_stage_makes_of_the_bubble_reaches_no_gradient():
    """Each stage takes the root of a number that is negative unless the stages before it have run."""

    def loss(run, floors, scale, x):
        return run(lambda floor, x: scale * jnp.sqrt(x - floor) + x + 8, floors, x, microbatches=2).sum()

    arrays = jnp.arange(4.0) * 8, jnp.float32(0.5), jnp.arange(1.0, 5.0)
    gradients = jax.jit(jax.grad(loss, (1, 2, 3)), static_argnums=0)
    expected = gradients(in_turn, *arrays)
    with jax.set_mesh(shunter.mesh(pipeline=4, data=2)):
        found = gradients(shunter.pipeline, *arrays)
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, equal_nan=False)


def test_it_runs_eagerly_in_bfloat16_and_under_vmap_on_the_mesh_of_its_arrays():
    mesh = shunter.mesh(pipeline=2, data=4)
    factors = jax.device_put(jnp.array([2, 3], jnp.bfloat16), jax.NamedSharding(mesh, P("pipeline")))
    x = np.arange(8).reshape(2, 4).astype(jnp.bfloat16)
    found = jax.vmap(lambda x: shunter.pipeline(lambda a, x: a * x + 1, factors, x, microbatches=2))(x)
    np.testing.assert_array_equal(found, 6 * x + 4)

    def total(shift, x):
        return shunter.pipeline(lambda a, x: a * x + shift, factors, x, microbatches=2).sum()

    of_shift, of_x = jax.grad(total, (0, 1))(jnp.bfloat16(1), x[0])
    assert of_shift == 16 and (of_x == 6).all()


def test_a_bfloat16_gradient_is_summed_over_the_microbatches_in_float32():
    def total(factors):
        return shunter.pipeline(jnp.multiply, factors, jnp.ones(512, jnp.bfloat16), microbatches=512).sum()

    assert jax.grad(total)(jnp.ones(1, jnp.bfloat16)) == 512  # In bfloat16, 256 + 1 is 256.


def test_an_op_in_a_stage_runs_on_its_shard_of_the_other_axes():
    seen = set()
    double = shunter.kernel(lambda x: 2 * x, rule="... f -> ... f")
    double.register("own", lambda x: seen.add(x.shape) or 2 * x)
    with jax.set_mesh(shunter.mesh(pipeline=2, data=2, context=2)):
        run = jax.jit(lambda a, x: shunter.pipeline(lambda a, x: double(x) + a, a, x, microbatches=2))
        found = run(jnp.array([1.0, 2.0]), x := normal(0, 12, 10, 4))
    np.testing.assert_allclose(found, 4 * x + 4, rtol=1e-6, atol=1e-6)
    assert (3, 5, 4) in seen


@pytest.mark.parametrize("remat", [False, True])
def test_the_backward_pass_keeps_no_copy_of_the_weights_for_each_tick(remat):
    def loss(kernels, x):
        def stage(kernel, x):
            return jnp.tanh(x @ kernel.astype(x.dtype).T)

        return shunter.pipeline(stage, kernels, x, microbatches=16, rounds=2, remat=remat)

    kernels, x = (
        jax.ShapeDtypeStruct((2, 2, 256, 256), "float32"),
        jax.ShapeDtypeStruct((16, 256), "bfloat16"),
    )
    with jax.set_mesh(shunter.mesh(pipeline=2, data=4)):
        kept = jax.eval_shape(lambda *args: jax.vjp(loss, *args)[1], kernels, x)
    assert kernels.size <= sum(leaf.size for leaf in jax.tree.leaves(kept)) < 2.5 * kernels.size


def test_rounds_divide_the_bubble():
    assert [ticks(4, 8, rounds) / rounds - 8 for rounds in (1, 2, 4)] == [3, 1.5, 0.75]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"axis": "stage"}, "needs the mesh axis 'stage'"),
        ({"microbatches": 3}, "4 rows do not divide into 3 microbatches"),
        ({"microbatches": 0}, "microbatches is 0"),
        ({"rounds": 2}, r"must all be \[2, stages // 2, ...\]"),
        ({"stacked_params": np.ones(3)}, "3 stages do not divide over pipeline=2"),
        ({"stacked_params": [np.ones(2), np.ones(4)]}, r"begin with \[\[2\], \[4\]\]"),
        ({"x": (np.ones(4), 1.0)}, "must all have the rows first"),
        ({"stage_fn": lambda _, x: x[:, None]}, r"got float32\[2\] and returned float32\[2, 1\]"),
    ],
)
def test_what_does_not_fit_is_named(change, message):
    given = {"stage_fn": jnp.add, "stacked_params": np.ones(2), "x": np.ones(4), "microbatches": 2}
    with jax.set_mesh(shunter.mesh(pipeline=2, data=4)), pytest.raises(ValueError, match=message):
        shunter.pipeline(**given | change)


@pytest.mark.parametrize("sizes", [None, {"pipeline": 2, "data": 4}])
@pytest.mark.parametrize("inner, outer", [(0, 0), (1, 1), (2, 2), (2, 0), (0, 1)])
def test_a_second_derivative_equals_a_loops(sizes, inner, outer):
    def twice(run, *arrays):
        def loss(kernels, shift, rows):
            return run(lambda kernel, x: jnp.tanh(x @ kernel + shift), kernels, rows, microbatches=2).sum()

        def penalised(*arrays):
            value, gradient = jax.value_and_grad(loss, inner)(*arrays)
            return value + (gradient**2).sum()

        return jax.grad(penalised, outer)(*arrays)

    arrays, run = (normal(0, 2, 4, 4) / 2, normal(1, 4), normal(2, 8, 4)), jax.jit(twice, static_argnums=0)
    expected = run(in_turn, *arrays)
    with jax.set_mesh(shunter.mesh(**sizes)) if sizes else contextlib.nullcontext():
        np.testing.assert_allclose(run(shunter.pipeline, *arrays), expected, rtol=1e-4, atol=1e-4)


def test_dropout_takes_a_key_for_each_row_and_is_refused_one_for_each_stage():
    def by_row(gain, x):
        rows, keys = x
        kept = jax.vmap(lambda key: jax.random.bernoulli(key, 0.8, (32,)))(keys)
        return gain * rows * kept, jax.vmap(jax.random.fold_in, (0, None))(keys, 1)

    def by_stage(key, rows):
        return rows * jax.random.bernoulli(key, 0.8, rows.shape)

    gains, (rows, keys) = jnp.ones(2), (x := (jnp.ones((8, 32)), jax.random.split(jax.random.key(0), 8)))
    expected = in_turn(by_row, gains, x)
    with jax.set_mesh(shunter.mesh(pipeline=2, data=4)):
        found = shunter.pipeline(by_row, gains, x, microbatches=2)
        with pytest.raises(ValueError, match="the same for every microbatch"):
            shunter.pipeline(by_stage, keys[:2], rows, microbatches=2)
    np.testing.assert_array_equal(found[0], expected[0])
    np.testing.assert_array_equal(*(jax.random.key_data(each[1]) for each in (found, expected)))


def test_with_explicit_axes_each_microbatch_must_divide_over_the_rows_axes():
    with jax.set_mesh(shunter.mesh(pipeline=4, data=2, axis_types=AxisType.Explicit)):
        gains, rows = jax.device_put((jnp.ones(4), jnp.ones(8)), (P("pipeline"), P("data")))
        with pytest.raises(ValueError, match="microbatches that divides 4"):
            shunter.pipeline(jnp.multiply, gains, rows, microbatches=8)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_arrays_need_not_be_sharded_yet_under_with_mesh():
    with shunter.mesh(pipeline=4, data=2):
        found = jax.jit(lambda *x: shunter.pipeline(jnp.multiply, *x, microbatches=2))(
            np.full(4, 2.0), np.ones(8)
        )
    assert found.tolist() == [16] * 8
