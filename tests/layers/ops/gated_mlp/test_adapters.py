"""`gated_mlp` with LoRA adapters."""

import functools

import jax
import pytest

from shunter import ops
from shunter.layers.ops.gated_mlp import adapters, adapters_cutlass, cutlass, reference
from tests.support import stock_matmuls as stock
from tests.support.numerics import assert_close, with_gradients
from tests.support.op_checks import assert_matmuls_are_right

ARGS = stock.mlp_operands((2, 9), 16, 48, out=32)
FACTORS = stock.adapter_factors(*ARGS[1::2])


def test_it_equals_the_mlp_of_the_merged_weights():
    def merged(x, gate, up, down, a, b, bias):
        return stock.gated_mlp(x, gate, up + a @ b, down, gate_bias=bias)

    def ours(x, gate, up, down, a, b, bias):
        return ops.gated_mlp(x, gate, up, down, gate_bias=bias, adapters=[None, (a, b), None])

    args = *ARGS, *FACTORS[2:4], stock.mlp_biases(*ARGS[1::2])[0]
    assert_close(with_gradients(ours, *args), with_gradients(merged, *args), 1e-5)
    with pytest.raises(ValueError, match=r"\[in, rank\] and \[rank, out\]"):
        ops.gated_mlp(*ARGS, adapters=[None, None, FACTORS[:2]])


def test_in_fp8_it_is_as_accurate_as_the_usual_recipe():
    assert_matmuls_are_right(stock.with_adapters(ops.gated_mlp), stock.adapted_mlp, "fp8", *ARGS, *FACTORS)


def test_the_hopper_backend_is_right_with_plain_jax_in_place_of_its_two_kernels(monkeypatch):
    def gated_product(x, gate, up, *biases, adapters, **static):
        rows, (low, gate_b, up_b) = cutlass.at_least_two_rows(x), adapters
        gated, raised = rows @ gate + low @ gate_b, rows @ up + low @ up_b
        return gated, raised, reference.product(gated, raised, "silu")

    def pull_back_product(dy, down, gated, raised, adapters, **static):
        product, pull_back = jax.vjp(functools.partial(reference.product, activation="silu"), gated, raised)
        return *pull_back(dy @ down.T + adapters[0] @ adapters[1].T), product

    monkeypatch.setattr(cutlass, "gated_product", gated_product)
    monkeypatch.setattr(cutlass, "pull_back_product", pull_back_product)
    operands = *ARGS, None, None, ARGS[0] @ FACTORS[0], FACTORS[1], 2 * FACTORS[1], FACTORS[4]
    backend = jax.custom_vjp(lambda *operands: adapters_cutlass.forward(*operands))
    backend.defvjp(*adapters_cutlass.vjp)
    exact = functools.partial(adapters.reference, activation="silu")
    assert_close(with_gradients(backend, *operands), with_gradients(exact, *operands), 1e-5)
