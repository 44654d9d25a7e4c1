"""Libraries that replace JAX's functions while a model runs, to give each layer its own adapter."""

import contextlib
import functools
import inspect
import types
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

import shunter
from shunter import ops
from shunter.runtime.intercept import interceptors
from tests.support.numerics import assert_close, normal, with_gradients
from tests.support.serving import drawn, kernel_calls, ops_in, stock_reasons
from tests.support.small_models import MLP, MLP_RULES, LinenMLP, X, variables_of


def _forward(*args, _shunter_test_hook=None, **kwargs):
    return _shunter_test_hook(*args, **kwargs)


@contextlib.contextmanager
def replacing(owner, name, change):
    """Passes each result through `change`. Like qwix, it replaces a function's code, and so its aliases."""
    function = getattr(owner, name)
    if not inspect.isfunction(function):
        with mock.patch.object(owner, name, lambda *args, **kwargs: change(function(*args, **kwargs))):
            yield
        return
    original = types.FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    function.__code__ = _forward.__code__
    function.__kwdefaults__ = {
        "_shunter_test_hook": lambda *args, **kwargs: change(original(*args, **kwargs))
    }
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = original.__code__, original.__kwdefaults__


def running_nnx_module():
    frame = inspect.currentframe()
    while not isinstance(frame.f_locals.get("self"), nnx.Module):
        frame = frame.f_back
    return frame.f_locals["self"]


def by_the_gain_of(kind):
    return lambda y: y * m.gain[...] if isinstance(m := running_nnx_module(), kind) else y


class Adapted(nnx.Module):
    """Gives each linear layer and attention a gain, which only the interceptor reads."""

    def __init__(self, model):
        self.model = model
        for number, (_, part) in enumerate(nnx.iter_modules(model)):
            if isinstance(part, nnx.Linear | nnx.MultiHeadAttention):
                part.gain = nnx.LoRAParam(jnp.float32(1 + number / 8))

    def __call__(self, x):
        with (
            replacing(jax.lax, "dot_general", by_the_gain_of(nnx.Linear)),
            replacing(jax.nn, "dot_product_attention", by_the_gain_of(nnx.MultiHeadAttention)),
        ):
            return self.model(x)


def build():
    rngs = nnx.Rngs(0)
    attention = nnx.MultiHeadAttention(2, 8, decode=False, use_bias=False, rngs=rngs)
    linears = (nnx.Linear(8, 8, rngs=rngs) for _ in range(2))
    return nnx.Sequential(*linears, attention, MLP(), shunter.nnx.GatedMLP(8, 8, rngs=rngs))


def results(model):
    return jax.tree.leaves(with_gradients(lambda model, x: model(x), model, X))


def test_nnx_adapters_are_right_in_both_orders():
    swap = functools.partial(shunter.swap, rules=MLP_RULES)
    stock = Adapted(build())
    expected = results(stock)
    assert all(jax.tree.leaves(nnx.state(jax.grad(lambda m: m(X).sum())(stock), nnx.LoRAParam)))
    for model in (swap(stock), Adapted(swap(build()))):
        assert_close(results(model), expected, 1e-5)
    assert_close(model(X), expected[0], 1e-5)
    reported = {
        call.op for call in kernel_calls(lambda model: model(X), model) if "intercepting" in call.reason
    }
    assert reported == {"attention", "gated_mlp", "mlp_rule"}
    assert ops_in(lambda model: model(X), model.model) == {"attention", "gated_mlp", "linear"}


def test_fp8_gives_way_and_strict_refuses():
    model = Adapted(nnx.Linear(8, 8, rngs=nnx.Rngs(0)))
    with shunter.options(strict=True):
        assert_close(shunter.swap(model)(X), model(X), 0)
        with pytest.raises(shunter.FallbackError, match=r"intercepting jax\.lax\.dot_general"):
            shunter.swap(model, quantize="fp8")(X)
    assert_close(shunter.swap(model, quantize="fp8")(X), model(X), 0)
    with replacing(jnp, "dot", jnp.negative), pytest.raises(ValueError, match="Pass quantize=None"):
        ops.linear(X, jnp.eye(8), quantize="fp8")


