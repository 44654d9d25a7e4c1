"""Frozen weights have no gradient, no optimizer state and no place in a checkpoint."""

import dataclasses
import functools
import json
import shutil

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import shunter
from shunter.launch.errors import UsageError
from shunter.launch.train.model_source import ModelSource
from shunter.launch.train.state import name_of
from tests.support.runs import SMALL, column, small_step, train, write_small_model

# Part of one block, none of the other, and one weight outside the blocks.
TRAINED = {"layers.1.mlp.up_proj.kernel", "layers.1.self_attn.q_proj.kernel", "norm.scale"}


def is_trained(path, _):
    return ".".join(map(str, path)) in TRAINED


PARTLY = dataclasses.replace(SMALL, config=dataclasses.replace(SMALL.config, layers=2), trainable=is_trained)


def names(tree):
    return {name_of(path) for path, _ in jax.tree.leaves_with_path(tree)}


@pytest.mark.parametrize(
    "way",
    [
        {"accumulate": 2},
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param(
            {"devices": 2, "accumulate": 2, "offload": ("optimizer", "activations")}, marks=pytest.mark.slow
        ),
    ],
    ids=["accumulated", "plain", "offloaded-on-a-mesh"],
)
def test_a_step_is_that_of_optax_on_the_trained_weights_alone(way):
    step = small_step(source=PARTLY, batch=4, seq=8, clip=0.01, weight_decay=0, **way)
    state, frozen, batch = step.first_state(), step.first_weights(step.abstract_frozen), step.random_batch()
    assert names(state["params"]) == names(state["optimizer"].mu) == names(state["optimizer"].nu) == TRAINED

    model = shunter.Llama(PARTLY.config, rngs=nnx.Rngs(0))
    nnx.update(model, *jax.tree.map(np.array, (state["params"], frozen)))
    graph, params, rest = nnx.split(model, is_trained, ...)
    rows = {name: np.reshape(np.array(array), (4, 8)) for name, array in batch.items()}
    tx = optax.chain(optax.clip_by_global_norm(0.01), optax.adam(1e-3, b2=0.95))

    @jax.jit
    def expected(params):
        loss, gradients = jax.value_and_grad(lambda p: nnx.merge(graph, p, rest).loss(**rows))(params)
        updates, moments = tx.update(gradients, tx.init(params))
        return loss, optax.tree.norm(gradients), optax.apply_updates(params, updates), moments[1][0].mu

    state, metrics = step.compile()(state, frozen, batch, np.float32(1e-3))
    ours = metrics["loss"], metrics["grad_norm"], state["params"], state["optimizer"].mu
    assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-7)
    jax.tree.map(assert_close, jax.tree.leaves(ours), jax.tree.leaves(expected(params)))
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(frozen))


def test_a_frozen_weight_costs_no_gradient_matmul():
    def matmuls(trainable):
        step = small_step(source=dataclasses.replace(SMALL, trainable=trainable), batch=1, seq=8, stock=True)
        with step.scope():
            return step.jitted.lower(*step.abstract_arguments).as_text().count("stablehlo.dot_general")

    assert matmuls(nnx.Param) - matmuls(nnx.Not(nnx.PathContains("mlp"))) == 3


@pytest.mark.slow
def test_a_run_saves_only_what_it_trains_and_resumes_on_the_same_frozen_weights(tmp_path):
    source = ModelSource.find(write_small_model(tmp_path / "model"))
    source = dataclasses.replace(source, trainable=nnx.PathContains("up_proj"))
    run = functools.partial(train, tmp_path / "run", source=source, steps=4, save_every=2, stock=True)
    assert run() == 0
    leaves = json.loads((tmp_path / "run/checkpoints/00000004/checkpoint.json").read_text())["leaves"]
    saved = {f"{part}.layers.0.mlp.up_proj.kernel" for part in ("params", "optimizer.mu", "optimizer.nu")}
    assert set(leaves) == saved | {"step", "optimizer.count"}

    losses = column(tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints/00000004")
    assert run() == 0
    assert column(tmp_path / "run") == losses

    model = shunter.Llama.from_pretrained(source.name)
    model.norm.scale[...] *= 2
    shutil.rmtree(source.name)
    model.save_pretrained(source.name)
    with pytest.raises(UsageError, match="it began with other weights"):
        run(steps=6)
