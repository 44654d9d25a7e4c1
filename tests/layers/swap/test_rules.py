"""A rule may not leave out a parameter or an adapter that its class uses."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

import shunter
from tests.support.numerics import assert_close
from tests.support.serving import drawn, ops_in, stock_reasons
from tests.support.small_models import MLP, MLP_RULES, LinenMLP, OwnNorm, X, own_norm, variables_of


def call(model):
    return model(X)


def doubled(*args, **kwargs):
    return 2 * jax.lax.dot_general(*args, **kwargs)


@pytest.mark.parametrize("run", [call, nnx.jit(call), nnx.grad(lambda model: model(X).sum())])
def test_an_adapter_that_the_rule_skips_is_an_error(run):
    swapped = shunter.swap(MLP(), rules=MLP_RULES)
    run(swapped)
    swapped.up = nnx.LoRALinear(8, 8, lora_rank=2, use_bias=False, rngs=nnx.Rngs(1))
    with pytest.raises(
        ValueError, match="mlp_rule leaves parameters of MLP unused: up/lora/lora_a, up/lora/lo"
    ):
        run(swapped)
    assert not shunter.verify(shunter.swap(MLP()), shunter.swap(MLP(), rules={MLP: lambda _, x: x}), X).ok


def test_a_parameter_that_is_read_and_then_dropped_is_unused():
    swapped = shunter.swap(OwnNorm(), rules={OwnNorm: lambda norm, x: (own_norm(norm, x), x)[1]})
    with shunter.options(strict=True), pytest.raises(shunter.FallbackError):  # A CPU has no kernel.
        swapped(X)
    with pytest.raises(ValueError, match="unused: gain"):
        swapped(X)


class LinenLoRA(linen.Module):
    features: int
    use_bias: bool = False

    @linen.compact
    def __call__(self, x):
        shapes = {"kernel": (8, 8), "a": (8, 2), "b": (2, 8)}
        kernel, a, b = (self.param(name, linen.initializers.normal(), size) for name, size in shapes.items())
        return x @ (kernel + a @ b)


@pytest.mark.parametrize("cls", [LinenMLP, linen.remat(LinenMLP)], ids=["plain", "remat"])
def test_so_it_is_in_linen(cls):
    plain, adapted = (linen.Sequential([cls(layer)]) for layer in (linen.Dense, LinenLoRA))
    assert ops_in(shunter.swap(plain, rules=MLP_RULES).apply, variables_of(plain), X) == {"gated_mlp"}
    with pytest.raises(ValueError, match="unused: layers_0/down/a, layers_0/down/b"):
        shunter.swap(adapted, rules=MLP_RULES).apply(variables_of(adapted), X)


def test_a_linen_part_that_belongs_to_another_module_is_checked_too():
    class Holder(linen.Module):
        part: linen.Module

        def __call__(self, x):
            return self.part(x)

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return Holder(LinenLoRA(8, name="outside"))(x)

    swapped = shunter.swap(Model(), rules={Holder: lambda m, x: x @ m.part.variables["params"]["kernel"]})
    with pytest.raises(ValueError, match="unused: outside/a, outside/b"):
        swapped.apply(variables_of(Model()), X)


def test_what_the_class_does_not_use_either_is_no_error():
    model = MLP()
    model.head = nnx.LoRALinear(8, 8, lora_rank=2, rngs=nnx.Rngs(1))
    assert ops_in(call, shunter.swap(model, rules=MLP_RULES)) == {"gated_mlp"}


class Doubling(nnx.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Adapter(nnx.Variable):
    pass


@pytest.mark.parametrize(
    ("layer", "settings"),
    [
        (Doubling, {}),
        (nnx.Linear, {"dot_general": doubled}),
        (nnx.LoRALinear, {"lora_rank": 2, "lora_param_type": Adapter}),
    ],
)
def test_a_part_that_adapts_with_no_parameter_is_called_by_the_class(layer, settings):
    model = MLP()
    model.up = drawn(layer(8, 8, use_bias=False, **settings, rngs=nnx.Rngs(1)))
    swapped = shunter.swap(model, rules=MLP_RULES)
    assert_close(swapped(X), model(X), 1e-6)
    assert "the rule does not call up" in stock_reasons(call, swapped)
    calls_it = shunter.swap(model, rules={MLP: lambda mlp, x: MLP.__call__(mlp, x)})
    assert "the rule" not in stock_reasons(call, calls_it)


def test_so_is_a_linen_part():
    model = LinenMLP(lambda *args, **kwargs: linen.Dense(*args, **kwargs, dot_general=doubled))
    swapped, variables = shunter.swap(model, rules=MLP_RULES), variables_of(model)
    assert_close(swapped.apply(variables, X), model.apply(variables, X), 1e-6)
    assert "the rule does not call down" in stock_reasons(swapped.apply, variables, X)


def test_the_check_is_made_once_and_leaves_no_mark():
    class Cache:
        def __init__(self):
            self.entries = []

    traces = []

    def rule(norm, x, cache=None, seen=None):
        traces.append(None)
        norm.calls[...] += 1
        if cache:
            cache.entries.append(x)
            seen["calls"] += 1
        return own_norm(norm, x)

    norm, cache, seen = OwnNorm(), Cache(), {"calls": 0}
    norm.calls = nnx.Variable(jnp.zeros(()))
    swapped = shunter.swap(norm, rules={OwnNorm: rule})
    swapped(X, cache, seen)
    assert (len(cache.entries), seen["calls"], swapped.calls[...]) == (1, 1, 1)
    traces.clear()
    with jax.checking_leaks():
        jax.eval_shape(nnx.jit(lambda norm: norm(norm(norm(X)))), nnx.clone(swapped))
    assert len(traces) == 4


def test_a_rule_that_needs_values_still_runs_eagerly():
    swapped = shunter.swap(OwnNorm(), rules={OwnNorm: lambda m, x: own_norm(m, x) if x.any() else x})
    assert_close(swapped(X), OwnNorm()(X), 1e-6)


def test_a_rule_can_refuse_a_module():
    def rule(norm, x):
        raise AssertionError

    rule.fallback_reason = lambda norm: "it is too narrow"
    swapped = shunter.swap(OwnNorm(), rules={OwnNorm: rule})
    assert stock_reasons(call, swapped) == shunter.swap_summary(swapped).left[0].reason == "it is too narrow"
