"""The bfloat16 loss whose first matmul writes exponentials: where it serves, and its values on a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shunter import ops
from shunter.layers.ops.linear_cross_entropy import exponentials
from shunter.layers.ops.linear_cross_entropy.objective import Objective
from tests.support import stock_passes as stock
from tests.support.hopper import cute_kernels, lower_for_hopper
from tests.support.numerics import (
    assert_200_runs_are_bit_equal,
    assert_as_accurate,
    assert_close,
    normal,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("cutlass_and_true_float32")

BF16 = jnp.bfloat16
# Three chunks, the last one padded. Tiles overhang the rows, the words and the features.
TOKENS, CHUNK, FEATURES, WORDS = 701, 243, 520, 50257


def ours(hidden, table, weights, labels, **settings):
    return ops.linear_cross_entropy(
        hidden, table, labels, weights=weights, reduction="sum", chunk_size=CHUNK, **settings
    )


unfused = functools.partial(ours, implementation="xla")


def plain(hidden, table, weights, labels):
    return stock.cross_entropy(hidden, table, labels, weights=weights, reduction="sum")


@functools.partial(jax.jit, static_argnums=0)
def gradients(loss, *args):
    """That of the weights is each token's loss."""
    return jax.grad(loss, (0, 1, 2))(*args)


@pytest.fixture(scope="module")
def inputs():
    hidden, table, labels = stock.loss_inputs((TOKENS,), FEATURES, WORDS, BF16)
    padded = jax.ShapeDtypeStruct((WORDS + -WORDS % 128, FEATURES), BF16)
    assert exponentials.serves(Objective(WORDS), CHUNK, padded)
    return hidden, table.astype(BF16).astype(jnp.float32), np.abs(normal(3, (TOKENS,))), labels


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "settings", "fused"),
    [(BF16, {}, True), (jnp.float16, {}, False), (BF16, {"z_loss": 1e-4}, False)],
)
def test_it_compiles_for_the_plain_loss_in_bfloat16_alone(dtype, settings, fused):
    pytest.importorskip("cutlass", reason="needs the cutlass extra")
    loss = functools.partial(ops.linear_cross_entropy, labels=np.zeros(CHUNK, int), **settings)
    shapes = (jax.ShapeDtypeStruct((rows, FEATURES), dtype) for rows in (CHUNK, WORDS))
    assert len(cute_kernels(lower_for_hopper(jax.grad(loss, (0, 1)), *shapes))) == 1 + fused


def scaled(factor):
    return lambda hidden, table, labels: (hidden * factor, table)


def confident(hidden, table, labels):
    return hidden + (5 * table[labels]).astype(BF16), table


def moved(offset):
    """Adds `offset` to every logit. GPT-2's lie near -100."""
    return lambda hidden, table, labels: (hidden.at[:, 0].set(offset), table.at[:, 0].set(1))


CHANGES = {
    "ordinary": scaled(1),
    "some rows are rescaled": scaled(2.5),
    "all rows are rescaled": scaled(30),
    "logits round by more than exp's range": scaled(2**14),
    "confident": confident,
    "far below zero": moved(-150),
    "far above zero": moved(150),
}


@pytest.mark.gpu
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_gradients_and_each_tokens_loss(inputs, change):
    hidden, table, weights, labels = inputs
    args = *change(hidden, table, labels), weights
    exact = gradients(plain, *stock.widened(args), labels)
    found = gradients(ours, *args, labels)
    assert_as_accurate(found, gradients(plain, *args, labels), exact)
    # The rounding of large logits would hide a fault there, so compare with what rounds them alike too.
    assert_close(found, gradients(unfused, *args, labels), 1e-2)


@pytest.mark.gpu
def test_the_sum_is_that_of_the_pass_over_the_logits(inputs):
    *args, labels = inputs
    loss = functools.partial(ours, labels=labels)
    assert_close(with_gradients(loss, *args)[0], jax.jit(loss)(*args), 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("unit", [2.0**-50, 2.0**50])
def test_weights_far_from_1_only_scale_the_gradients(inputs, unit):
    hidden, table, weights, labels = inputs
    near, far = (gradients(ours, 2 * hidden, table, weights * x, labels)[:2] for x in (1, unit))
    assert_close([np.asarray(x, np.float64) / unit for x in far], near, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["label", "hidden", "table"])
def test_an_impossible_label_or_a_nan_shows(inputs, fault):
    hidden, table, weights, labels = inputs
    if fault == "label":
        labels = jnp.asarray(labels).at[300].set(WORDS)
    elif fault == "hidden":
        hidden = hidden.at[300, 7].set(jnp.nan)
    else:
        table = table.at[WORDS - 2, 7].set(jnp.nan)
    d_hidden, d_table, _ = gradients(ours, hidden, table, weights, labels)
    assert jnp.isnan(d_hidden[300]).all()
    assert jnp.isnan(d_table).any(1).all()


@pytest.mark.gpu
def test_200_runs_are_bit_equal(inputs):
    hidden, *rest = inputs
    assert_200_runs_are_bit_equal(gradients, ours, *jax.device_put((2.5 * hidden, *rest)))


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"z_loss": 1e-4}, {"quantize": "fp8"}])
def test_a_token_that_does_not_count_changes_no_bit(settings):
    """With exponentials, with the softmax pass, and in FP8."""
    hidden, table, labels = stock.loss_inputs((TOKENS,), 512, WORDS, BF16)
    dirty, weights = stock.with_garbage(hidden, labels)
    run = jax.jit(jax.value_and_grad(lambda *args: ours(*args, weights, labels, **settings), (0, 1)))
    assert_close(run(dirty, table), run(hidden, table), 0)