def test_verify_compares_an_intercepted_model():
    model = Adapted(MLP())
    assert shunter.verify(model, shunter.swap(model, rules=MLP_RULES), X).ok


def by_path(call, args, kwargs, context):
    result = call(*args, **kwargs)
    return result * len(context.module.name) if isinstance(context.module, linen.Dense) else result


@pytest.mark.parametrize(
    "intercepting",
    [lambda: replacing(jax.lax, "dot_general", jnp.tanh), lambda: linen.intercept_methods(by_path)],
    ids=["a patch", "Flax's hook"],
)
def test_linen_parts_are_called_while_they_are_intercepted(intercepting):
    variables = variables_of(LinenMLP())
    with intercepting():
        expected = LinenMLP().apply(variables, X)
        for model in (shunter.swap(LinenMLP(), rules=MLP_RULES), shunter.linen.GatedMLP(8)):
            assert_close(model.apply(variables, X), expected, 1e-6)
            assert "intercept" in stock_reasons(functools.partial(model.apply), variables, X)


QUERY, TABLE = normal(1, (1, 5, 2, 4)), normal(2, (8, 8))


@pytest.mark.parametrize(
    ("owner", "name", "op"),
    [
        (jnp, "dot", lambda: ops.linear(X, TABLE)),
        (jax.lax, "dot_general", lambda: ops.linear(X, TABLE)),
        (jnp, "dot", lambda: ops.gated_mlp(X, TABLE, TABLE, TABLE)),
        (jnp, "einsum", lambda: ops.attention(QUERY, QUERY, QUERY)),
        (jnp, "einsum", lambda: ops.linear_cross_entropy(X, TABLE, jnp.ones((2, 5), int))),
        (jax.lax, "rsqrt", lambda: ops.rms_norm(X)),
    ],
)
def test_no_trace_of_an_op_keeps_an_interceptor(owner, name, op):
    def scaled(gain):
        with replacing(owner, name, lambda y: y * gain):
            return op()

    before = op()
    once, doubled = jax.jit(lambda a, b: (scaled(a), scaled(b)))(1.0, 2.0)
    assert_close((once, op()), (before, before), 1e-5)
    assert not jnp.allclose(doubled, once)


def test_a_backend_that_is_named_still_serves_and_is_traced_anew():
    op = shunter.kernel(jnp.sin, "... -> ...", name="named")
    op.register("mine", lambda x: jax.lax.rsqrt(x))
    for gain in (2.0, 3.0):
        with replacing(jax.lax, "rsqrt", lambda y, gain=gain: y * gain):
            assert op(1.0, implementation="mine") == gain
    assert op(1.0) == 1

    model = Adapted(shunter.swap(drawn(build().layers[2])))
    with shunter.options(implementation={"attention": "cudnn"}):
        assert ops_in(lambda model: model(X), model) == {"attention"}


def test_a_backward_pass_is_not_traced_under_an_interceptor_that_came_later():
    op = shunter.kernel(jnp.sin, "... -> ...", name="late")
    op.register("mine", jnp.sin, vjp=(lambda x: (jnp.sin(x), x), lambda x, dy: (jax.lax.rsqrt(x) * dy,)))
    pull_back = jax.vjp(op, 1.0)[1]
    with replacing(jax.lax, "rsqrt", jnp.negative), pytest.raises(RuntimeError, match="same side"):
        pull_back(1.0)
    assert jax.grad(op)(1.0) == 1


def test_jax_as_it_comes_is_not_taken_for_intercepted():
    assert interceptors.reason() is None
    for patch in (mock.Mock(), functools.partial(jnp.matmul), jax.jit(lambda a, b: a @ b)):
        with mock.patch.object(jnp, "matmul", patch):
            assert "jax.numpy.matmul" in interceptors.reason()
