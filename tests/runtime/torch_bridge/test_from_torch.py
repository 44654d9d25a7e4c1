"""torch functions inside `jit`, against the same mathematics in JAX."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from shunter import from_torch, to_torch
from tests.support.numerics import assert_close, normal, with_gradients

RULE = "... k, k n -> ... n"


def matmul_shape(x, w, **_):
    return jax.ShapeDtypeStruct((*x.shape[:-1], w.shape[1]), x.dtype)


@pytest.fixture(autouse=True)
def exact_matmuls():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 3e-2)])
def test_values_and_gradients(torch, device, dtype, tolerance):
    seen = []

    def gated(x, w, *, scale):
        seen.append(x.device.type)
        return (x @ w).tanh() * scale

    ours, args = from_torch(gated, matmul_shape), (normal(0, (5, 8), dtype), normal(1, (8, 3), dtype, 0.3))
    expected = with_gradients(lambda x, w: jnp.tanh(x @ w) * 2, *args)
    assert_close(with_gradients(lambda x, w: ours(x, w, scale=2), *args), expected, tolerance)
    assert set(seen) == {device}


def test_trees_integers_and_unused_arguments(torch, device):
    x, rows = normal(0, (4, 3)), jnp.array([2, 2, 0])
    shapes = {"rows": x[:3], "best": rows[0], "none": x[:0]}
    ours = from_torch(
        lambda t: {"rows": t["x"][t["rows"]].T.T, "best": t["x"].argmax(), "none": t["x"][:0]}, shapes
    )
    assert jax.jit(ours)({"x": x, "rows": rows})["best"] == x.argmax()
    actual = with_gradients(lambda x, unused: ours({"x": x, "rows": rows, "unused": unused})["rows"], x, x)
    assert_close(actual, with_gradients(lambda x, unused: x[rows], x, x), 1e-6)


@pytest.mark.parametrize("pure", [False, True])
def test_under_vmap_scan_and_remat(torch, device, pure):
    def stack(layer):
        def run(x, weights):
            return jax.lax.scan(lambda x, w: (jax.checkpoint(layer)(x, w), None), x, weights)[0]

        return jax.vmap(run, (0, None))

    args = normal(0, (2, 3, 4)), normal(1, (3, 4, 4))
    ours = from_torch(lambda x, w: (x @ w).sin(), matmul_shape, pure=pure)
    assert_close(
        with_gradients(stack(ours), *args), with_gradients(stack(lambda x, w: jnp.sin(x @ w)), *args), 1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axes", "pure"), [("auto", True), ("auto", False), ("explicit", False), ("manual", False)]
)
def test_with_a_rule_it_runs_on_each_shard(torch, axes, pure):
    seen = set()

    def matmul(x, w):
        seen.add((*x.shape, *w.shape))
        return x @ w

    mesh = jax.make_mesh(
        (2, 2), ("a", "b"), (AxisType.Explicit if axes == "explicit" else AxisType.Auto,) * 2
    )
    specs, plain = (jax.P("a", "b"), jax.P("b")), (normal(0, (4, 8)), normal(1, (8, 3)))
    args = [jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in zip(plain, specs, strict=True)]
    ours = bridged = from_torch(matmul, matmul_shape, rule=RULE, split="k", pure=pure)
    if axes == "manual":
        ours = jax.shard_map(
            lambda x, w: jax.lax.psum(bridged(x, w), "b"), in_specs=specs, out_specs=jax.P("a")
        )
    cotangent = normal(2, (4, 3))
    with jax.set_mesh(mesh):
        step = jax.jit(jax.value_and_grad(lambda x, w: jnp.sum(ours(x, w) * cotangent), (0, 1)))
        compiled = step.lower(*args).compile()
        actual = compiled(*args)
    assert_close(actual, jax.value_and_grad(lambda x, w: jnp.sum(x @ w * cotangent), (0, 1))(*plain), 1e-5)
    assert seen == {(2, 4, 4, 3)}
    assert "all-gather" not in compiled.as_text()


def test_there_and_back(torch, device):
    x = torch.randn(7, device=device, requires_grad=True)
    to_torch(lambda x: from_torch(torch.sin, x)(x) * 2)(x).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.detach().cos())


def test_an_int64_that_does_not_fit(torch, device):
    x = jnp.ones(3, jnp.int32)
    shifted = from_torch(lambda x, bits: x.long() << bits, x)
    with pytest.raises(OverflowError, match=r"Result 0 .*int64"):
        shifted(x, 32).block_until_ready()
    with pytest.raises(OverflowError, match="int64 values that int32 cannot hold"):
        shifted(np.full(3, 2**32), 0)
    assert shifted(x, 30).tolist() == [2**30] * 3


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda x: x[:2], ValueError, r"\(2,\) as result 0.*\(3,\)"),
        (lambda x: x.double(), TypeError, r"float64.*float32"),
        (lambda x: (x, x), TypeError, "must return tensors as in"),
        (lambda x: x.add_(1), RuntimeError, "changed an argument in place"),
        (lambda x: {}["gone"], KeyError, "gone"),
    ],
)
def test_faults_reach_the_caller(torch, device, fn, error, message):
    x = jnp.ones(3)
    with pytest.raises(error, match=message):
        jax.block_until_ready(with_gradients(from_torch(fn, x), x))
    np.testing.assert_array_equal(from_torch(torch.neg, x)(jnp.ones(3)), -np.ones(3))


def test_results_pair_up_by_name_and_arguments_keep_their_order(torch, device):
    x = jnp.arange(1.0, 5)
    named = collections.namedtuple("Named", "mean dev")
    for build in (named, lambda *results: results):
        with pytest.raises(ValueError, match="Make them alike"):
            ours = from_torch(lambda x, build=build: build(x.mean(), x.std()), {"mean": x[0], "dev": x[0]})
            jax.block_until_ready(ours(x))
    best = from_torch(lambda x: torch.topk(x, 2), (x[:2], jnp.zeros(2, int)))(x)
    assert [part.tolist() for part in best] == [[4, 3], [3, 2]]
    joined = from_torch(lambda parts: torch.cat(list(parts.values())), x)({"z": x[:1], "a": x[1:]})
    assert joined.tolist() == [1, 2, 3, 4]
