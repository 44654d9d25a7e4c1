"""Placement never changes a result: ten steps on a real GPU give the losses of the plain run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental import sparse

import shunter
from shunter import ops
from shunter.runtime.offload import streaming
from tests.support.numerics import assert_close, normal, with_gradients
from tests.support.processes import launch, write_script

pytestmark = pytest.mark.gpu


class Block(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(128, 256, rngs=rngs), nnx.Linear(256, 128, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(128, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return x + self.down(self.dropout(jax.nn.silu(self.up(self.norm(x)))))


def losses(wrap, tx):
    rngs = nnx.Rngs(0)
    model = wrap(nnx.Sequential(Block(rngs), Block(rngs)))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    x = normal(0, (64, 128))

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: jnp.mean(jnp.square(model(x) - x[::-1])))(model)
        optimizer.update(model, gradients)
        return loss

    with jax.default_matmul_precision("float32"), shunter.options(strict=True):
        return [float(step(model, optimizer)) for _ in range(10)], optimizer


ADAMW = optax.adamw(1e-2)
plain_losses = functools.cache(lambda: losses(lambda model: model, ADAMW)[0])

WRAPS = {
    "stream": shunter.place("stream:1", only="layers/0"),
    "host": shunter.place("host", only="layers/0"),
    "host, backward on a stream": shunter.place("host", backward="stream:2", only="layers/1"),
    "nested": lambda model: shunter.place("stream:1")(
        shunter.place("host", only="*/up")(shunter.place("device", only="*/down")(model))
    ),
    "activations": functools.partial(shunter.remat, offload=True, only="layers/*"),
}


@pytest.mark.parametrize("name", WRAPS)
def test_a_placed_model_has_the_plain_losses(name):
    np.testing.assert_allclose(losses(WRAPS[name], ADAMW)[0], plain_losses(), rtol=2e-4)


@pytest.mark.parametrize("make", [lambda: shunter.offload(ADAMW), lambda: shunter.host_adamw(1e-2)])
def test_state_on_the_host_gives_the_plain_losses(make, monkeypatch):
    monkeypatch.setattr(streaming, "STAGE_BYTES", 100_000)
    found, optimizer = losses(lambda model: model, make())
    np.testing.assert_allclose(found, plain_losses(), rtol=2e-4)
    kinds = {leaf.sharding.memory_kind for leaf in jax.tree.leaves(optimizer.opt_state) if leaf.ndim}
    assert kinds == {"pinned_host"}


def kernel_losses(place):
    """A block of a language model, in which each op is held to a kernel of ours."""
    labels = jax.random.randint(jax.random.key(0), (4, 256), 0, 4096)
    shapes = {
        "qkv": (256, 768),
        "gate": (256, 512),
        "up": (256, 512),
        "down": (512, 256),
        "table": (4096, 256),
    }
    params = {name: normal(seed, shape, scale=0.05) for seed, (name, shape) in enumerate(shapes.items())}

    @place("stream:1")
    def attend(x, qkv):
        heads = ops.rms_norm(x, implementation="cutlass") @ qkv.astype(x.dtype)
        heads = jnp.split(heads.reshape(*x.shape[:2], -1, 64), 3, axis=2)
        options = {"is_causal": True, "deterministic_gradient": True, "implementation": "mosaic_gpu"}
        return ops.attention(*heads, **options).reshape(x.shape)

    mlp = place("stream:2")(functools.partial(ops.gated_mlp, implementation="cutlass"))
    head = place("stream:1")(functools.partial(ops.linear_cross_entropy, implementation="cutlass"))

    def loss_of(params):
        x = normal(9, (4, 256, 256), jnp.bfloat16)
        x += attend(x, params["qkv"]) + mlp(x, params["gate"], params["up"], params["down"])
        return head(x, params["table"], labels)

    @jax.jit
    def step(params, state):
        loss, gradients = jax.value_and_grad(loss_of)(params)
        updates, state = ADAMW.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    state, found = ADAMW.init(params), []
    regions = shunter.explain(step, params, state).regions
    for _ in range(10):
        params, state, loss = step(params, state)
        found.append(float(loss))
    return found, regions


def test_our_kernels_on_two_streams_give_the_plain_losses():
    expected, _ = kernel_losses(lambda where: lambda fn: fn)
    found, regions = kernel_losses(shunter.place)
    assert [region.honoured for region in regions] == [True] * 6
    assert expected[-1] < expected[0] - 1
    # A region's edge can stop XLA from fusing a rounding to bf16 away.
    np.testing.assert_allclose(found, expected, rtol=2**-8)


GATHER_BESIDE_MATMUL = """
    shunter.init()
    import jax, jax.numpy as jnp, numpy as np

    mesh = shunter.mesh(fsdp=2)
    rng = np.random.default_rng(jax.process_index())
    x, start = (shunter.shard_batch(rng.standard_normal((128, 256), np.float32) / 16, mesh) for _ in range(2))

    def losses(place):
        @jax.shard_map(mesh=mesh, in_specs=jax.P("fsdp"), out_specs=jax.P())
        def loss_of(w, x):
            gathered = place("stream:1")(lambda w: jax.lax.all_gather(w, "fsdp", tiled=True))(w)
            mixed = place("stream:2")(lambda x: x @ (x.T @ x))(x)
            return jax.lax.psum(jnp.sum(jnp.square(mixed @ gathered - x)), "fsdp")

        @jax.jit
        def step(w, x):
            loss, gradient = jax.value_and_grad(loss_of)(w, x)
            return w - 0.02 * gradient, loss

        w, found = start, []
        for _ in range(10):
            w, loss = step(w, x)
            found.append(float(loss))
        return found, shunter.explain(step, w, x).regions

    with jax.default_matmul_precision("float32"):
        (expected, _), (found, regions) = losses(lambda where: lambda fn: fn), losses(shunter.place)
    assert [region.honoured for region in regions] == [True] * 3, regions
    assert expected[-1] < expected[0] / 2, expected
    np.testing.assert_allclose(found, expected, rtol=1e-5)
