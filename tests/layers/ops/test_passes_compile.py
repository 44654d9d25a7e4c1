"""The CuTe kernels of the norms, rotary embedding and loss, compiled for Hopper with no card."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shunter
from shunter import ops
from shunter.layers.ops.linear_cross_entropy.cutlass import softmax_pass
from shunter.layers.ops.linear_cross_entropy.objective import Objective
from tests.support.hopper import (
    both_passes,
    compile_for_hopper,
    cute_kernels,
    lower_for_hopper,
    needs_gpu_compiler,
)

pytestmark = pytest.mark.slow

BF16, F32 = jnp.bfloat16, jnp.float32
Shape = jax.ShapeDtypeStruct


@pytest.fixture(autouse=True)
def cutlass():
    pytest.importorskip("cutlass", reason="needs the cutlass extra")
    with shunter.options(implementation="cutlass", strict=True):
        yield


def rms_norm(x, scale, residual):
    return ops.rms_norm(x, scale, residual=residual)


def test_odd_sizes_and_every_option_compile():
    x, weight, labels = Shape((37, 1001), F32), Shape((1001,), F32), Shape((37,), jnp.int32)
    angles = Shape((33, 5), F32)
    loss = functools.partial(
        ops.linear_cross_entropy, reduction="none", soft_cap=30.0, z_loss=1e-4, label_smoothing=0.1
    )
    for fn, args in [
        (both_passes(lambda *given: ops.layer_norm(*given[:3], residual=given[3])), (x, weight, weight, x)),
        (both_passes(ops.rms_norm, 1), (Shape((5, 20), jnp.float16),)),
        (
            both_passes(functools.partial(ops.rotary, interleaved=True), 3),
            (Shape((33, 3, 10), BF16), angles, angles),
        ),
        (
            both_passes(lambda x, table, bias, labels: loss(x, table, labels, bias=bias), 3),
            (x, Shape((5027, 1001), F32), Shape((5027,), F32), labels),
        ),
    ]:
        assert len(cute_kernels(lower_for_hopper(fn, *args))) == 2


def test_identical_layers_share_one_kernel_for_each_pass():
    def layers(x, scale):
        stream = x
        for _ in range(16):
            x, stream = rms_norm(x, scale, stream)
        return x, stream

    assert (
        len(
            cute_kernels(
                lower_for_hopper(both_passes(layers, 2), Shape((64, 2048), BF16), Shape((2048,), F32))
            )
        )
        == 2
    )


def test_a_row_too_wide_for_the_registers_is_refused_by_its_size():
    with pytest.raises(ValueError, match="at most 16384 features, not 16392"):
        lower_for_hopper(ops.rms_norm, Shape((2, 16392), BF16))


@needs_gpu_compiler
@pytest.mark.parametrize("bias", [None, Shape((128256,), F32)], ids=["no bias", "bias"])
def test_the_loss_of_a_large_model_fits_in_2_gib_and_copies_no_logits(bias):
    def loss(hidden, table, bias, labels):
        return ops.linear_cross_entropy(hidden, table, labels, bias=bias)

    args = Shape((16384, 2048), BF16), Shape((128256, 2048), F32), bias, Shape((16384,), jnp.int32)
    compiled = compile_for_hopper(jax.value_and_grad(loss, (0, 1, 2)), *args)
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 2**30
    assert not re.search(
        r"\[(4096,128256|128256,4096|128256,2048)\]\S* (copy|transpose)\(", compiled.as_text()
    )


@needs_gpu_compiler
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_on_eight_cards_each_kernel_sees_its_shard_and_nothing_is_gathered(axis_type):
    mesh = jax.make_mesh((2, 2, 2), ("data", "context", "tensor"), (axis_type,) * 3)

    def sharded(shape, dtype, *spec):
        return Shape(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))

    rows = "data", "context"
    x, weight = sharded((4, 64, 256), BF16, *rows), sharded((256,), F32)
    query, angles = sharded((4, 64, 6, 64), BF16, *rows, "tensor"), sharded((4, 64, 32), F32, *rows)
    table, labels = sharded((1280, 256), F32, "tensor"), sharded((4, 64), jnp.int32, *rows)

    def model(x, weight, query, table, angles, labels):
        hidden = ops.layer_norm(rms_norm(x, weight, x * x)[0], weight, weight)
        return ops.rotary(query, angles, angles), ops.linear_cross_entropy(hidden, table, labels)

    text = compile_for_hopper(
        both_passes(model, 4), x, weight, query, table, angles, labels, cards=8
    ).as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", text)
    first_operands = [
        re.search(r"operand_layout_constraints={.*?bf16\[([\d,]+)\]", call)[1] for call in cute_kernels(text)
    ]
    assert sorted(first_operands) == ["64,192"] * 2 + ["64,256"] * 4 + ["64,640"] * 2


@needs_gpu_compiler
def test_a_kernel_that_overwrites_a_slice_is_not_fused_with_the_slicing():
    """In such a fusion XLA gives the result a buffer of its own, which the kernel never writes."""

    def on_some_rows(x, labels, weights):
        objective = Objective(256, soft_cap=None, z_loss=0.0, label_smoothing=0.0)
        return softmax_pass((x @ x.T)[:128], labels, weights, None, columns=256, objective=objective)

    shapes = Shape((256, 64), BF16), Shape((128,), jnp.int32), Shape((128,), F32)
    text = compile_for_hopper(on_some_rows, *shapes).as_text()
    assert "CuteDSLRT" in text[text.index("\nENTRY") :]
