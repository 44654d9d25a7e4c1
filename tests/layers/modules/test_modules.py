"""What the modules share with their Flax twins beyond the numbers: parameters, state and fallbacks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import shunter
from tests.support.numerics import assert_close, with_gradients
from tests.support.serving import drawn, kernel_calls, ops_in, stock_reasons
from tests.support.small_models import KEY, X, variables_of


def assert_equal(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_nnx_modules_make_flaxs_parameters_and_metadata():
    def state(api):
        rngs, metadata = nnx.Rngs(0), {"out_sharding": (None, "tensor"), "eager_sharding": False}
        modules = [
            api.Linear(8, 4, kernel_metadata=metadata, rngs=rngs),
            api.RMSNorm(8, rngs=rngs),
            api.MultiHeadAttention(2, 8, normalize_qk=True, rngs=rngs),
        ]
        return nnx.state(modules)

    ours = state(shunter.nnx)
    assert_equal(ours, state(nnx))
    assert nnx.get_partition_spec(ours)[0]["kernel"].get_value() == jax.P(None, "tensor")


def test_linen_modules_make_flaxs_parameters_and_logical_axes():
    def variables(api):
        class Model(linen.Module):
            @linen.compact
            def __call__(self, x):
                ones = linen.with_logical_partitioning(linen.initializers.ones, ("embed",))
                kernel = linen.with_logical_partitioning(linen.initializers.normal(), ("embed", "mlp"))
                x = api.Dense(8, kernel_init=kernel)(api.LayerNorm(scale_init=ones)(api.RMSNorm()(x)))
                return api.MultiHeadAttention(2, normalize_qk=True)(x)

        return Model().init(KEY, X)

    ours = variables(shunter.linen)
    assert_equal(ours, variables(linen))
    assert linen.get_partition_spec(ours)["params"]["Dense_0"]["kernel"] == jax.P("embed", "mlp")


@pytest.mark.parametrize(
    ("api", "function", "is_causal"),
    [
        (shunter.nnx, nnx.dot_product_attention, False),
        (shunter.nnx, nnx.dot_product_attention, True),
        (shunter.nnx, functools.partial(nnx.dot_product_attention_with_rope, rope=nnx.RoPE()), True),
        (shunter.nnx, lambda *args, **kwargs: nnx.dot_product_attention(*args, **kwargs), True),
        (nnx, shunter.nnx.dot_product_attention, True),
    ],
    ids=["plain", "is_causal", "rotary", "a user's function", "our function in Flax's module"],
)
def test_nnx_decoding_with_a_cache_equals_causal_attention(api, function, is_causal):
    ours, stock = (m.MultiHeadAttention(2, 8, attention_fn=function, rngs=nnx.Rngs(0)) for m in (api, nnx))
    expected = nnx.jit(lambda module: module(X, decode=False, is_causal=True))(stock)
    ours.init_cache(X.shape)
    step = nnx.jit(lambda module, x: module(x, decode=True, is_causal=is_causal))
    assert_close(jnp.concatenate([step(ours, X[:, [t]]) for t in range(5)], 1), expected, 1e-5)
    assert ours.cache_index[...] == 5


def test_one_causal_query_with_no_mask_over_its_cache_is_refused():
    cache = jnp.ones((2, 5, 2, 4))
    with pytest.raises(ValueError, match="To decode, pass is_causal=False"):
        shunter.nnx.dot_product_attention(cache[:, -1:], cache, cache, is_causal=True)


def test_linen_decoding_with_a_cache_equals_causal_attention():
    ours = shunter.linen.MultiHeadAttention(2, decode=True)
    variables, steps = ours.init(KEY, X), []
    expected = linen.MultiHeadAttention(2).apply(variables, X, mask=linen.make_causal_mask(X[..., 0]))
    step = jax.jit(functools.partial(ours.apply, mutable="cache"))
    for t in range(5):
        y, cache = step(variables, X[:, [t]])
        variables, steps = variables | cache, [*steps, y]
    assert_close(jnp.concatenate(steps, 1), expected, 1e-5)


def test_weights_are_sown_as_flax_sows_them():
    def of_nnx(api):
        module = api.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
        return nnx.capture(module, nnx.Intermediate)(X, sow_weights=True)

    def of_linen(api):
        module = api.MultiHeadAttention(2)
        return jax.jit(lambda v: module.apply(v, X, sow_weights=True, mutable="intermediates"))(
            variables_of(module)
        )

    for run, ours, stock in ((of_nnx, shunter.nnx, nnx), (of_linen, shunter.linen, linen)):
        actual = run(ours)
        assert jax.tree.leaves(actual)[1].shape == (2, 2, 5, 5)
        assert_close(actual, run(stock), 1e-6)


@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout_has_flaxs_distribution(broadcast):
    # With equal scores and one-hot values, the result is the matrix of weights.
    zeros, values = jnp.zeros((2, 64, 1, 64)), jnp.broadcast_to(jnp.eye(64)[:, None], (2, 64, 1, 64))
    weights = 64 * shunter.linen.dot_product_attention(
        zeros, zeros, values, dropout_rate=0.25, dropout_rng=KEY, broadcast_dropout=broadcast
    )
    np.testing.assert_allclose(np.unique(weights), [0, 1 / 0.75], rtol=1e-6)
    assert np.mean(weights == 0) == pytest.approx(0.25, abs=0.03)
    assert np.array_equal(weights[0], weights[1]) == broadcast


def test_nnx_dropout_draws_anew_for_each_call_and_stops_in_eval():
    ours, stock = (
        api.MultiHeadAttention(2, 8, dropout_rate=0.5, decode=False, deterministic=False, rngs=nnx.Rngs(0))
        for api in (shunter.nnx, nnx)
    )
    assert not np.allclose(ours(X), ours(X))
    ours.eval()
    assert_close(ours(X), stock(X, deterministic=True), 1e-5)


def test_dropout_is_served_by_the_fused_backend():
    module = shunter.linen.MultiHeadAttention(1, dropout_rate=0.1, deterministic=False, dtype=jnp.bfloat16)
    x = jax.ShapeDtypeStruct((1, 128, 64), jnp.bfloat16)
    variables = jax.eval_shape(module.init, KEY, x)
    with shunter.options(interpret=True), jax.set_mesh(shunter.mesh(devices=jax.devices()[:1])):
        calls = kernel_calls(functools.partial(module.apply, rngs=KEY), variables, x)
    assert {call.implementation for call in calls if call.op == "attention"} == {"mosaic_gpu"}


def halved_attention(query, key, value):
    return linen.dot_product_attention(query, key, value) / 2


@pytest.mark.parametrize(
    ("name", "settings", "call", "reason"),
    [
        ("LayerNorm", {}, {"mask": X > -1}, "mask"),
        ("RMSNorm", {"dtype": jnp.complex64}, {}, "complex64"),
        ("Dense", {"features": 3, "precision": "highest"}, {}, "precision"),
        ("Dense", {"features": 3, "dot_general": functools.partial(jax.lax.dot_general)}, {}, "dot_general"),
        ("DenseGeneral", {"features": 3, "batch_dims": (0,)}, {}, "batch of weights"),
        ("MultiHeadAttention", {"num_heads": 2}, {"sow_weights": True}, "sowing"),
        ("MultiHeadAttention", {"num_heads": 2, "attention_fn": halved_attention}, {}, "halved_attention"),
    ],
)
def test_an_option_with_no_kernel_takes_the_stock_path_with_a_reason(name, settings, call, reason):
    ours, stock = (
        functools.partial(getattr(api, name)(**settings).apply, **call) for api in (shunter.linen, linen)
    )
    variables = variables_of(getattr(linen, name)(**settings))
    np.testing.assert_allclose(jax.jit(ours)(variables, X), jax.jit(stock)(variables, X), atol=1e-5)
    assert reason in stock_reasons(ours, variables, X)
    with shunter.options(strict=True), pytest.raises(shunter.FallbackError, match=reason):
        ours(variables, X)


def test_a_norm_over_a_named_axis_still_averages_over_it():
    ours, stock = (api.LayerNorm(8, axis_name="i", rngs=nnx.Rngs(0)) for api in (shunter.nnx, nnx))
    assert_close(jax.vmap(ours, axis_name="i")(X), jax.vmap(stock, axis_name="i")(X), 1e-6)


def test_linear_gives_the_out_sharding_that_is_asked_for():
    ours, stock = (api.Linear(8, 4, rngs=nnx.Rngs(0)) for api in (shunter.nnx, nnx))
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "tensor"))), shunter.options(strict=True):
        x, wanted = jax.device_put(X, jax.P("data", None, "tensor")), jax.P("data", None, "tensor")
        actual, expected = (jax.jit(lambda m, x: m(x, out_sharding=wanted))(m, x) for m in (ours, stock))
    assert actual.sharding == expected.sharding
    assert_close(actual, expected, 1e-6)


def test_gated_mlps_equal_three_linear_layers():
    def plain(kernels, x):
        gate, up, down = (kernels[name]["kernel"] for name in ("gate", "up", "down"))
        return (jax.nn.gelu(x @ gate) * (x @ up)) @ down

    graph, state = nnx.split(shunter.nnx.GatedMLP(8, 12, 3, activation="gelu", rngs=nnx.Rngs(0)))
    kernels, module = nnx.to_pure_dict(state), shunter.linen.GatedMLP(12, 3, activation="gelu")
    assert jax.eval_shape(module.init, KEY, X)["params"] == jax.eval_shape(lambda: kernels)
    for ours in (lambda p, x: nnx.merge(graph, p)(x), lambda p, x: module.apply({"params": p}, x)):
        assert ops_in(ours, kernels, X) == {"gated_mlp"}
        assert_close(with_gradients(ours, kernels, X), with_gradients(plain, kernels, X), 1e-5)


def test_our_function_fits_attention_fn():
    mask = linen.make_causal_mask(X[..., 0])
    stock = linen.MultiHeadAttention(2)
    ours = functools.partial(stock.clone(attention_fn=shunter.linen.dot_product_attention).apply, mask=mask)
    variables = variables_of(stock)
    assert ops_in(ours, variables, X) == {"attention"}
    assert_close(ours(variables, X), stock.apply(variables, X, mask=mask), 1e-5)

    build = functools.partial(nnx.MultiHeadAttention, 2, 8, decode=False)
    ours = build(attention_fn=shunter.nnx.dot_product_attention, rngs=nnx.Rngs(0))
    assert ops_in(lambda x: ours(x), X) == {"attention"}
    assert_close(ours(X, mask=mask), build(rngs=nnx.Rngs(0))(X, mask=mask), 1e-5)


@pytest.mark.parametrize(
    "layer",
    [functools.partial(nnx.LoRALinear, lora_rank=2, use_bias=False), nnx.Linear],
    ids=["lora", "bias"],
)
def test_a_gated_mlp_calls_a_layer_that_was_put_in(layer):
    mlp = shunter.nnx.GatedMLP(8, 12, rngs=nnx.Rngs(0))
    mlp.up = layer(8, 12, rngs=nnx.Rngs(1))
    mlp = drawn(mlp)

    def plain(mlp, x):
        return (jax.nn.silu(x @ mlp.gate.kernel[...]) * mlp.up(x)) @ mlp.down.kernel[...]

    assert_close(with_gradients(lambda mlp, x: mlp(x), mlp, X), with_gradients(plain, mlp, X), 1e-5)
    assert "its up is not a plain Linear" in stock_reasons(lambda x: mlp(x), X)


@pytest.mark.parametrize("split", [jax.P("tensor"), jax.P(None, None, "tensor")])
def test_a_split_kernel_may_have_several_axes_on_both_sides(split):
    ours, stock = (
        api.LinearGeneral((2, 5), (2, 3), axis=(0, 1), rngs=nnx.Rngs(0)) for api in (shunter.nnx, nnx)
    )
    expected = stock(X)
    with jax.set_mesh(jax.make_mesh((2,), ("tensor",))), shunter.options(strict=True):
        ours.kernel.set_value(jax.device_put(ours.kernel[...], split))
        assert_close(jax.jit(lambda m, x: m(x))(ours, X), expected, 1e-6)
