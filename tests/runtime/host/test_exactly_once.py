"""An effect runs as often under JAX's transformations as it does in the plain program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import shunter
from shunter import host


def with_jvp(f):
    custom = jax.custom_jvp(lambda x, n: f(x, n))
    custom.defjvp(lambda primals, tangents: (f(*primals), tangents[0]))
    return custom


def with_vjp(f):
    custom = jax.custom_vjp(lambda x, n: f(x, n))
    custom.defvjp(lambda x, n: (f(x, n), None), lambda _, cotangent: (cotangent, None))
    return custom


def on_one_device(f):
    mesh = jax.make_mesh((1,), ("a",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())


# Each runs `f(x, n)` once, when n is 1.
AROUND = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "offload": lambda f: shunter.remat(f, offload=True),
    "place": shunter.place("host"),
    "cond": lambda f: lambda x, n: lax.cond(n > 0, f, lambda x, _: x, x, n),
    "while": lambda f: lambda x, n: x * lax.fori_loop(0, n, lambda _, y: f(y, n), lax.stop_gradient(x)),
    "scan": lambda f: lambda x, n: lax.scan(lambda y, _: (f(y, n), None), x, length=1)[0],
    "shard_map": on_one_device,
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
}


@pytest.mark.parametrize("outer", [lambda f: f, jax.checkpoint], ids=["plain", "remat"])
@pytest.mark.parametrize("name", AROUND)
def test_at_each_step_of_a_differentiated_scan(name, outer):
    seen = []

    def loss(w, n, constant, tap):
        def f(label, x):
            return AROUND[name](lambda x, _: jnp.sin(tap(lambda _: seen.append(label), x)))(x, n)

        def step(h, _):
            f("unused", lax.stop_gradient(h))
            return f("carried", h) * f("invariant", w) * f("no gradient", constant), None

        return lax.scan(step, w, length=3)[0]

    def gradient(tap):
        return jax.jit(jax.grad(outer(lambda *args: loss(*args, tap))))(1.0, 1, 2.0)

    np.testing.assert_allclose(gradient(host.tap), gradient(lambda _, x: x), rtol=1e-6)
    host.flush()
    assert seen == ["unused", "carried", "invariant", "no gradient"] * 3


def test_what_never_changes_beside_a_tap_is_still_saved_only_once():
    def saved_bytes(tap):
        step = jax.jit(lambda h, w: tap(print, jnp.sin(h @ jnp.tanh(w))))
        loss = lambda w: lax.scan(lambda h, _: (step(h, w), None), w[0], length=50)[0]  # noqa: E731
        residuals = jax.eval_shape(lambda w: jax.vjp(loss, w)[1], jnp.ones((64, 64)))
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(residuals))

    assert saved_bytes(host.tap) == saved_bytes(lambda _, x: x)


@pytest.mark.parametrize("name", ["cond", "while"])
def test_vmap_is_refused_only_where_entries_would_part_ways(name):
    seen = []
    f = AROUND[name](lambda x, _: host.tap(seen.append, x))
    jax.vmap(f, (0, None))(jnp.arange(2.0), jnp.int32(1))
    host.flush()
    assert seen == [0, 1]
    with pytest.raises(ValueError, match="runs its body for all of them"):
        jax.vmap(f)(jnp.arange(2.0), jnp.arange(2))


def test_a_condition_that_comes_to_differ_through_the_carry_is_refused():
    def f(x):
        return lax.while_loop(lambda c: c[0] < 3, lambda c: (host.tap(print, c[1]), c[1] + x), (0.0, 0.0))

    with pytest.raises(ValueError, match="a while_loop whose condition differs"):
        jax.vmap(f)(jnp.arange(1.0, 3))


def test_a_loop_that_remat_must_repeat_for_its_ref_is_refused():
    @jax.checkpoint
    def f(x, n):
        total = jax.new_ref(0.0)
        lax.fori_loop(0, n, lambda i, _: jax.ref.set(total, (), total[...] + host.tap(print, i)), None)
        return x * total[...]

    with pytest.raises(ValueError, match="has to run twice"):
        jax.jit(jax.grad(f))(1.0, 3)
