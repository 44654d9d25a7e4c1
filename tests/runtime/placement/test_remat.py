import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import shunter
from tests.support.numerics import assert_close, normal, with_gradients

X, WEIGHTS = normal(0, (8, 4)), normal(1, (3, 4, 4))


def layer(x, weights):
    return jnp.tanh(jnp.tanh(x @ weights["kernel"]) @ weights["kernel"].T)


def scanned(layer):
    return lambda x, kernels: jax.lax.scan(lambda x, k: (layer(x, {"kernel": k}), None), x, kernels)[0]


def saved_types(fn, *args):
    pull_back = jax.make_jaxpr(lambda *args: jax.vjp(fn, *args)[1])(*args)
    return sorted((aval.shape, aval.memory_space.name) for aval in pull_back.out_avals)


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.dots_saveable])
def test_a_scan_over_three_layers_has_the_plain_gradients(offload, policy):
    wrapped = shunter.remat(layer, policy=policy, offload=offload)
    assert_close(
        with_gradients(scanned(wrapped), X, WEIGHTS), with_gradients(scanned(layer), X, WEIGHTS), 1e-5
    )


def test_activations_wait_on_the_host_and_parameters_stay():
    args = X, {"kernel": WEIGHTS[0]}
    assert saved_types(shunter.remat(layer), *args) == [((4, 4), "Device"), ((8, 4), "Device")]
    assert saved_types(shunter.remat(layer, offload=True), *args) == [((4, 4), "Device"), ((8, 4), "Host")]
    with_matmuls = shunter.remat(layer, policy=jax.checkpoint_policies.dots_saveable, offload=True)
    assert saved_types(with_matmuls, *args) == [((4, 4), "Device"), *[((8, 4), "Host")] * 3]
    module = shunter.remat(nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0)), offload=True)
    assert saved_types(lambda module, x: module(x), module, X) == [((4, 4), "Device"), ((8, 4), "Host")]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_offload_works_on_a_mesh_and_under_vmap(kind):
    def batched(layer):
        return jax.vmap(lambda x, kernel: layer(x, {"kernel": kernel}), (0, None))

    mesh = jax.make_mesh((4,), ("rows",), (kind,), devices=jax.devices()[:4])
    expected = with_gradients(batched(layer), X, WEIGHTS[0])
    x = jax.device_put(X, NamedSharding(mesh, jax.P("rows")))
    offloaded = batched(shunter.remat(layer, offload=True))

    def unsharded(x, kernel):
        y = offloaded(x, kernel)
        return jax.reshard(y, NamedSharding(mesh, jax.P())) if kind == AxisType.Explicit else y

    with jax.set_mesh(mesh):
        assert_close(with_gradients(unsharded, x, jax.device_put(WEIGHTS[0], jax.P())), expected, 1e-5)


def test_closed_over_values_get_gradients_and_static_arguments_stay_concrete():
    def power(wrap, x, scale):
        repeated = wrap(lambda x, times: jnp.sin(x * scale) ** int(times))
        return repeated(x, three)

    three = jnp.asarray(3)
    found = with_gradients(
        lambda *a: power(lambda f: shunter.remat(f, static_argnums=1, offload=True), *a), X, X[0]
    )
    assert_close(found, with_gradients(lambda *a: power(lambda f: f, *a), X, X[0]), 1e-6)


def test_bad_arguments_name_the_fix():
    with pytest.raises(TypeError, match="dots_saveable"):
        shunter.remat(layer, policy="dots")
    with pytest.raises(ValueError, match="the call has 1 positional"):
        shunter.remat(jnp.sin, static_argnums=1)(X)
    with pytest.raises(TypeError, match="submodules of a Flax module"):
        shunter.remat(layer, only="mlp")
