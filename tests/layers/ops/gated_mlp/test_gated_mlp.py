"""`ops.gated_mlp` against plain JAX. ../matmul has what it shares with `linear`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from shunter import ops
from tests.support import stock_matmuls as stock
from tests.support.numerics import assert_as_accurate, assert_close, with_gradients

BF16, F32 = jnp.bfloat16, jnp.float32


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
