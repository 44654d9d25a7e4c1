"""`place` changes no result, on functions and modules, under every transformation."""

import functools
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.experimental import sparse
from jax.sharding import AxisType, NamedSharding

import shunter
from shunter.runtime.jaxpr import interpreter
from shunter.runtime.placement import slices
from tests.support.hopper import lower_for_hopper
from tests.support.numerics import assert_close, normal, with_gradients

PLACES = ["device", "host", "stream:1", "sparsecore"]
X, W = normal(0, (8, 4)), normal(1, (4, 4))


def layer(x, w):
    return jnp.sort(jax.nn.silu(x @ w))


def on_mesh(kind):
    return jax.make_mesh((4,), ("rows",), (kind,), devices=jax.devices()[:4])


TRANSFORMS = {
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x[::-1], w.T)),
    "second derivative": lambda f: jax.grad(lambda x, w: jnp.sum(f(x, w) ** 2)),
    "vmap": lambda f: jax.vmap(f, (0, None)),
    "scan": lambda f: lambda x, w: jax.lax.scan(lambda c, _: (f(c, w), c), x, length=3),
    "remat": lambda f: jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable),
    "shard_map": lambda f: jax.shard_map(
        f, mesh=on_mesh(AxisType.Auto), in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows")
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_nested_regions_compose_with(name):
    def placed(x, w):
        inner = shunter.place("host", backward="stream:2")(lambda y: jax.nn.silu(y @ w))
        return shunter.place("stream:1")(lambda x: jnp.sort(inner(x)))(x)

    transform = TRANSFORMS[name]
    assert_close(with_gradients(transform(placed), X, W), with_gradients(transform(layer), X, W), 1e-6)


@pytest.mark.parametrize("where", [*PLACES, "device_host", "gpu_stream:3", "tpu_sparsecore"])
def test_a_region_runs_eagerly(where):
    np.testing.assert_array_equal(shunter.place(where)(jnp.flip)(X), np.flip(X))


@pytest.mark.parametrize(
    "where", ["gpu", "stream", "stream:-1", "gpu_stream:abc", "stream:1 ", 1, None, layer]
)
def test_a_bad_place_is_refused_at_once_with_the_valid_forms(where):
    with pytest.raises(ValueError, match=r"'device', 'host', 'stream:N'.*'sparsecore'"):
        shunter.place(where)
    if where is not None:
        with pytest.raises(ValueError, match="`backward` is"):
            shunter.place("host", backward=where)


def test_arguments_that_are_not_arrays_stay_static():
    @shunter.place("host")
    def describe(tree, times, *, mode, activation):
        assert mode == "sum"
        return {"value": activation(sum(tree["x"] for _ in range(times))), "note": tree["note"]}

    def run(x):
        result = describe({"x": x, "note": "kept"}, 3, mode="sum", activation=jnp.tanh)
        assert result["note"] == "kept"
        return result["value"]

    assert_close(jax.jit(run)(X), np.tanh(3 * X), 1e-6)


def joined(features, **more):
    parts = [*features["inner"].values(), *more.values()]
    return {"second": jnp.concatenate(parts), "first": parts[0]}


class Joining(nnx.Module):
    def __call__(self, features, **more):
        return joined(features, **more)


class LinenJoining(linen.Module):
    def __call__(self, features, **more):
        return joined(features, **more)


@pytest.mark.parametrize("wrap", [shunter.place("host"), shunter.remat], ids=["place", "remat"])
def test_dicts_keep_their_order_on_the_way_in_and_out(wrap):
    for fn in (wrap(joined), wrap(Joining()), functools.partial(wrap(LinenJoining()).apply, {})):
        result = fn({"inner": {"b": X, "a": 2 * X}}, z=3 * X, y=4 * X)
        assert list(result) == ["second", "first"]
        np.testing.assert_array_equal(result["second"], np.concatenate([X, 2 * X, 3 * X, 4 * X]))


@pytest.mark.parametrize(
    "change", [lambda x, kept: kept["losses"].append(x.sum()), lambda x, kept: kept.update(cache=x + 1)]
)
def test_a_change_to_a_list_or_a_dict_is_refused_and_not_lost(change):
    with pytest.raises(ValueError, match=r"changes a list, a dict.*Change a copy"):
        shunter.place("host")(change)(X, {"losses": [], "cache": X})


def test_a_result_in_host_memory_has_a_gradient():
    def offloaded(x, w):
        return shunter.place("stream:1")(jnp.cos)(shunter.place("host", outputs="host")(layer)(x, w))

    expected = with_gradients(lambda x, w: jnp.cos(layer(x, w)), X, W)
    assert_close(with_gradients(offloaded, X, W), expected, 1e-6)


def test_operands_come_from_either_memory_and_results_go_where_asked():
    far = jax.device_put(W, jax.memory.Space.Host)
    both = shunter.place("stream:1", outputs=("host", "device"))(lambda x, w: (x @ w, x + 1))
    product, successor = jax.jit(both)(X, far)
    assert (product.sharding.memory_kind, successor.sharding.memory_kind) == ("pinned_host", "device")
    assert_close(product, X @ W, 1e-6)
    with pytest.raises(ValueError, match="does not match the region's results"):
        shunter.place("host", outputs=("host", "host"))(jnp.sin)(X)
    with pytest.raises(ValueError, match="`outputs` is 'device', 'host' or a tree"):
        shunter.place("host", outputs="disk")


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_region_keeps_shardings(kind):
    sharding = NamedSharding(on_mesh(kind), jax.P("rows"))
    result = jax.jit(shunter.place("host")(layer))(jax.device_put(X, sharding), W)
    assert result.sharding.is_equivalent_to(sharding, 2)
    assert_close(result, layer(X, W), 1e-6)


def test_unused_results_and_regions_are_dead_code():
    def step(x):
        shunter.place("host")(jnp.cos)(x)
        return shunter.place("stream:1")(lambda x: (jnp.exp(x), jnp.tanh(x)))(x)[0]

    text = jax.jit(step).lower(X).as_text()
    assert "exponential" in text
    assert "cosine" not in text
    assert "tanh" not in text


def test_a_place_that_the_platform_lacks_is_reported_and_raises_under_strict():
    def step(x):
        return shunter.place("stream:1")(jnp.sin)(shunter.place("host")(jnp.sort)(x))

    statuses = {row["where"]: row for row in shunter.explain(step, X).to_dict()["regions"]}
    assert statuses["host"]["honoured"]
    assert not statuses["stream:1"]["honoured"]
    assert "only a GPU has streams" in statuses["stream:1"]["reason"]
    with shunter.options(strict=True), pytest.raises(shunter.FallbackError, match="only a GPU has streams"):
        jax.jit(step)(X)


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(4, 4, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x)))


