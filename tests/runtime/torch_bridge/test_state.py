"""torch functions that read and change state, against the same calls in torch alone."""

import random
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from shunter import from_torch
from shunter.runtime.torch_bridge import tapes
from tests.support.numerics import assert_close, normal


def stateful(torch, device):
    """A function with every kind of state, and a way to read what it has become."""
    torch.manual_seed(0)
    linear = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(4, 4))
    module = torch.nn.Sequential(linear, torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.3)).to(device)
    generator, python, calls = torch.Generator(device).manual_seed(1), random.Random(2), []

    def fn(x):
        calls.append(None)
        noise = torch.rand(x.shape, generator=generator, device=device)
        return (module(x) * noise).sin() * python.random() + x / len(calls)

    return fn, lambda: [np.array(len(calls)), *(buffer.cpu().numpy() for buffer in module.buffers())]


def twice(f, x):
    return f(f(x)) * f(x)


def scanned(f, x):
    return jax.lax.scan(lambda y, _: (f(y), None), x, None, 2)[0] * f(x)


WAYS = {
    "eager": lambda loss, f: jax.value_and_grad(loss(twice, f)),
    "jit": lambda loss, f: jax.jit(jax.value_and_grad(loss(twice, f))),
    "jit inside": lambda loss, f: jax.value_and_grad(loss(twice, jax.jit(f))),
    "remat in a scan": lambda loss, f: jax.jit(jax.value_and_grad(loss(scanned, jax.checkpoint(f)))),
}


@pytest.mark.parametrize("way", WAYS)
def test_two_steps_match_torch_in_values_gradients_and_state(torch, device, way):
    x, expected = normal(0, (6, 4)), []
    fn, state = stateful(torch, device)
    for _ in range(2):
        tensor = torch.tensor(np.asarray(x), device=device, requires_grad=True)
        total = twice(fn, tensor).sum()
        expected += [total.detach().cpu().numpy(), torch.autograd.grad(total, tensor)[0].cpu().numpy()]
    expected += state()

    fn, state = stateful(torch, device)
    step = WAYS[way](lambda network, f: lambda x: network(f, x).sum(), from_torch(fn, x))
    found = jax.block_until_ready([step(x), step(x)])
    assert_close([found, state()], expected, 1e-4)


def noisy(torch, kept=None, **how):
    """Of ones, its result is its gradient. `kept` gets what each graph saves."""

    def fn(x):
        noise = torch.rand_like(x)
        if kept is not None:
            kept.add(noise)
        return x * noise

    return from_torch(fn, lambda x: x, **how)


def test_calls_with_no_gradient_are_not_merged_or_repeated_either(torch, device):
    f, x = noisy(torch), jnp.ones(4)

    @jax.checkpoint
    def scaled(w):
        return jnp.sum(w * (noise := f(x) - f(x))), noise

    gradient, noise = jax.jit(jax.grad(scaled, has_aux=True))(x)
    assert noise.all()
    np.testing.assert_array_equal(gradient, noise)


def test_a_graph_serves_many_backward_passes(torch, device):
    f, x = noisy(torch), jnp.ones((2, 3))
    jacobians, y = jax.jit(jax.vmap(jax.jacrev(lambda x: (f(x),) * 2, has_aux=True)))(x)
    np.testing.assert_array_equal(jacobians, jax.vmap(jnp.diag)(y))

    (y, held), (z, out_of_jit) = jax.vjp(f, x), jax.vjp(jax.jit(f), x)
    for _ in range(2):
        np.testing.assert_array_equal([*held(x), *out_of_jit(x)], [y, z])
    jax.vjp(f, x)
    np.testing.assert_array_equal(held(x)[0], y)
    with pytest.raises(RuntimeError, match=r"cannot find torch's graph.*pure=True"):
        jax.block_until_ready(out_of_jit(x))


@pytest.mark.parametrize(
    ("make", "most"),
    [
        (lambda f: jax.jit(jax.grad(lambda x: f(x).sum())), 1),
        (lambda f: jax.jit(lambda x: jax.value_and_grad(lambda x: f(x).sum())(x)[0]), 1),
        (lambda f: jax.jit(jax.grad(lambda x: jnp.sum(x * jax.lax.stop_gradient(f(x))))), 0),
        (lambda f: lambda x: jax.vjp(f, x)[0], 1),
        (lambda f: lambda x, f=jax.jit(f): jax.vjp(f, x)[0], 3),  # noqa: B008
    ],
    ids=["used", "gradient unused", "stopped", "dropped", "dropped after jit"],
)
def test_graphs_do_not_pile_up(torch, device, monkeypatch, make, most):
    monkeypatch.setattr(tapes, "MOST_WAITING_PROGRAMS", 2)
    step = make(noisy(torch, kept := weakref.WeakSet()))
    for _ in range(6):
        jax.block_until_ready(step(jnp.ones(3)))
    assert len(kept) == most


@pytest.mark.slow
@pytest.mark.parametrize("how", ["no rule", "auto", "explicit", "manual"])
def test_each_shard_has_the_gradient_of_its_own_noise_and_copies_agree(torch, how):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit if how == "explicit" else AxisType.Auto,) * 2)
    f = noisy(torch, rule=None if how == "no rule" else "... -> ...")
    if how == "manual":
        f = jax.shard_map(f, in_specs=jax.P("a", "b"), out_specs=jax.P("a", "b"))
    if how == "auto":  # The result asks for a split that nothing asks of the backward pass.
        f = jax.checkpoint(lambda x, f=f: jax.lax.with_sharding_constraint(f(jnp.abs(x)), jax.P(None, "b")))
    x = jax.device_put(jnp.ones((4, 6)), jax.NamedSharding(mesh, jax.P("a")))
    with jax.set_mesh(mesh):
        gradient, y = jax.jit(jax.grad(lambda x: ((y := f(x)).sum(), y), has_aux=True))(x)
    assert len(np.unique(y)) == y.size
    for shard in (*gradient.addressable_shards, *y.addressable_shards):
        np.testing.assert_array_equal(shard.data, np.asarray(y)[shard.index])
