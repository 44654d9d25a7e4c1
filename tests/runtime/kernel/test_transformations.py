"""An op with an opaque backend, under each of JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shunter
from tests.runtime.kernel.opaque import Projection, in_numpy, project
from tests.support.numerics import assert_close, normal, with_gradients

X, W = normal(0, (3, 5, 4)), normal(1, (4, 4))
WS = normal(2, (3, 4, 4))


def scanned(f):
    return lambda x, ws: jax.lax.scan(lambda x, w: (f(x, w), None), x, ws)[0]


TRANSFORMED = {
    "plain": (lambda f: f, W),
    "jit": (jax.jit, W),
    "remat": (jax.checkpoint, W),
    "scan": (scanned, WS),
    "scan of remat": (lambda f: scanned(jax.checkpoint(f)), WS),
    "cond": (lambda f: lambda x, w: jax.lax.cond(x[0, 0, 0] < 99, f, lambda x, w: x, x, w), W),
    "vmap of rows": (lambda f: jax.vmap(f, (1, None)), W),
    "vmap of weights": (lambda f: jax.vmap(f, (None, 0)), WS),
    "vmap of both": (jax.vmap, WS),
    "vmap twice": (lambda f: jax.vmap(jax.vmap(f, (0, None))), WS),
    "vmap of jit": (lambda f: jax.vmap(jax.jit(f)), WS),
    "one operand fixed": (lambda f: lambda x, w: f(x, jax.lax.stop_gradient(w)), W),
}


@pytest.mark.parametrize("vjp", [True, False])
@pytest.mark.parametrize("name", TRANSFORMED)
def test_values_and_gradients_equal_the_reference(name, vjp):
    transform, w = TRANSFORMED[name]
    kernel = Projection(vjp)
    assert_close(with_gradients(transform(kernel.op), X, w), with_gradients(transform(project), X, w), 1e-5)
    assert kernel.passes() >= ({"fwd", "bwd"} if vjp else {"forward"})


def test_it_runs_eagerly_on_numpy_arrays_and_with_jit_disabled():
    kernel = Projection()
    assert_close(kernel.op(np.asarray(X), np.asarray(W)), project(X, W), 1e-5)
    assert kernel.passes() == {"forward"}
    with jax.disable_jit():
        gradient = jax.grad(lambda x: (kernel.op(x, W) ** 2).sum())(X)
    assert_close(gradient, jax.grad(lambda x: (project(x, W) ** 2).sum())(X), 1e-5)
    assert kernel.passes() == {"forward", "fwd", "bwd"}


@pytest.mark.parametrize("vjp", [True, False])
def test_gradients_for_each_example_and_jacobians(vjp):
    def both(f):
        each = jax.vmap(jax.grad(lambda x, w: (f(x, w) ** 2).sum(), 1), (0, None))
        return jax.jit(lambda: (each(X, W), jax.jacrev(f)(X[0], W)))()

    assert_close(both(Projection(vjp).op), both(project), 1e-5)


def test_vmap_over_rows_is_one_larger_call():
    kernel = Projection()
    jax.vmap(kernel.op, (0, None))(X, W).block_until_ready()
    assert kernel.shards() == {(X.shape, W.shape)}


@pytest.mark.parametrize(("scale", "axis"), [(3.0, None), (jnp.array([2.0, 3.0]), 0)])
@pytest.mark.parametrize("rows", [0, 4])
def test_vmap_takes_a_scalar_operand_and_an_empty_one(scale, axis, rows):
    op = shunter.kernel(jnp.multiply, rule="... n, -> ... n", name="scale")
    op.register("swapped", lambda x, scale: scale * x)
    x = jnp.ones((2, rows, 3))
    found, expected = (jax.vmap(f, (0, axis))(x, scale) for f in (op, jnp.multiply))
    assert found.shape == expected.shape and (found == expected).all()


@pytest.mark.parametrize("case", ["xla", "no vjp"])
def test_forward_mode_and_second_derivatives_come_from_the_reference(case):
    op = (
        functools.partial(Projection().op, implementation="xla")
        if case == "xla"
        else Projection(vjp=False).op
    )

    def derivatives(f):
        hessian = jax.hessian(lambda w: (f(X, w) ** 2).sum())
        twice = jax.grad(lambda x: (jax.grad(lambda w: (f(x, w) ** 2).sum())(W) ** 2).sum())
        return jax.jit(lambda: (jax.jvp(f, (X, W), (X + 1, W.T)), hessian(W), twice(X)))()

    assert_close(derivatives(op), derivatives(project), 1e-5)


def test_forward_mode_of_a_backend_with_a_vjp_names_the_fix():
    with pytest.raises(NotImplementedError, match="implementation='xla'"):
        jax.jvp(Projection().op, (X, W), (X, W))


@pytest.mark.parametrize(("saved", "runs"), [("shunter.project", 2), ("something else", 3)])
def test_a_remat_policy_can_save_the_results(saved, runs):
    op = Projection().op
    policy = jax.checkpoint_policies.save_only_these_names(saved)
    loss = jax.checkpoint(lambda x: jnp.sin(op(x, W)).sum(), policy=policy)
    text = jax.jit(jax.value_and_grad(loss)).lower(X).compile().as_text()
    assert text.count("custom_call_target=") == runs


def test_absent_operands_integers_and_several_results():
    def reference(x, shift, picks, *, power):
        y = (x if shift is None else x + shift) ** power
        return {"picked": jnp.take_along_axis(y, picks[..., None], -1)[..., 0], "top": y.argmax(-1)}

    op = shunter.kernel(reference, rule="... k, k, ... -> ..., ...")
    op.register("again", reference)
    picks = jnp.arange(15).reshape(3, 5) % 4
    for shift in (None, W[0]):
        assert (op(X, shift, picks, power=3)["top"] == reference(X, shift, picks, power=3)["top"]).all()
        ours, plain = (
            with_gradients(lambda x, shift, f=f: f(x, shift, picks, power=3)["picked"], X, shift)
            for f in (op, reference)
        )
        assert_close(ours, plain, 1e-6)


def test_an_op_with_no_reference_runs_and_says_why_it_has_no_gradient():
    op = shunter.kernel(rule="... k -> ... k", name="sort", result_shapes=lambda x: x)
    op.register("numpy", lambda x: in_numpy(np.sort, x, x))
    np.testing.assert_array_equal(jax.vmap(op)(X), np.sort(X))
    with pytest.raises(NotImplementedError, match=r"sort has no gradient.*vjp=\(fwd, bwd\)"):
        jax.grad(lambda x: op(x).sum())(X)


def test_a_backend_may_make_refs():
    def forward(x):
        total = jax.new_ref(x)
        total[...] += x
        return jax.freeze(total)

    op = shunter.kernel(lambda x: 2 * x, rule="... -> ...")
    op.register("refs", forward)
    rows = jax.device_put(W, jax.NamedSharding(shunter.mesh(devices=jax.devices()[:2]), jax.P("data")))
    for x in (W, rows):
        assert_close(with_gradients(op, x), with_gradients(lambda x: 2 * x, x), 1e-6)


def test_equal_calls_are_traced_once_however_many_layers_make_them():
    traced = []

    def forward(x):
        traced.append("forward")
        return jnp.sin(x)

    def fwd(x):
        traced.append("fwd")
        return jnp.sin(x), x

    def bwd(x, cotangent):
        traced.append("bwd")
        return (cotangent * jnp.cos(x),)

    op = shunter.kernel(jnp.sin, rule="... -> ...")
    op.register("counted", forward, vjp=(fwd, bwd), residuals="...")
    jax.jit(jax.grad(lambda x: functools.reduce(lambda x, _: op(x), range(20), x).sum())).lower(X)
    assert sorted(traced) in (["bwd", "fwd"], ["bwd", "forward", "fwd"])
