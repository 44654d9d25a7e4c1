"""The Mosaic TPU kernels of the loss in the interpreter, on two cores, with its race detector on."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shunter
from shunter import ops
from shunter.runtime import options
from tests.support import stock_passes as stock
from tests.support.numerics import assert_close, normal, with_gradients
from tests.support.op_checks import assert_right_on_tpu, slow

pytestmark = pytest.mark.usefixtures("small_tpu_and_no_race")

BF16, F32 = jnp.bfloat16, jnp.float32
EVERYTHING = {"soft_cap": 3.0, "z_loss": 0.01, "label_smoothing": 0.1}


@pytest.mark.parametrize(
    ("vocabulary", "dtype", "settings"),
    [(1301, F32, EVERYTHING), slow(1301, BF16, {"reduction": "none"}), slow(77, F32, {"reduction": "sum"})],
)
def test_loss(vocabulary, dtype, settings):
    *args, labels = stock.loss_inputs((3, 130), 40, vocabulary, dtype)

    def weighted(loss):
        return lambda hidden, table, weights: loss(hidden, table, labels, weights=weights, **settings)

    assert_right_on_tpu(
        *map(weighted, (ops.linear_cross_entropy, stock.cross_entropy)), *args, abs(normal(3, (3, 130)))
    )


@pytest.mark.slow
@pytest.mark.parametrize("soft_cap", [None, 30.0])
def test_loss_with_huge_logits(soft_cap):
    hidden, table, labels = stock.loss_inputs((48,), 64, 600)
    ours, plain = (
        functools.partial(fn, labels=labels, soft_cap=soft_cap)
        for fn in (ops.linear_cross_entropy, stock.cross_entropy)
    )
    assert_close(with_gradients(ours, 100 * hidden, table), with_gradients(plain, 100 * hidden, table), 1e-4)


@pytest.mark.slow
def test_loss_with_garbage_where_a_token_does_not_count():
    hidden, table, labels = stock.loss_inputs((20,), 16, 44)
    dirty, weights = stock.with_garbage(hidden, labels)
    ours, plain = (
        functools.partial(fn, labels=labels, weights=weights)
        for fn in (ops.linear_cross_entropy, stock.cross_entropy)
    )
    assert_close(with_gradients(ours, dirty, table), with_gradients(plain, hidden, table), 1e-5)


@pytest.mark.slow
def test_loss_on_a_split_vocabulary():
    hidden, table, labels = stock.loss_inputs((4, 6), 16, 44)
    ours, plain = (
        functools.partial(fn, labels=labels, **EVERYTHING)
        for fn in (ops.linear_cross_entropy, stock.cross_entropy)
    )
    expected, mesh = with_gradients(plain, hidden, table), shunter.mesh(tensor=2, devices=jax.devices()[:2])
    with jax.set_mesh(mesh), shunter.options(axes={"vocab": "tensor"}):
        assert_close(
            with_gradients(ours, hidden, jax.device_put(table, NamedSharding(mesh, P("tensor")))),
            expected,
            1e-5,
        )


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x: ops.linear_cross_entropy(x[0], x[0], jnp.arange(8), quantize="fp8"), "no FP8"),
        (lambda x: ops.linear_cross_entropy(x[0], x[0], jnp.arange(8), bias=x[0, 0]), "no bias"),
    ],
)
def test_what_a_kernel_cannot_take_falls_back_with_the_reason(call, reason):
    with pytest.raises(shunter.FallbackError, match=reason):
        jax.eval_shape(call, jax.ShapeDtypeStruct((8, 8, 8), F32))


def test_with_several_chips_and_no_mesh_a_default_kernel_steps_back():
    chip = jax.sharding.AbstractDevice("TPU v5 lite", 1, "tpu")
    args = (
        jax.ShapeDtypeStruct((8, 8), F32),
        jax.ShapeDtypeStruct((8, 8), F32),
        jax.ShapeDtypeStruct((8,), jnp.int32),
    )
    with (
        options.restored(options.Options(strict=True)),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)),
        pytest.raises(shunter.FallbackError, match=r"call it under jax\.set_mesh"),
    ):
        jax.eval_shape(ops.linear_cross_entropy, *args)