class LinenStateful(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=False, name="norm")(linen.Dense(4, name="linear")(x))
        return linen.Dropout(0.5, deterministic=False, name="dropout")(x)


WRAPS = {
    "whole": shunter.place("host"),
    "only": shunter.place("stream:1", only=["norm", "drop*"]),
    "remat around place": lambda model: shunter.remat(
        shunter.place("host", only="norm")(model), offload=True
    ),
}


@pytest.mark.parametrize("name", WRAPS)
def test_an_nnx_module_keeps_its_paths_statistics_and_counters(name):
    def two_steps(model):
        step = nnx.jit(nnx.value_and_grad(lambda model: jnp.sum(model(X) * X)))
        results = step(model), step(model)
        return jax.tree.map(np.asarray, (results, nnx.state(model, nnx.Not(nnx.RngKey))))

    found, expected = two_steps(WRAPS[name](Stateful())), two_steps(Stateful())
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert found[1]["dropout"]["rngs"]["count"][...] == 2
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


@pytest.mark.parametrize("name", WRAPS)
def test_a_linen_module_keeps_its_paths_statistics_and_random_draws(name):
    @jax.jit(static_argnums=0)
    def step(model):
        variables = model.init(jax.random.key(0), X)

        def loss(variables):
            y, new = model.apply(variables, X, mutable="batch_stats", rngs={"dropout": jax.random.key(1)})
            return jnp.sum(y * X), new

        return jax.value_and_grad(loss, has_aux=True)(variables)

    found, expected = step(WRAPS[name](LinenStateful())), step(LinenStateful())
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


def test_only_names_the_regions_and_refuses_a_glob_that_matches_nothing():
    model = shunter.place("host", only="linear")(Stateful())
    assert [region.name for region in shunter.explain(lambda m, x: m(x), model, X).regions] == ["linear"]
    with pytest.raises(ValueError, match=r"'liner'.*matches nothing.*'linear'"):
        shunter.place("host", only="liner")(Stateful())
    with pytest.raises(ValueError, match=r"'liner'.*matches nothing"):
        shunter.place("host", only="liner")(LinenStateful()).init(jax.random.key(0), X)


def test_hiding_offsets_changes_no_result():
    def awkward(x):
        last, rows = jax.lax.scan(lambda c, row: (jnp.tanh(c + row), c * row), x[0], x, reverse=True)
        rows = jax.lax.while_loop(
            lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1].at[s[0]].add(last)), (0, rows)
        )[1]
        rows = jax.lax.cond(x[0, 0] > 0, lambda y: jnp.take(y, jnp.arange(8)[::-1], 0), jnp.sin, rows)
        flipped = jax.checkpoint(lambda y: jax.lax.dynamic_update_slice(y, y[:1] * 2, (1, 0)))
        spec = jax.P("rows")
        return [jax.shard_map(flipped, mesh=on_mesh(AxisType.Auto), in_specs=spec, out_specs=spec)(rows)]

    jaxpr, constants = interpreter.traced(awkward, X)
    hidden = jax.jit(
        lambda x: interpreter.evaluate(*slices.with_hidden_offsets(jaxpr, [*constants, x], True))
    )
    assert_close(hidden(X), jax.jit(awkward)(X), 1e-6)


@pytest.mark.slow
def test_the_two_streams_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples/two_streams.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "text on stream:1: only a GPU has streams" in printed
    assert "two streams: " in printed


def test_for_a_gpu_a_host_region_is_a_finished_call_and_what_needs_a_handler_is_a_callback():
    @shunter.place("host")
    def region(x):
        return sparse.BCSR.fromdense(x, nse=4) @ jnp.linalg.cholesky(x) + jax.lax.top_k(x, 2)[0]

    text = lower_for_hopper(region, jnp.eye(2))
    targets = re.findall(r"custom_call @(\w+)", text)
    assert targets.count("shunter_call") == 2 and not [name for name in targets if "ffi" in name]
    assert "DEVICE_TYPE_HOST" in text and '_xla_compute_type = "host"' not in text
