"""The CuTe kernels of `linear_cross_entropy`, on a Hopper GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shunter import ops
from shunter.layers.ops.linear_cross_entropy import cutlass, xla
from shunter.layers.ops.linear_cross_entropy.objective import Objective
from tests.support import stock_passes as stock
from tests.support.numerics import (
    assert_as_accurate,
    assert_close,
    normal,
    with_gradients,
)
from tests.support.op_checks import (
    assert_both_passes_repeat,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cutlass_and_true_float32")]

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
EVERYTHING = {"soft_cap": 3.0, "z_loss": 0.01, "label_smoothing": 0.1}


@pytest.mark.parametrize(
    ("vocabulary", "dtype", "settings"),
    [
        (128256, BF16, {}),
        (50257, BF16, EVERYTHING | {"reduction": "none"}),
        (50257, F32, EVERYTHING | {"reduction": "sum"}),
        (77, F16, {"reduction": "none"}),
    ],
)
def test_loss(vocabulary, dtype, settings):
    *args, labels = stock.loss_inputs((3, 43), 64, vocabulary, dtype)
    ours = functools.partial(ops.linear_cross_entropy, labels=labels, chunk_size=48, **settings)
    plain = functools.partial(stock.cross_entropy, labels=labels, **settings)
    with jax.enable_x64(True):  # A float32 sum over a whole vocabulary is too rough to be the truth.
        exact = with_gradients(plain, *(np.asarray(arg, np.float64) for arg in args))
    assert_as_accurate(with_gradients(ours, *args), with_gradients(plain, *args), exact)


@pytest.mark.parametrize(
    ("vocabulary", "dtype", "settings"),
    [(128256, BF16, {"reduction": "sum"}), (50257, F32, EVERYTHING | {"reduction": "none"})],
)
def test_loss_with_a_bias(vocabulary, dtype, settings):
    """The first has more logits in a row than shared memory holds, so the bias is added in both sweeps."""
    *args, labels = stock.loss_inputs((3, 43), 64, vocabulary, dtype)
    args, settings = (*args, normal(4, (vocabulary,), dtype)), settings | {"weights": abs(normal(3, (3, 43)))}

    def run(loss, *args, **more):
        return with_gradients(lambda x, w, bias: loss(x, w, labels, bias=bias, **settings, **more), *args)

    with jax.enable_x64(True):
        exact = run(stock.cross_entropy, *(np.asarray(arg, np.float64) for arg in args))
    ours = run(ops.linear_cross_entropy, *args, chunk_size=48)
    assert_close(ours[0], exact[0], 1e-3 if dtype == BF16 else 3e-6)  # One sum's error is a matter of luck.
    assert_as_accurate(ours[1], run(stock.cross_entropy, *args)[1], exact[1])


def test_the_mean_loss_in_float16():
    """Over 256 batches, since the error of one mean is a single draw, which may be near 0 by chance."""
    *args, labels = stock.loss_inputs((256, 129), 64, 77, F16)

    def means(loss):
        return lambda hidden, table: jax.lax.map(lambda one: loss(one[0], table, one[1]), (hidden, labels))

    ours, plain = (
        means(functools.partial(ops.linear_cross_entropy, chunk_size=48)),
        means(stock.cross_entropy),
    )
    with jax.enable_x64(True):
        exact = with_gradients(plain, *(np.asarray(arg, np.float64) for arg in args))
    assert_as_accurate(with_gradients(ours, *args), with_gradients(plain, *args), exact)


def test_the_softmax_pass_on_one_part_of_a_split_vocabulary():
    """Labels lie before the part, in it, in its padding and after it."""
    logits, weights = normal(0, (64, 5120), scale=3.0), normal(1, (64,))
    labels = np.linspace(-5000, 9000, 64, dtype=np.int32)
    labels[:4] = -1, 0, 4999, 5000

    @functools.partial(jax.jit, static_argnums=0)
    def both_sweeps(backend, logits):
        sweep = functools.partial(
            backend.softmax_pass, columns=5000, objective=Objective(15000, **EVERYTHING)
        )
        statistics = sweep(logits, labels, None, None)[1]
        return statistics, sweep(logits, labels, weights, statistics.log_sum + 1)[0]

    assert_close(both_sweeps(cutlass, logits), both_sweeps(xla, logits), 1e-5)


@pytest.mark.parametrize("soft_cap", [None, 30.0])
def test_loss_with_huge_logits(soft_cap):
    hidden, table, labels = stock.loss_inputs((48,), 64, 1000)
    ours, plain = (
        functools.partial(fn, labels=labels, soft_cap=soft_cap)
        for fn in (ops.linear_cross_entropy, stock.cross_entropy)
    )
    assert_close(with_gradients(ours, 100 * hidden, table), with_gradients(plain, 100 * hidden, table), 1e-4)


def test_200_runs_are_bit_equal():
    *args, labels = stock.loss_inputs((300,), 64, 128256, BF16)
    assert_both_passes_repeat(functools.partial(ops.linear_cross_entropy, labels=labels), *args)
