"""`linear` and `gated_mlp` without quantization, and both on meshes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from shunter import ops
from tests.support import stock_matmuls as stock
from tests.support.numerics import assert_as_accurate, assert_close, normal, with_gradients

BF16, F32 = jnp.bfloat16, jnp.float32


@pytest.mark.parametrize("rows", [(), (5,), (2, 3, 7), (0,)])
def test_linear_equals_flax(rows):
    def flax_linear(x, kernel, bias):
        layer = nnx.Linear(13, 9, rngs=nnx.Rngs(0))
        layer.kernel[...], layer.bias[...] = kernel, bias
        return layer(x)

    args = normal(0, (*rows, 13)), normal(1, (13, 9)), normal(2, (9,))
    assert_close(with_gradients(ops.linear, *args), with_gradients(flax_linear, *args), 1e-6)


@pytest.mark.parametrize("activation", [*stock.ACTIVATIONS, jnp.tanh, jax.nn.gelu])
def test_gated_mlp_equals_plain_jax(activation):
    args = stock.mlp_operands((3, 5), 13, 21, out=7)
    ours, plain = (functools.partial(f, activation=activation) for f in (ops.gated_mlp, stock.gated_mlp))
    assert_close(with_gradients(ours, *args), with_gradients(plain, *args), 1e-6)


@pytest.mark.parametrize("given", [(0, 1, 2), (0,), (1,)])
def test_gated_mlp_with_biases_equals_plain_jax(given):
    args = stock.mlp_operands((3, 5), 13, 21, out=7)
    args += tuple(bias if i in given else None for i, bias in enumerate(stock.mlp_biases(*args[1::2])))
    ours, plain = map(stock.with_biases, (ops.gated_mlp, stock.gated_mlp))
    assert_close(with_gradients(ours, *args), with_gradients(plain, *args), 1e-6)


def test_an_activation_that_is_a_module_is_read_anew_at_each_call():
    args, module = stock.mlp_operands((5,), 8, 16), nnx.PReLU()
    for slope in (0.1, 0.9):
        module.negative_slope[...] = F32(slope)
        expected = stock.gated_mlp(
            *args, activation=functools.partial(jax.nn.leaky_relu, negative_slope=slope)
        )
        for activation in (module, module.__call__):
            assert_close(ops.gated_mlp(*args, activation=activation), expected, 1e-6)


@pytest.mark.parametrize("dtype", [BF16, jnp.float16])
def test_gated_mlp_in_16_bits_is_as_accurate_as_plain_jax(dtype):
    args = stock.mlp_operands((37,), 24, 56, dtype)
    exact = with_gradients(stock.gated_mlp, *stock.widened(args))
    assert_as_accurate(with_gradients(ops.gated_mlp, *args), with_gradients(stock.gated_mlp, *args), exact)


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


def test_integer_activations_take_the_weights_dtype():
    np.testing.assert_array_equal(ops.linear(np.array([[1, 2]]), np.full((2, 1), 0.5, np.float32)), [[1.5]])


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_the_backward_pass_keeps_two_wide_intermediates(quantize):
    args = stock.mlp_operands((48,), 16, 80, BF16)
    saved = jax.eval_shape(
        lambda *args: jax.vjp(functools.partial(ops.gated_mlp, quantize=quantize), *args)[1], *args
    )
    assert [leaf.dtype for leaf in jax.tree.leaves(saved) if leaf.size == 48 * 80] == [BF16] * 2


def test_second_derivatives_equal_plain_jax():
    x, *weights = stock.mlp_operands((), 4, 6)
    ours = jax.jit(jax.hessian(lambda x: ops.gated_mlp(x, *weights, implementation="xla")))(x)
    assert_close(ours, jax.jit(jax.hessian(lambda x: stock.gated_mlp(x, *weights)))(x), 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: ops.linear(x, w.T), r"\(2, 4\) and \(6, 4\). Transpose"),
        (lambda x, w: ops.linear(x, w, x[0]), r"Pass one of shape \(6,\)"),
        (lambda x, w: ops.linear(x, w, quantize="int8"), "Pass 'fp8', or None"),
        (lambda x, w: ops.linear(x, w, quantize="fp8", dtype=jnp.complex64), "cannot quantize complex64"),
        (lambda x, w: ops.gated_mlp(x, w, w, w), r"down as \[hidden, out\]"),
        (lambda x, w: ops.gated_mlp(x, w, w, w.T, gate_bias=x[0]), r"gate_bias of shape \(4,\).*\(6,\)"),
        (lambda x, w: ops.gated_mlp(x, w, w, w.T, up_bias=w[:1]), r"up_bias of shape \(1, 6\).*\(6,\)"),
        (lambda x, w: ops.gated_mlp(x, w, w, w.T, down_bias=w[0]), r"down_bias of shape \(6,\).*\(4,\)"),
        (lambda x, w: ops.gated_mlp(x, w, w, w.T, activation="swish"), "no activation 'swish'.*'silu'"),
        (lambda x, w: ops.gated_mlp(x, w, w, w.T, implementation="cutlass"), "xla"),
    ],
)
def test_bad_arguments_are_refused_with_the_fix(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 4), np.float32), np.ones((4, 6), np.float32))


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
