"""`experts` against every expert run on every token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import shunter
from shunter import ops
from shunter.layers.ops.experts.placement import placed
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
        gated, raised = (
            jnp.where(gated > 7, 7, gated),
            jnp.where(abs(raised) > 7, 7 * jnp.sign(raised), raised),
        )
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


def test_tokens_experts_and_hidden_features_may_all_be_split():
    indices, args = ROUTINGS["some to none"], operands(biased=True)
    kernels = [P("b", None, "c"), P("b", None, "c"), P("b", "c")]
    with jax.set_mesh(jax.make_mesh((2, 2, 2), ("a", "b", "c"), (jax.sharding.AxisType.Auto,) * 3)):
        split = jax.device_put(
            [indices, *args], [P("a"), P("a"), *kernels, P("a"), P("b", "c"), P("b", "c"), P("b")]
        )
        found = run(ours, "silu", *split)
        report = shunter.explain(lambda indices, *args: ours(*args, indices=indices), *split)
    assert_close(found, run(dense, "silu", indices, *args), 1e-5)
    assert {row.kind for row in report.collectives} == {"all-reduce"}


def test_the_weight_of_an_index_that_is_no_experts_may_be_nan():
    indices, (*args, weights) = ROUTINGS["some to none"], operands(gain=5)
    spoilt = np.where((indices < 0) | (indices > 3), np.nan, weights)
    assert_close(run(ours, "silu", indices, *args, spoilt), run(dense, "silu", indices, *args, weights), 1e-5)


def test_mistakes_are_named():
    (x, gate, up, down, weights), indices = operands(), ROUTINGS["all to one"]
    with pytest.raises(ValueError, match="Transpose"):
        ops.experts(x, gate, up, down.mT, indices, weights)
    with pytest.raises(ValueError, match="top_k gives the weights first"):
        ops.experts(x, gate, up, down, weights, indices)
    with pytest.raises(ValueError, match=r"up_bias to be \(4, 16\)"):
        ops.experts(x, gate, up, down, indices, weights, up_bias=jnp.ones(16))


in_fp8 = functools.partial(ours, quantize="fp8")
emulated = functools.partial(in_fp8, implementation="xla")


def test_fp8_costs_what_its_rounding_does():
    args = "silu", ROUTINGS["some to none"], *operands(features=32)
    pairs = zip(*(jax.tree.leaves(run(fn, *args)) for fn in (in_fp8, dense)), strict=True)
    for found, exact in pairs:
        assert 0.01 < np.linalg.norm(found - exact) / np.linalg.norm(exact) < 0.2


@pytest.mark.parametrize("padded", [False, True])
def test_each_pair_has_a_row_among_its_experts_rows(padded):
    indices = np.random.default_rng(0).choice(6, (300, 2), p=[0.1, 0.6, 0, 0.01, 0.19, 0.1])
    place = jax.jit(functools.partial(placed, padded=padded))
    pairs, places, (starts, ends), table = jax.device_get(place(indices, jnp.arange(1, 5)))
    here = (indices >= 1) & (indices < 5)
    assert ((places >= 0) == here).all() and (pairs >= 0).sum() == here.sum()
    assert pairs[places[here]].tolist() == np.flatnonzero(here).tolist()
    assert (starts[indices[here] - 1] <= places[here]).all() and (
        places[here] < ends[indices[here] - 1]
    ).all()
    covered = [(group, row) for group, start, end in table.tolist() for row in range(start, end)]
    assert covered == [(group, row) for group in range(4) for row in range(starts[group], ends[group])]
    assert not padded or not np.any(ends % 128)


@pytest.mark.slow
@pytest.mark.usefixtures("only_cutlass")
@pytest.mark.parametrize("fn", [ours, in_fp8], ids=["bf16", "fp8"])
def test_both_passes_compile_for_hopper(fn):
    fn = functools.partial(fn, indices=ROUTINGS["all to one"])
    assert cute_kernels(lower_for_hopper(both_passes(fn), *operands(features=16, dtype=BF16)))


@pytest.mark.gpu
@pytest.mark.usefixtures("cutlass_and_true_float32")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("fn", "plain"), [(ours, dense), (in_fp8, emulated)], ids=["16 bits", "fp8"])
def test_on_hopper_it_is_as_accurate_as_plain_jax_and_repeats(fn, plain, seed):
    rng, activation = np.random.default_rng(seed), ("silu", "clamped_swiglu", "silu")[seed]
    tokens, sizes = (2, rng.integers(500, 1500)), (8 if fn is ours else 16) * rng.integers(8, 80, 2)
    experts, top, dtype = (9, 9, 40)[seed], 3 - seed, (BF16, BF16, jnp.float16)[seed]
    args = operands(tokens, *sizes, experts, top, dtype, biased=seed == 1, gain=1 + 3 * (seed == 1))
    uneven = rng.choice(experts + 1, (*tokens, top), p=rng.dirichlet(np.full(experts + 1, 0.5)))
    for indices in (uneven, np.ones_like(uneven)):
        exact = run(dense, activation, indices, *(x.astype(jnp.float32) for x in args))
        assert_as_accurate(run(fn, activation, indices, *args), run(plain, activation, indices, *args), exact)
    assert_200_runs_are_bit_equal(functools.partial(run, fn, activation), uneven, *args)
    for zeroed in range(5):
        found = run(fn, activation, uneven, *(x * (i != zeroed) for i, x in enumerate(args)))
        assert all(np.isfinite(np.float32(x)).all() for x in jax.tree.leaves(found)), zeroed


def test_plain_jax_keeps_only_the_pre_activations_and_has_higher_derivatives():
    indices, args = ROUTINGS["some to none"], operands()
    fns = [functools.partial(fn, indices=indices) for fn in (ours, dense)]
    kept = jax.make_jaxpr(lambda *args: jax.vjp(fns[0], *args)[1])(*args)
    made = [v.aval.shape for v in kept.outvars if v not in kept.invars and v.aval.dtype == jnp.float32]
    assert [shape for shape in made if shape not in [x.shape for x in args]] == [(24, 16)] * 2

    def hessian(fn):
        return jax.jit(jax.hessian(lambda x: (fn(x, *args[1:]) ** 2).sum()))(args[0])

    assert_close(*map(hessian, fns), 1e-5)


@pytest.mark.parametrize("activation", ["silu", "clamped_swiglu"])
def test_in_16_bits_the_fallback_is_as_accurate_as_dense_matmuls(activation):
    indices = np.random.default_rng(0).choice(7, (2, 150, 3), p=[0.5, 0.2, 0, 0.1, 0.1, 0.05, 0.05])
    args = operands((2, 150), 64, 48, 6, 3, BF16, biased=activation != "silu")
    exact = run(dense, activation, indices, *(x.astype(jnp.float32) for x in args))
    assert_as_accurate(*(run(fn, activation, indices, *args) for fn in (ours, dense)), exact)
