"""The mixture-of-experts layers, against a loop over tokens in NumPy."""

import jax
import numpy as np
import pytest
import scipy.special
from flax import nnx

import shunter
from shunter.layers.modules.router import route
from tests.support.numerics import assert_close, normal, relative_error

X = normal(0, (4, 5, 8))
MASK = np.arange(5) < np.array([[5], [2], [0], [4]])


def mlp(x, gate, up, down):
    return (x @ gate * scipy.special.expit(x @ gate) * (x @ up)) @ down


def by_hand(weights, scoring, renormalize):
    out, rows = np.zeros(X.shape), []
    for row, tokens in enumerate(np.float64(X)):
        counts, importance, z = np.zeros(6), np.zeros(6), 0.0
        for place, x in enumerate(tokens[: MASK[row].sum()]):
            logits = x @ weights["router"]
            scores = (scipy.special.softmax if scoring == "softmax" else scipy.special.expit)(logits)
            best = np.argsort(logits)[-2:]
            for expert in best:
                share = scores[expert] / (scores[best].sum() if renormalize else 1)
                out[row, place] += share * mlp(x, *(weights[name][expert] for name in ("gate", "up", "down")))
            counts[best] += 0.5
            importance += scores / scores.sum()
            z += scipy.special.logsumexp(logits) ** 2
        if length := MASK[row].sum():
            rows.append([6 * counts @ importance / length**2, z / length, counts.max() / length])
    return out, *np.mean(rows, 0)


@pytest.mark.parametrize(("scoring", "renormalize"), [("softmax", False), ("sigmoid", True)])
def test_results_and_losses_leave_padding_out(scoring, renormalize):
    layer = shunter.nnx.MoE(8, 16, 6, 2, scoring=scoring, renormalize=renormalize, rngs=nnx.Rngs(0))
    x = np.where(MASK[..., None], X, np.nan)
    out, losses = nnx.jit(lambda layer: layer(x, MASK, return_losses=True))(layer)
    weights = jax.device_get(nnx.to_pure_dict(nnx.state(layer)))
    assert_close((out, *losses), by_hand(weights, scoring, renormalize), 1e-5)


def test_linen_has_the_same_parameters_and_the_shared_expert_is_added():
    layer = shunter.nnx.MoE(8, 16, 6, 2, shared_hidden=12, rngs=nnx.Rngs(0))
    weights = jax.device_get(nnx.to_pure_dict(nnx.state(layer)))
    shared = mlp(np.float64(X), *(weights["shared"][name]["kernel"] for name in ("gate", "up", "down")))
    twin = jax.jit(shunter.linen.MoE(16, 6, 2, shared_hidden=12).apply)({"params": weights}, X, MASK)
    assert_close(
        [twin, nnx.jit(type(layer).__call__)(layer, X, MASK)],
        [by_hand(weights, "softmax", True)[0] + shared * MASK[..., None]] * 2,
        1e-5,
    )


@pytest.mark.slow
def test_gradients_add_up_over_micro_batches_and_are_the_same_on_a_mesh():
    @nnx.jit
    @nnx.grad
    def gradients(layer, x, mask):
        out, losses = layer(x, mask, return_losses=True)
        return (out**2).sum() + mask.any(1).sum() * (losses.balance + losses.z)

    layer = shunter.nnx.MoE(8, 16, 6, 2, shared_hidden=8, rngs=nnx.Rngs(0))
    x = np.where(MASK[..., None], X, np.nan)
    whole, *halves = (gradients(layer, x[rows], MASK[rows]) for rows in (slice(4), slice(2), slice(2, 4)))
    assert_close(jax.tree.map(np.add, *halves), whole, 1e-5)
    with jax.set_mesh(mesh := shunter.mesh(fsdp=2, expert=2, tensor=2)):
        layer = shunter.shard(layer, mesh)
        assert layer.gate[...].sharding.spec == jax.P("expert", None, "fsdp")
        assert_close(gradients(layer, *shunter.shard_batch((x, MASK), mesh)), whole, 1e-5)


def test_swap_puts_the_experts_in_fp8():
    layer, twin = shunter.nnx.MoE(8, 16, 6, 2, rngs=nnx.Rngs(0)), shunter.linen.MoE(16, 6, 2)
    weights = jax.device_get(nnx.to_pure_dict(nnx.state(layer)))
    found = jax.jit(lambda layer: layer(X, MASK))(shunter.swap(layer, quantize="fp8"))
    assert 0.01 < relative_error(found, by_hand(weights, "softmax", True)[0]) < 0.15
    assert_close(jax.jit(shunter.swap(twin, quantize="fp8").apply)({"params": weights}, X, MASK), found, 1e-5)


def test_a_token_cannot_choose_more_experts_than_there_are():
    with pytest.raises(ValueError, match="from 1 to all 2 of the experts"):
        shunter.nnx.MoE(8, 16, 2, 6, rngs=nnx.Rngs(0))


def test_stacked_layers_have_their_experts_split_too():
    layers = nnx.vmap(lambda rngs: shunter.nnx.MoE(8, 16, 4, 2, rngs=rngs))(
        nnx.Rngs(jax.random.split(jax.random.key(0)))
    )
    layers = shunter.shard(layers, shunter.mesh(expert=4, fsdp=2))
    assert layers.gate[...].sharding.spec == jax.P(None, "expert", None, "fsdp")


def test_sigmoids_that_are_all_tiny_are_still_renormalised():
    logits = np.float32([[-200, -201, -300]])
    _, weights, _ = route(
        np.ones((1, 1), np.float32), logits, None, top=2, renormalize=True, scoring="sigmoid"
    )
    np.testing.assert_allclose(weights, [scipy.special.softmax([0, -1])], rtol=1e-5)
