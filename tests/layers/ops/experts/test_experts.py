"""`experts` against every expert run on every token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import shunter
from shunter import ops
from shunter.layers.ops.experts import api
from shunter.layers.ops.experts.passes import Passes
from tests.support.hopper import both_passes, cute_kernels, lower_for_hopper
from tests.support.numerics import (
    assert_200_runs_are_bit_equal,
    assert_as_accurate,
    assert_close,
    normal,
    with_gradients,
)

BF16 = jnp.bfloat16
BIASES = ("gate_bias", "up_bias", "down_bias")


def dense(x, gate, up, down, weights, *biases, indices, activation="silu"):
    gate_bias, up_bias, down_bias = biases or (0, 0, 0)
    gated = jnp.einsum("...i,eih->...eh", x, gate) + gate_bias
    raised = jnp.einsum("...i,eih->...eh", x, up) + up_bias
    if activation == "silu":
        hidden = jax.nn.silu(gated) * raised
    else:
        gated, raised = gated.clip(max=7), raised.clip(-7, 7)
        hidden = (raised + 1) * gated * jax.nn.sigmoid(1.702 * gated)
    results = jnp.einsum("...eh,eho->...eo", hidden, down) + down_bias
    shares = (jax.nn.one_hot(indices, len(gate)) * weights[..., None]).sum(-2)
    return (results * shares[..., None]).sum(-2).astype(x.dtype)


def ours(x, gate, up, down, weights, *biases, indices, **settings):
    return ops.experts(
        x, gate, up, down, indices, weights, **dict(zip(BIASES, biases, strict=False)), **settings
    )


def operands(tokens=(4, 3), features=8, hidden=16, experts=4, top=2, dtype=jnp.float32, biased=False, gain=1):
    kernels = [(features, hidden), (features, hidden), (hidden, features)]
    return [
        normal(0, (*tokens, features), dtype, gain),
        *(normal(1 + i, (experts, *shape), dtype, shape[0] ** -0.5) for i, shape in enumerate(kernels)),
        normal(4, (*tokens, top)),
        *(normal(5 + i, (experts, shape[1]), dtype) for i, shape in enumerate(kernels) if biased),
    ]


ROUTINGS = {
    "random, with repeats": np.random.default_rng(0).integers(0, 4, (4, 3, 2)),
    "all to one": np.full((4, 3, 2), 2),
    "some to none": np.random.default_rng(1).integers(-2, 6, (4, 3, 2)),
}


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(fn, activation, indices, *args):
    return with_gradients(functools.partial(fn, indices=indices, activation=activation), *args)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("activation", ["silu", "clamped_swiglu"])
def test_values_and_gradients(activation, routing):
    args = ROUTINGS[routing], *operands(biased=activation != "silu", gain=5)
    assert_close(run(ours, activation, *args), run(dense, activation, *args), 1e-5)


def test_the_kernels_passes_on_plain_matmuls():
    def by_rows(x, kernels, _, starts, ends, transposed):
        return jax.lax.ragged_dot(x, kernels.mT if transposed else kernels, ends - starts)

    def by_contraction(x, y, rows, starts, ends):
        return jnp.einsum("gr,ri,ro->gio", (rows >= starts[:, None]) & (rows < ends[:, None]), x, y)

    passes = Passes(by_rows, by_contraction)
    op = shunter.kernel(api.reference.experts, rule=api._RULE, split="experts hidden")
    op.register("passes", passes.result, vjp=(passes.forward, passes.backward))

    def fn(x, gate, up, down, weights, *biases, indices, activation):
        return op(x, gate, up, down, indices, weights, jnp.arange(4), *biases, activation=activation)

    def wanted(*args, **rest):
        return dense(*args, 0, **rest)

    args = "clamped_swiglu", ROUTINGS["some to none"], *operands(biased=True, gain=5)[:-1]
    with shunter.options(implementation="passes", strict=True):
        assert_close(run(fn, *args), run(wanted, *args), 1e-5)


def test_tokens_experts_and_hidden_features_may_all_be_split():
    indices, args = ROUTINGS["some to none"], operands(biased=True)
    kernels = [P("b", None, "c"), P("b", None, "c"), P("b", "c")]
    with jax.set_mesh(jax.make_mesh((2, 2, 2), ("a", "b", "c"), (jax.sharding.AxisType.Auto,) * 3)):
        placed = jax.device_put(
            [indices, *args], [P("a"), P("a"), *kernels, P("a"), P("b", "c"), P("b", "c"), P("b")]
        )
        found = run(ours, "silu", *placed)
        report = shunter.explain(lambda indices, *args: ours(*args, indices=indices), *placed)
    assert_close(found, run(dense, "silu", indices, *args), 1e-5)
    assert {row.kind for row in report.collectives} == {"all-reduce"}


def test_mistakes_are_named():
    (x, gate, up, down, weights), indices = operands(), ROUTINGS["all to one"]
    with pytest.raises(ValueError, match="Transpose"):
        ops.experts(x, gate, up, down.mT, indices, weights)
    with pytest.raises(ValueError, match="top_k gives the weights first"):
        ops.experts(x, gate, up, down, weights, indices)
    with pytest.raises(ValueError, match=r"up_bias to be \(4, 16\)"):
        ops.experts(x, gate, up, down, indices, weights, up_bias=jnp.ones(16))


@pytest.mark.slow
@pytest.mark.usefixtures("only_cutlass")
def test_both_passes_compile_for_hopper():
    fn = functools.partial(ours, indices=ROUTINGS["all to one"])
    assert cute_kernels(lower_for_hopper(both_passes(fn), *operands(hidden=8, dtype=BF16)))


@pytest.mark.gpu
@pytest.mark.usefixtures("cutlass_and_true_float32")
@pytest.mark.parametrize("seed", range(2))
def test_on_hopper_it_is_as_accurate_as_plain_jax_and_repeats(seed):
    rng, activation = np.random.default_rng(seed), ("silu", "clamped_swiglu")[seed]
    tokens, (features, hidden), experts, top = (2, rng.integers(500, 1500)), 8 * rng.integers(8, 80, 2), 9, 3
    args = operands(tokens, features, hidden, experts, top, BF16, biased=bool(seed))
    uneven = rng.choice(experts + 1, (*tokens, top), p=rng.dirichlet(np.full(experts + 1, 0.5)))
    for indices in (uneven, np.ones_like(uneven)):
        exact = run(dense, activation, indices, *(x.astype(jnp.float32) for x in args))
        assert_as_accurate(
            run(ours, activation, indices, *args), run(dense, activation, indices, *args), exact
        )
    assert_200_runs_are_bit_equal(functools.partial(run, ours, activation), uneven, *args)
