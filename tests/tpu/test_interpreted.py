"""The Mosaic TPU kernels in the interpreter, on two cores, with its race detector on."""

import dataclasses
import functools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shunter
from shunter import ops
from shunter.layers.ops.attention.masking import Band, Masks, visible
from shunter.layers.ops.attention.mosaic_tpu import schedule
from shunter.layers.ops.tpu import chip as tpu_chip
from shunter.runtime import options
from tests.layers.ops.attention.cases import CASES, assert_documents_are_independent, documents
from tests.support import stock_passes as stock
from tests.support.numerics import assert_as_accurate, assert_close, normal, with_gradients

BF16, F32 = jnp.bfloat16, jnp.float32
EVERYTHING = {"soft_cap": 3.0, "z_loss": 0.01, "label_smoothing": 0.1}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def small_chip_and_no_race(monkeypatch, capfd):
    # With so little VMEM the tiles are the smallest, and small tests have several.
    monkeypatch.setattr(tpu_chip, "INTERPRETED", tpu_chip.Chip(cores=2, vmem_bytes=9 << 19))
    detecting = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2, random_seed=0)
    with (
        shunter.options("mosaic_tpu", strict=True, interpret=True),
        pltpu.force_tpu_interpret_mode(detecting),
    ):
        yield
    printed = "".join(capfd.readouterr())
    assert "RACE DETECTED" not in printed and "non-zero count" not in printed


def assert_right(op, plain, *args):
    ours, exact = with_gradients(op, *args), with_gradients(plain, *stock.widened(args))
    if args[0].dtype == F32:
        assert_close(ours, exact, 1e-5)
    else:
        assert_as_accurate(ours, with_gradients(plain, *args), exact)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name != "deterministic"])  # Here all are.
def test_attention(name):
    # TPUs have no float16, so that case is the one for float32.
    dtype = F32 if CASES[name].dtype == jnp.float16 else None
    with shunter.options(strict=False):
        CASES[name].assert_right("mosaic_tpu", dtype)


@pytest.mark.slow
def test_attention_with_a_mask_that_broadcasts_over_queries():
    mask = np.random.default_rng(0).random((2, 1, 1, 150)) < np.linspace(1.5, -0.3, 150)
    dataclasses.replace(CASES["causal"], queries=150, batch=2, options={"mask": mask}).assert_right(
        "mosaic_tpu"
    )


@pytest.mark.slow
def test_documents_are_independent():
    assert_documents_are_independent("mosaic_tpu", 140)


@pytest.mark.parametrize(
    ("masks", "band"),
    [
        (Masks(query_segments=(ids := documents(64, 4, 2)), key_segments=ids), Band(right=0)),
        (Masks(key_lengths=np.int32([0, 21])), Band(17, 3)),
        (Masks(dense=(ids[:, :, None] == ids[:, None])[:, None]), Band()),
    ],
)
def test_the_table_lists_just_the_blocks_that_are_not_empty(masks, band):
    table = jax.jit(
        lambda: schedule.Table.of(schedule.block_kinds(masks, band, schedule.Tiling(8, 4), 64, 64))
    )()
    seen = jax.jit(lambda: visible(masks, band, jnp.arange(64), jnp.arange(64)))()
    blocks = np.asarray(seen).reshape(16, 8, 16, 4)
    for row, entries, count in zip(
        blocks, np.asarray(table.entries).reshape(16, 16), table.counts.tolist(), strict=True
    ):
        (wanted,) = row.any((0, 2)).nonzero()
        assert entries[:count].tolist() == (2 * wanted + row.all((0, 2))[wanted]).tolist()
        # A step past the count names the block that is there already, so nothing is fetched.
        assert len(set(entries[max(count - 1, 0) :] // 2)) == 1


@pytest.mark.parametrize(
    ("shape", "dtype", "operands"),
    [((3, 101, 200), BF16, 3), slow((37, 1001), F32, 2), slow((1, 20), BF16, 1)],
)
def test_rms_norm(shape, dtype, operands):
    def rms_norm(x, scale=None, residual=None):
        return ops.rms_norm(x, scale, residual=residual)

    args = normal(0, shape, dtype), normal(1, shape[-1:]), normal(2, shape, dtype)
    assert_right(rms_norm, stock.rms_norm, *args[:operands])


@pytest.mark.parametrize(
    ("activation", "dtype"), [("silu", BF16), slow("gelu", F32), slow("gelu_exact", F32), slow("relu", F32)]
)
def test_gated_mlp(activation, dtype):
    act = (
        functools.partial(jax.nn.gelu, approximate=False)
        if activation == "gelu_exact"
        else getattr(jax.nn, activation)
    )

    def plain(x, *weights):
        gate, up, down = (weight.astype(x.dtype) for weight in weights)
        return (act(x @ gate) * (x @ up)) @ down

    weights = (normal(seed, shape, scale=0.2) for seed, shape in enumerate([(24, 300), (24, 300), (300, 20)]))
    assert_right(
        functools.partial(ops.gated_mlp, activation=activation),
        plain,
        normal(3, (2, 150, 24), dtype),
        *weights,
    )


@pytest.mark.parametrize(
    ("vocabulary", "dtype", "settings"),
    [(1301, F32, EVERYTHING), slow(1301, BF16, {"reduction": "none"}), slow(77, F32, {"reduction": "sum"})],
)
def test_loss(vocabulary, dtype, settings):
    *args, labels = stock.loss_inputs((3, 130), 40, vocabulary, dtype)

    def weighted(loss):
        return lambda hidden, table, weights: loss(hidden, table, labels, weights=weights, **settings)

    assert_right(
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
        (lambda x: ops.rms_norm(x.astype(jnp.float16)), "not float16"),
        (lambda x: ops.rms_norm(jnp.tile(x, 1024)), "8192 features does not fit this chip's 4 MiB of VMEM"),
        (lambda x: ops.attention(x, x, x, bias=x[0]), "no bias"),
        (lambda x: ops.gated_mlp(x, x[0], x[0], x[0], activation=jnp.tanh), "activations that have a name"),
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


@pytest.mark.slow
def test_the_example(capfd):
    with shunter.options(strict=False):
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "kernel_tpu.py"), run_name="__main__")
    printed = capfd.readouterr().out
    assert "mosaic_tpu" in printed and "RACE DETECTED" not in printed
