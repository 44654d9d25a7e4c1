"""Calls and taps on several devices."""

import logging
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import shunter
from shunter import host
from shunter.runtime import options
from shunter.runtime.hardware import Hardware
from shunter.runtime.host import library, peers
from tests.support import hopper
from tests.support.numerics import assert_close

X = np.arange(32.0, dtype=np.float32).reshape(8, 4)


class Spilt(Exception):
    pass


def put(x, mesh, *spec):
    return jax.device_put(x, jax.NamedSharding(mesh, P(*spec)))


def compiled_and_run(fn, *args):
    compiled = jax.jit(fn).lower(*args).compile()
    result = jax.block_until_ready(compiled(*args))
    host.flush()
    return compiled.as_text(), result


@pytest.fixture(params=["native", "jax"])
def handlers(request, monkeypatch):
    """With "jax", the CPU stands in for a platform that has no handler."""
    if request.param == "jax":
        monkeypatch.setattr(library, "PLATFORMS", ())
    return request.param


def test_with_no_rule_a_call_runs_once_and_all_devices_get_its_bits(mesh, handlers):
    seen = []
    odd = [
        np.array([-0.0, 1e-45, np.nan], np.float32),
        np.array([True, False]),
        np.array([-3], jnp.int4),
        np.complex64(1j),
    ]

    def whole(x):
        seen.append(x.tolist())
        return odd

    _, results = compiled_and_run(
        lambda x: host.call(whole, odd, x, effects="ordered"), put(X, mesh, "a", "b")
    )
    assert seen == [X.tolist()]
    assert results[2].tolist() == [-3]
    for i in 0, 1, 3:
        assert {np.asarray(shard.data).tobytes() for shard in results[i].addressable_shards} == {
            odd[i].tobytes()
        }


@pytest.mark.parametrize("effects", [None, "ordered"])
@pytest.mark.parametrize("spec", [("a", "b"), ("b", None)])
def test_with_a_rule_a_call_runs_on_each_shard(mesh, spec, effects):
    seen = []

    def part(x, scale):
        seen.append(x.shape)
        return x * scale, x.sum(1)

    def step(x):
        return host.call(part, (x, X[:, 0]), x, 2.0, rule="... n, -> ... n, ...", split="n", effects=effects)

    text, (doubled, sums) = compiled_and_run(step, x := put(X, mesh, *spec))
    assert_close((doubled, sums), (2 * X, X.sum(1)), 0)
    assert doubled.sharding.is_equivalent_to(x.sharding, 2)
    # Devices that hold the same shard repeat a pure call, and share the results of one with effects.
    assert seen == ([(4, 2)] * 4 if spec[1] else [(4, 4)] * (2 if effects else 4))
    assert "all-gather" not in text
    assert ("all-reduce" in text) == bool(spec[1] or effects)


def test_a_rule_under_vmap_eagerly_and_with_named_axes(mesh):
    seen = set()

    def running_sum(x):
        seen.add(x.shape)
        return x.cumsum(-1)

    def call(x, **keywords):
        return host.call(running_sum, x, x, rule="batch n -> batch n", split="batch", **keywords)

    x = put(X, mesh, "a", "b")
    np.testing.assert_array_equal(call(x), X.cumsum(-1))
    batched = jax.jit(jax.vmap(lambda x: call(x, vmap_method="expand_dims")))(
        put(np.stack([X, X]), mesh, "b", "a")
    )
    np.testing.assert_array_equal(np.asarray(batched)[1], X.cumsum(-1))
    with jax.set_mesh(mesh), shunter.options(axes={"batch": "a"}):
        assert "CustomSPMD" not in jax.jit(call).lower(x).as_text()
        np.testing.assert_array_equal(jax.jit(call)(x), X.cumsum(-1))
    assert seen == {(4, 4), (1, 4, 4)}


