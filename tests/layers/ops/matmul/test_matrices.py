"""What the ops with a matmul share: their dtypes, and their operands and biases on meshes."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from shunter import ops
from tests.support import stock_matmuls as stock
from tests.support.numerics import assert_close, with_gradients

BF16, F32 = jnp.bfloat16, jnp.float32


@pytest.mark.parametrize("quantize", [None, "fp8"])
@pytest.mark.parametrize(
    ("given", "dtype", "result"), [(BF16, None, BF16), (F32, BF16, BF16), (BF16, F32, F32)]
)
def test_results_have_the_compute_dtype_and_gradients_their_operands(quantize, given, dtype, result):
    x, gate, up, down = stock.mlp_operands((4,), 16, 32, given)
    mlp = stock.with_biases(ops.gated_mlp), (x, gate, up, down, *stock.mlp_biases(gate, down))
    for op, args in [(ops.linear, (x, gate, gate[0])), (ops.gated_mlp, (x, gate, up, down)), mlp]:
        op = functools.partial(op, quantize=quantize, dtype=dtype)
        y, gradients = jax.eval_shape(functools.partial(with_gradients, op), *args)
        assert y.dtype == result
        assert [gradient.dtype for gradient in gradients] == [arg.dtype for arg in args]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_split_rows_and_features_give_the_same_results_with_no_gather(axis_type, quantize):
    def layers(x, gate, up, down, *biases):
        wide = ops.linear(x, gate, quantize=quantize)
        mlp = stock.with_biases(ops.gated_mlp, quantize=quantize)
        return mlp(x, gate, up, down, *biases), ops.linear(wide, down, biases[2], quantize=quantize)

    def both_passes(*args):
        results, pull_back = jax.vjp(layers, *args)
        return results, pull_back(results)

    args = stock.mlp_operands((8, 4), 16, 64)
    args += tuple(stock.mlp_biases(*args[1::2]))
    mesh = jax.make_mesh((4, 2), ("data", "tensor"), (axis_type,) * 2)
    specs = P("data"), P(None, "tensor"), P(None, "tensor"), *[P("tensor")] * 3, P()
    sharded = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(args, specs, strict=True)]
    with jax.set_mesh(mesh):
        compiled = jax.jit(both_passes).lower(*sharded).compile()
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    # Each shard has scales of its own, which change only the numbers that they make subnormal.
    assert_close(compiled(*sharded), jax.jit(both_passes)(*args), 1e-2 if quantize else 1e-5)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_biases_may_be_split_over_the_axis_of_the_rows(axis_type):
    def total(mlp, head, x, gate, up, down, *biases):
        x = stock.with_biases(mlp)(x, gate, up, down, *biases)
        return head(x, down, jnp.arange(8), bias=biases[0]).sum()

    args = stock.mlp_operands((8,), 16, 32)
    args += tuple(stock.mlp_biases(*args[1::2]))
    step = jax.jit(jax.value_and_grad(total, range(2, 9)), static_argnums=(0, 1))
    expected = step(stock.gated_mlp, stock.losses, *args)
    with jax.set_mesh(jax.make_mesh((2,), ("fsdp",), (axis_type,))):
        head = functools.partial(ops.linear_cross_entropy, reduction="sum")
        assert_close(step(ops.gated_mlp, head, *jax.device_put(args, P("fsdp"))), expected, 1e-5)
