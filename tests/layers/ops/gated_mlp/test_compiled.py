"""The CuTe kernels of `gated_mlp`, compiled for a Hopper GPU that is not present."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shunter
from shunter import ops
from tests.support.hopper import (
    both_passes,
    compile_for_hopper,
    cute_kernels,
    lower_for_hopper,
    needs_gpu_compiler,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("needs_cutlass")]

BF16, F32 = jnp.bfloat16, jnp.float32
Shape = jax.ShapeDtypeStruct


def mlp_shapes(rows, features, hidden, dtype=BF16):
    wide = Shape((features, hidden), F32)
    return Shape((rows, features), dtype), wide, wide, Shape((hidden, features), F32)


@pytest.mark.parametrize(
    ("activation", "dtype", "biases"),
    [("gelu", jnp.float16, ["gate_bias", "up_bias"]), ("gelu_exact", BF16, ["up_bias"]), ("relu", BF16, [])],
)
def test_each_activation_and_bias_compiles_at_odd_sizes(activation, dtype, biases):
    biases = dict.fromkeys(biases, jnp.ones(200))
    op = functools.partial(ops.gated_mlp, activation=activation, implementation="cutlass", **biases)
    assert len(cute_kernels(lower_for_hopper(both_passes(op), *mlp_shapes(301, 72, 200, dtype)))) == 2


@pytest.mark.parametrize(("rows", "features", "count"), [(16384, 2048, 3), (512, 2048, 0), (16384, 448, 0)])
def test_left_to_the_runtime_the_kernels_serve_where_they_gain(rows, features, count):
    with shunter.options(strict=True):
        assert (
            len(cute_kernels(lower_for_hopper(both_passes(ops.gated_mlp), *mlp_shapes(rows, features, 8192))))
            == count
        )


@pytest.mark.parametrize(
    ("shapes", "settings", "reason"),
    [
        (mlp_shapes(8, 16, 20), {}, "multiples of 8"),
        (mlp_shapes(8, 16, 24), {"quantize": "fp8"}, "multiples of 16"),
        (mlp_shapes(8, 16, 32), {"quantize": "fp8", "up_bias": np.ones(32)}, "no gate_bias or up_bias"),
        (mlp_shapes(8, 16, 32, F32), {}, "not float32"),
        (mlp_shapes(8, 16, 32), {"activation": jnp.tanh}, "activations that have a name"),
        (mlp_shapes(0, 16, 32), {}, "empty"),
    ],
)
def test_what_the_kernels_cannot_take_is_refused_with_the_reason(shapes, settings, reason):
    with pytest.raises(ValueError, match=reason):
        lower_for_hopper(functools.partial(ops.gated_mlp, implementation="cutlass", **settings), *shapes)


@needs_gpu_compiler
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_on_eight_gpus_each_kernel_sees_its_shard_and_runs_once(axis_type, quantize):
    mesh = jax.make_mesh((4, 2), ("data", "tensor"), (axis_type,) * 2)
    specs = P("data"), P(None, "tensor"), P(None, "tensor"), P("tensor")
    args = [
        shape.update(sharding=NamedSharding(mesh, spec))
        for shape, spec in zip(mlp_shapes(2048, 256, 512), specs, strict=True)
    ]
    op = functools.partial(ops.gated_mlp, quantize=quantize, implementation="cutlass")
    text = compile_for_hopper(both_passes(op), *args, gpus=8).as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", text)
    assert not any(re.search(r"\[(2048,\d+|\d+,2048|512,512)\]", call) for call in cute_kernels(text))
    # In FP8: five casts, the two fused kernels and five plain matmuls.
    assert len(cute_kernels(text)) == (12 if quantize else 2)