@pytest.mark.parametrize("effects", [None, "ordered"])
def test_vmap_loops_over_a_shard_of_the_batch(mesh, effects):
    calls, taps = [], []

    def entry(row, scale):
        host.tap(lambda row, index: taps.append(row.tolist()), row, per_shard=True)
        return host.call(
            lambda x, y: calls.append(x.shape) or x * y,
            row,
            row,
            scale,
            rule="n, -> n",
            split="n",
            effects=effects,
        )

    text, result = compiled_and_run(jax.vmap(entry, (0, None)), x := put(X, mesh, "a", "b"), 2.0)
    np.testing.assert_array_equal(result, 2 * X)
    assert (calls, sorted(taps)) == ([(2,)] * 16, X.reshape(16, 2).tolist())
    assert "all-gather" not in text
    np.testing.assert_array_equal(jax.vmap(lambda row: host.call(np.flip, row, row))(x), X[:, ::-1])


def test_as_a_kernels_backend(mesh):
    seen = set()
    op = shunter.kernel(jnp.sin, rule="... -> ...")
    op.register("numpy", lambda x: host.call(lambda x: seen.add(x.shape) or np.sin(x), x, x))
    x = put(X, mesh, "a")
    np.testing.assert_allclose(jax.jit(op)(x), np.sin(X), atol=1e-6)
    assert seen == {(4, 4)}


def test_inside_shard_map_each_device_calls(handlers):
    mesh, taps = jax.make_mesh((4,), ("a",)), []

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("a"), out_specs=P())
    def step(x):
        host.tap(lambda x, index: taps.append((index, x.tolist())), x, per_shard=True)
        return jax.lax.psum(host.call(np.sqrt, x, x, effects="ordered"), "a")

    np.testing.assert_allclose(step(put(X, mesh, "a")), np.sqrt(X).reshape(4, 2, 4).sum(0), rtol=1e-6)
    host.flush()
    assert sorted(taps) == list(enumerate(X.reshape(4, 2, 4).tolist()))


def test_inside_shard_map_over_some_axes(mesh):
    seen = []

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
    def step(x):
        return host.call(np.sqrt, x, host.tap(lambda x: seen.append(x.tolist()), x))

    np.testing.assert_array_equal(step(put(X, mesh, "a", "b")), np.sqrt(X))
    host.flush()
    assert sorted(seen) == X.reshape(2, 4, 4).tolist()


def test_a_tap_fires_once_with_the_whole_value(mesh, handlers):
    seen, x = [], put(X, mesh, "a", "b")
    step = jax.jit(lambda x: host.tap(seen.append, x) + 1).lower(x).compile()
    for _ in range(3):
        x = step(x)
    host.tap(seen.append, X + 3)  # Another set of devices, and still in order.
    host.flush()
    np.testing.assert_array_equal(seen, [X + i for i in range(4)])


@pytest.mark.parametrize(("spec", "count"), [((("b", "a"),), 4), (("b",), 2), ((), 1)])
def test_a_tap_per_shard_gathers_nothing(mesh, spec, count):
    seen = {}

    def step(x):
        def body(x, _):
            host.tap(
                lambda tree, index: seen.setdefault(index, []).append(tree[0].tolist()),
                (x, 1),
                per_shard=True,
            )
            return x + 1, None

        return jax.lax.scan(body, x, length=2)[0]

    text, _ = compiled_and_run(step, put(X, mesh, *spec))
    assert seen == {i: [shard.tolist(), (shard + 1).tolist()] for i, shard in enumerate(np.split(X, count))}
    assert not any(name in text for name in ("all-gather", "all-reduce", "collective-permute"))


@pytest.mark.parametrize("devices", [1, 4])
def test_the_host_runs_ahead_and_independent_programs_keep_their_order(devices):
    seen, release = [], threading.Event()
    mesh = jax.make_mesh((devices,), ("a",), (AxisType.Auto,))
    x, one = put(np.ones((256, 256), np.float32), mesh, "a"), put(1, mesh)

    def held(x):
        assert release.wait(300)
        return x

    quick = jax.jit(lambda one: host.tap(seen.append, one)).lower(one).compile()
    jax.jit(lambda x: host.tap(seen.append, host.call(held, x, x @ x).max()))(x)
    quick(one)
    quick(one)
    release.set()
    host.flush()
    assert seen == [256, 1, 1]


def test_tap_grad_on_a_mesh(mesh):
    seen = []
    with jax.set_mesh(mesh):
        loss = jax.checkpoint(lambda x: jnp.sum(host.tap_grad(seen.append, jnp.sin(x)) ** 2))
        jax.jit(jax.grad(loss))(put(X, mesh, "a"))
    host.flush()
    assert_close(seen, [2 * np.sin(X)], 1e-6)