"""


def test_a_gather_on_one_stream_beside_a_matmul_on_another_gives_the_plain_losses(tmp_path):
    launch(tmp_path, "-n", 2, "--share-gpus", write_script(tmp_path, GATHER_BESIDE_MATMUL)).succeeds()


def awkward(x):
    rows = jax.lax.scan(lambda carry, row: (jnp.tanh(carry + row), carry * row), x[0], x, reverse=True)[1]
    looped = jax.lax.fori_loop(0, 3, lambda i, y: y.at[i].set(jnp.where(y[i] > 0, y[i + 1], 0.5)), rows)
    return jnp.sort(jax.nn.silu(looped))


@pytest.mark.parametrize("where", ["stream:1", "host"])
def test_loops_sorts_and_slices_run_in_a_region(where):
    x = normal(0, (8, 256))
    assert_close(with_gradients(shunter.place(where)(awkward), x), with_gradients(awkward, x), 1e-5)


def test_a_scan_over_three_layers_has_the_same_gradients_with_activations_offloaded():
    def network(wrap, weights, x):
        layer = wrap(lambda x, weights: jnp.tanh(jnp.tanh(x @ weights["kernel"]) @ weights["kernel"].T))
        return jax.lax.scan(lambda x, kernel: (layer(x, {"kernel": kernel}), None), x, weights)[0]

    args = normal(0, (3, 256, 256), scale=0.06), normal(1, (512, 256))
    offloaded = functools.partial(network, functools.partial(shunter.remat, offload=True))
    with jax.default_matmul_precision("float32"):
        expected = with_gradients(functools.partial(network, lambda layer: layer), *args)
        assert_close(with_gradients(offloaded, *args), expected, 1e-5)
        gradient = jax.jit(jax.grad(lambda *args: offloaded(*args).sum())).lower(*args).compile()
    assert gradient.memory_analysis().host_temp_size_in_bytes >= 3 * args[1].nbytes


def test_lapack_runs_in_a_host_region():
    def root(x):
        return jnp.linalg.cholesky(x @ x.T + jnp.eye(len(x)))

    x = normal(0, (32, 32), scale=0.2)
    with jax.default_matmul_precision("float32"):
        assert_close(with_gradients(shunter.place("host")(root), x), with_gradients(root, x), 1e-5)


def draws(x):
    key = jax.random.key(0)
    whole = jax.random.poisson(key, 3.0, x.shape) + jax.random.randint(key, x.shape, 0, 9)
    return x * whole + jax.random.gamma(key, jnp.abs(x) + 1) + jax.random.beta(key, 2.0, 3.0, x.shape)


def looped(x):
    return jax.lax.scan(lambda carry, row: (jnp.tanh(carry + row), carry * row.sum()), x[0], x)[1]


def convolved(x):
    return jax.lax.conv(x.reshape(1, 4, 4, 4), x.reshape(4, 4, 2, 2), (1, 1), "SAME")


# `compute_on` alone cannot compile these. They take the decorator that places, and an 8 x 8 matrix.
ABORTING = {
    "random": lambda place, x: place(draws)(x),
    "expm": lambda place, x: place(jax.scipy.linalg.expm)(x),
    "ragged_dot": lambda place, x: place(jax.lax.ragged_dot)(x, jnp.stack([x, x.T]), jnp.array([3, 5])),
    "a sparse matmul": lambda place, x: place(lambda x: sparse.BCSR.fromdense(x, nse=64) @ x)(x),
    "an operand as a result": lambda place, x: sum(place(lambda x: (y := jnp.sin(x), y, x, y.T))(x)),
    "between transposes": lambda place, x: place(lambda x: jnp.sin(x.T) @ x)(x.T).T,
    "between convolutions": lambda place, x: convolved(place(jnp.sin)(convolved(x))),
    "twice, and once in vain": lambda place, x: jnp.where(
        jnp.arange(3).sum() > 0, place(looped)(x) + place(looped)(x), place(looped)(x.T)
    ),
    "in an unrolled loop": lambda place, x: jax.lax.fori_loop(
        0, 4, lambda _, x: place(looped)(x), x, unroll=2
    ),
    "in a cond that XLA drops": lambda place, x: jax.lax.cond(
        jnp.arange(3).sum() > 0, place(looped), jnp.sin, x
    ),
}


@pytest.mark.parametrize("name", ABORTING)
def test_what_aborts_compute_on_has_the_plain_values_in_a_host_region(name):
    x = normal(0, (8, 8), scale=0.3)
    with jax.default_matmul_precision("float32"):
        found, expected = (
            with_gradients(functools.partial(ABORTING[name], place), x)
            for place in (shunter.place("host"), lambda fn: fn)
        )
    assert_close(found, expected, 1e-4)
