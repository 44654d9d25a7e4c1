"""CuTe kernels in one sharded program, compiled for Hopper GPUs that are not present."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from shunter import ops
from tests.layers.ops.norm.cases import rms_norm
from tests.support.hopper import (
    both_passes,
    compile_for_hopper,
    cute_kernels,
    needs_gpu_compiler,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("only_cutlass")]

BF16, F32 = jnp.bfloat16, jnp.float32
Shape = jax.ShapeDtypeStruct


@needs_gpu_compiler
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_on_eight_gpus_each_kernel_sees_its_shard_and_nothing_is_gathered(axis_type):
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
        both_passes(model, 4), x, weight, query, table, angles, labels, gpus=8
    ).as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", text)
    first_operands = [
        re.search(r"operand_layout_constraints={.*?bf16\[([\d,]+)\]", call)[1] for call in cute_kernels(text)
    ]
    assert sorted(first_operands) == ["64,192"] * 2 + ["64,256"] * 4 + ["64,640"] * 2