@pytest.mark.parametrize("way", ["whole", "rule", "shard_map"])
@pytest.mark.parametrize("fault", ["raises", "shape"])
def test_a_fault_on_one_shard_stops_all_before_their_collective(mesh, way, fault, monkeypatch):
    monkeypatch.setattr(peers, "PATIENCE_SECONDS", 300)

    def picky(x):
        if (x == -1).any() and fault == "raises":
            raise Spilt
        return x[:1] if (x == -1).any() else x

    def call(x):
        return host.call(picky, x, x, rule="... -> ..." if way == "rule" else None, effects="ordered")

    if way == "shard_map":
        call = jax.shard_map(call, mesh=mesh, in_specs=P(("a", "b")), out_specs=P(("a", "b")))
    step = jax.jit(lambda x: call(x).sum())
    with pytest.raises(Spilt if fault == "raises" else ValueError):
        step(put(np.where(X == 20, -1, X), mesh, ("a", "b"))).block_until_ready()
    assert step(put(X, mesh, ("a", "b"))) == X.sum()


def test_a_call_that_only_one_device_reaches(monkeypatch, caplog):
    monkeypatch.setattr(peers, "PATIENCE_SECONDS", 0.05)
    mesh = jax.make_mesh((4,), ("a",))

    def picky(x):
        if x[0] < 0:
            raise Spilt
        return x * 10

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("a"), out_specs=P())
    def step(x):
        return jax.lax.psum(
            jax.lax.cond(jax.lax.axis_index("a") == 2, lambda: host.call(picky, x, x), lambda: x), "a"
        )

    assert step(put(np.ones(4, np.float32), mesh, "a")) == 13
    with caplog.at_level(logging.ERROR):
        assert np.isnan(step(put(-np.ones(4, np.float32), mesh, "a")))
    assert "cannot stop alone" in caplog.text
    with pytest.raises(Spilt):
        host.flush()


def test_with_no_handler_an_exception_still_arrives_and_explain_says_so(monkeypatch):
    monkeypatch.setattr(library, "PLATFORMS", ())
    x = jnp.ones(3)
    with pytest.raises(ZeroDivisionError):
        host.call(lambda x: 1 // 0, x, x).block_until_ready()
    (row,) = shunter.explain(lambda x: host.fill(np.copyto, x, x), x).to_dict()["callbacks"]
    assert "JAX's own callback" in str(row)


def test_it_lowers_for_a_tpu():
    def step(x):
        return host.tap(print, host.call(np.sin, x, x, effects="ordered"))

    with options.changed(target=Hardware("tpu", "TPU v5p")):
        text = jax.jit(step).trace(jnp.ones(3)).lower(lowering_platforms=("tpu",)).as_text()
    assert "stablehlo.send" in text
    assert "@shunter_" not in text


def test_explain_lists_callbacks_with_their_bytes():
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,))

    def step(x):
        host.tap(print, {"loss": x.sum(), "step": jnp.int8(1)})
        host.tap(repr, x, per_shard=True)
        return host.call(np.argmax, jax.ShapeDtypeStruct((8,), jnp.int16), x, rule="... n -> ...")

    rows = shunter.explain(step, put(X, mesh, "a")).to_dict()["callbacks"]
    found = {row["function"]: (row["kind"], row["bytes_to_host"], row["bytes_to_device"]) for row in rows}
    assert (len(rows), found) == (
        3,
        {"print": ("tap", 5, 0), "repr": ("tap", 32, 0), "argmax": ("call", 32, 4)},
    )


@pytest.mark.slow
@hopper.needs_gpu_compiler
def test_it_compiles_for_four_gpus_next_to_slices():
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,))

    def step(x):
        host.tap(print, x[:2])
        host.tap(print, x[:4], per_shard=True)
        return jax.lax.map(lambda row: host.call(abs, row, row, rule="... -> ...", effects="ordered"), x)

    text = hopper.compile_for_hopper(step, put(X, mesh, None, "a")).as_text()
    assert (text.count('"shunter_tap"'), text.count('"shunter_call"')) == (2, 1)
    assert "conditional(" not in text
