"""Swapping a part of a model keeps what it shares with the rest."""

import jax
import numpy as np
import optax
import pytest
from flax import linen, nnx

import shunter
from tests.support.numerics import assert_close
from tests.support.serving import ops_in
from tests.support.small_models import X, variables_of


def unchanged(module):
    return module


@pytest.mark.parametrize("shared", ["a kernel", "a module"])
def test_tied_weights_are_trained_as_one(shared):
    def trained(change):
        first, second = (nnx.Linear(8, 8, rngs=nnx.Rngs(seed)) for seed in (0, 1))
        second.kernel = first.kernel
        model = nnx.Sequential(change(first), second if shared == "a kernel" else first)
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        optimizer.update(model, nnx.jit(nnx.grad(lambda model: (model(X) ** 2).mean()))(model))
        return jax.tree.leaves(nnx.state(model))

    assert_close(trained(shunter.swap), trained(unchanged), 1e-6)


class Noisy(nnx.Module):
    def __init__(self, rngs):
        self.rngs, self.streams = rngs, nnx.data({"dropout": (rngs.dropout,)})

    def __call__(self):
        return jax.random.key_data(self.rngs.dropout()), jax.random.key_data(self.streams["dropout"][0]())


@pytest.mark.parametrize(
    "copy", [shunter.swap, shunter.remat, shunter.place("host")], ids=["swap", "remat", "place"]
)
def test_parts_that_share_rngs_draw_what_they_drew(copy):
    def draws(change):
        rngs = nnx.Rngs(dropout=0)
        parts = nnx.List([change(Noisy(rngs)), change(Noisy(rngs)), Noisy(rngs)])
        draw = nnx.jit(lambda parts: [part() for part in parts])
        first = draw(parts)
        with nnx.split_rngs(parts, splits=2):
            return first, nnx.vmap(draw)(parts)

    jax.tree.map(np.testing.assert_array_equal, draws(copy), draws(unchanged))


def test_state_that_a_swapped_copy_writes_reaches_the_model():
    ours, stock = (nnx.BatchNorm(8, rngs=nnx.Rngs(0)) for _ in range(2))
    nnx.jit(lambda norm: shunter.swap(norm)(X))(ours)
    stock(X)
    assert_close(ours.mean[...], stock.mean[...], 1e-6)


def given_twice(change):
    dense = linen.Dense(8)
    return linen.Sequential([change(dense), dense])


def inside_two_parts(change):
    dense = linen.Dense(8)
    return linen.Sequential([change(linen.Sequential([dense])), linen.Sequential([dense])])


def in_setup(change):
    class Model(linen.Module):
        def setup(self):
            self.dense = linen.Dense(8)
            self.again = change(self.dense)

        def __call__(self, x):
            return self.again(self.dense(x))

    return Model()


def in_a_compact_method(change):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            dense = linen.Dense(8)
            return dense(change(dense)(dense(x)))

    return Model()


@pytest.mark.parametrize("build", [given_twice, inside_two_parts, in_setup, in_a_compact_method])
def test_a_linen_module_that_is_used_twice_keeps_one_set_of_variables(build):
    ours, stock = build(shunter.swap), build(unchanged)
    variables = variables_of(stock)
    assert jax.tree.structure(variables_of(ours)) == jax.tree.structure(variables)
    assert ops_in(ours.apply, variables, X) == {"linear"}
    assert_close(ours.apply(variables, X), stock.apply(variables, X), 1e-6)
