"""Collectives are counted and named, and a needless gather is told from one that is needed."""

import jax
import jax.numpy as jnp
import pytest
from jax import P

import shunter
from shunter.runtime.hlo.parser import Instruction, device_groups
from tests.runtime.kernel.opaque import make_mesh, put


def whole(x):
    return jax.lax.with_sharding_constraint(x, P())


@pytest.fixture(autouse=True)
def mesh():
    with jax.set_mesh(mesh := make_mesh()):
        yield mesh


def mapped(fn, mesh):
    every = P(("data", "tensor"))
    return shunter.explain(
        jax.shard_map(fn, in_specs=every, out_specs=every), put(jnp.ones((32, 8)), mesh, *every)
    )


@pytest.mark.parametrize(
    ("fn", "kind", "axes", "devices", "size"),
    [
        (lambda x: jax.lax.psum(x, "tensor"), "all-reduce", ("tensor",), 2, 128),
        (lambda x: jax.lax.psum(x, ("data", "tensor")), "all-reduce", ("data", "tensor"), 8, 128),
        (lambda x: jax.lax.all_gather(x.astype(jnp.int8), "data"), "all-gather", ("data",), 4, 128),
        (lambda x: jax.lax.psum_scatter(x, "data", tiled=True), "reduce-scatter", ("data",), 4, 128),
        (lambda x: jax.lax.all_to_all(x, "data", 0, 0, tiled=True), "all-to-all", ("data",), 4, 128),
        (lambda x: jax.lax.ppermute(x, "data", [(0, 1), (1, 2)]), "collective-permute", ("data",), 4, 128),
    ],
)
def test_each_kind_with_its_axes_and_bytes(fn, kind, axes, devices, size, mesh):
    assert [(c.kind, c.axes, c.devices, c.bytes) for c in mapped(fn, mesh).collectives] == [
        (kind, axes, devices, size)
    ]


def test_loops_multiply_and_a_loop_of_unknown_length_says_so(mesh):
    def once(x):
        return jnp.sin(x) + jax.lax.psum(x, "data")

    def repeat(fn, length):
        return lambda x: jax.lax.scan(lambda x, _: (fn(x), None), x, length=length)[0]

    (nested,) = mapped(repeat(repeat(once, 3), 5), mesh).collectives
    assert (nested.count, nested.exact, nested.bytes) == (15, True, 15 * 128)
    for unknown in (
        lambda x: jax.lax.while_loop(lambda x: x[0, 0] < 9, once, x),
        lambda x: jax.lax.cond(x[0, 0] < 9, once, jnp.cos, x),
    ):
        assert [(c.count, c.exact) for c in mapped(repeat(unknown, 5), mesh).collectives] == [(5, False)]


def layers(ws, x, between=lambda x: x):
    return jax.lax.scan(lambda x, w: (between(jnp.tanh(shunter.ops.rms_norm(x) @ w)), None), x, ws)[0].mean()


@pytest.mark.parametrize("weights", [(), (None, "data")])
def test_a_clean_step_warns_of_nothing(weights, mesh):
    step = jax.jit(lambda ws, x: ws - jax.grad(layers)(ws, x), donate_argnums=0)
    report = shunter.explain(
        step, put(jnp.ones((3, 16, 16)), mesh, *weights), put(jnp.ones((256, 16)), mesh, "data")
    )
    assert not report.warnings and "Nothing needs attention" in str(report)
    assert {c.moves for c in report.collectives if c.kind == "all-gather"} == (
        {"weights"} if weights else set()
    )


def test_weights_that_each_device_updates_a_part_of(mesh):
    def step(w, momentum, x):
        momentum = 0.9 * momentum + jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)
        return whole(w - jax.lax.with_sharding_constraint(momentum, P("data"))), momentum

    w = jnp.ones((16, 16))
    report = shunter.explain(step, put(w, mesh), put(w, mesh, "data"), put(jnp.ones((256, 16)), mesh, "data"))
    assert [c.moves for c in report.collectives if c.kind == "all-gather"] == ["a result"]


@pytest.mark.parametrize(
    "step",
    [
        lambda w, x: whole(jnp.tanh(x @ w)) @ w,
        lambda w, x: jnp.cumsum(whole(x), 0),
        lambda w, x: x + jnp.sort(whole(x), 0),
        lambda w, x: whole(x * 2),
    ],
)
def test_a_needless_gather_is_found(step, mesh):
    report = shunter.explain(step, put(jnp.ones((16, 16)), mesh), put(jnp.ones((256, 16)), mesh, "data"))
    (finding,) = report.warnings
    assert finding.kind == "gather"
    assert "Activations are gathered over data" in finding.problem and "f32[256,16]" in finding.problem


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("{}", None),
        ("{{0,2},{1,3}}", [[0, 2], [1, 3]]),
        ("[2,2]<=[4]", [[0, 1], [2, 3]]),
        ("[2,2]<=[2,2]T(1,0)", [[0, 2], [1, 3]]),
        ("mesh['a'=2,'b'=2] {'a'}", [[0, 2], [1, 3]]),
        ("mesh['a'=2,'b'=2], device_ids=(3,1,2,0) {'b'}", [[3, 1], [2, 0]]),
        ("mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'b'}", [[0, 2], [1, 3]]),
        ("mesh['a'=4] {'a':(1)2}", [[0, 2], [1, 3]]),
        ("mesh['a'=4] {'a':(2)2}", [[0, 1], [2, 3]]),
    ],
)
def test_each_way_that_xla_writes_groups(text, groups):
    assert (
        device_groups(Instruction("x", None, "all-reduce", "", f"replica_groups={text}, to_apply=%add"))
        == groups
    )
