import functools
import inspect

import jax
import pytest
from flax import linen

import shunter
from tests.support.numerics import assert_close, relative_error
from tests.support.serving import ops_in, stock_reasons
from tests.support.small_models import (
    KEY,
    LinenModel,
    LinenOwnNorm,
    LinenStacked,
    X,
    linen_own_norm,
    variables_of,
)

RULES = {LinenOwnNorm: linen_own_norm}
EVERY_OP = {"attention", "layer_norm", "linear", "rms_norm"}


@pytest.mark.parametrize(
    "model", [LinenModel(), LinenStacked()], ids=["lists and dicts", "scan, remat and vmap"]
)
def test_the_swapped_model_runs_on_the_originals_variables(model):
    swapped, variables = shunter.swap(model, rules=RULES), variables_of(model)
    assert ops_in(swapped.apply, variables, X) == EVERY_OP
    assert ops_in(model.apply, variables, X) == set()
    assert_close(jax.jit(swapped.apply)(variables, X), jax.jit(model.apply)(variables, X), 1e-5)


def test_one_seed_makes_the_same_variables_with_a_rule_that_only_reads_them():
    model = linen.Sequential([LinenOwnNorm(), linen.RMSNorm(scale_init=linen.initializers.normal())])
    ours, stock = (module.init(KEY, X) for module in (shunter.swap(model, rules=RULES), model))
    assert jax.tree.structure(ours) == jax.tree.structure(stock)
    assert_close(ours, stock, 0)


def test_swapping_twice_changes_nothing():
    once = shunter.swap(LinenModel(), rules=RULES)
    assert shunter.swap(once, rules=RULES) == once
    assert ops_in(shunter.swap(once).apply, variables_of(once), X) == EVERY_OP


@pytest.mark.parametrize("method", ["encode", LinenModel.encode])
def test_other_methods_are_swapped_too(method):
    model = LinenModel(depth=1)
    assert "attention" in ops_in(
        functools.partial(shunter.swap(model).apply, method=method), variables_of(model), X
    )


def test_a_swapped_part_leaves_the_rest_of_a_model_alone():
    model = linen.Sequential([shunter.swap(linen.RMSNorm()), linen.LayerNorm()])
    assert ops_in(model.apply, variables_of(model), X) == {"rms_norm"}


def test_a_trace_of_the_stock_model_is_not_reused():
    model = linen.Sequential([linen.jit(linen.RMSNorm)()])
    variables = variables_of(model)
    found = [ops_in(module.apply, variables, X) for module in (model, shunter.swap(model), model.clone())]
    assert found == [set(), {"rms_norm"}, set()]


def test_only_and_skip_choose_by_path():
    swapped = shunter.swap(LinenModel(), only=["layers_*/norm", "heads_main"], skip="layers_0")
    summary = shunter.swap_summary(swapped, X)
    assert [entry.path for entry in summary.swapped] == ["layers_1/norm"]
    assert [entry.path for entry in summary.left if "XLA's matmul" in entry.reason] == ["heads_main"]
    assert ops_in(swapped.apply, variables_of(swapped), X) == {"layer_norm", "linear"}


def test_a_glob_that_matches_nothing_is_an_error_at_the_first_run():
    model = LinenModel(depth=1)
    swapped = shunter.swap(model, skip="layers_0/atention")
    for run, first in ((swapped.init, KEY), (swapped.apply, variables_of(model))):
        with pytest.raises(ValueError, match=r"matches nothing.*'layers_0/attention'"):
            jax.eval_shape(run, first, X)


class Doubled(linen.RMSNorm):
    @linen.compact
    def __call__(self, x):
        return 2 * super().__call__(x)


def test_a_subclass_that_overrides_call_is_left_alone_and_reported():
    model = linen.Sequential([Doubled()])
    swapped, variables = shunter.swap(model), variables_of(model)
    assert ops_in(swapped.apply, variables, X) == set()
    assert "overrides the __call__" in stock_reasons(swapped.apply, variables, X)
    assert "overrides the __call__" in shunter.swap_summary(swapped, X).left[0].reason


def test_a_decorator_round_an_inherited_call_is_kept():
    def twice(call):
        return functools.wraps(call)(lambda self, x: 2 * call(self, x))

    class Decorated(linen.RMSNorm):
        __call__ = twice(inspect.unwrap(linen.RMSNorm.__call__))

    variables = variables_of(Decorated())
    assert_close(shunter.swap(Decorated()).apply(variables, X), 2 * linen.RMSNorm().apply(variables, X), 0)


@pytest.mark.parametrize("change", [shunter.swap, lambda m: shunter.remat(shunter.swap(m))])
def test_what_decorators_did_to_the_class_is_kept(change):
    registry = []

    def configured(cls):
        init = cls.__init__

        def __init__(self, *args, **kwargs):
            object.__setattr__(self, "config", dict(kwargs))
            init(self, *args, **kwargs)

        cls.__init__, cls.__hash__ = __init__, lambda self: 7
        return cls

    class Registered(linen.Module):
        def __init_subclass__(cls, *, family, **options):
            super().__init_subclass__(**options)
            registry.append(family)

    @configured
    class Model(Registered, family="mine", kw_only=True):
        width: int

        @linen.compact
        def __call__(self, x):
            return linen.RMSNorm()(linen.Dense(self.config["width"])(x))

    model = Model(width=3)
    changed, variables = change(model), variables_of(model)
    assert (hash(changed), registry) == (7, ["mine"])
    assert "rms_norm" in ops_in(changed.apply, variables, X)
    assert_close(changed.apply(variables, X), model.apply(variables, X), 1e-6)


def test_a_swapped_class_can_be_transformed_and_subclassed():
    class Wider(type(shunter.swap(linen.Dense(3)))):
        extra: int = 0

    model = linen.remat(Wider)(4, extra=1)
    assert model.extra == 1 and ops_in(model.apply, variables_of(model), X) == {"linear"}


def test_an_unknown_attention_fn_is_left_alone_and_reported():
    def values(query, key, value):
        return value

    model = linen.MultiHeadAttention(2, attention_fn=values)
    swapped, variables = shunter.swap(model), variables_of(model)
    assert "its attention_fn, values," in shunter.swap_summary(swapped, X).left[0].reason
    assert_close(swapped.apply(variables, X), model.apply(variables, X), 1e-6)


def test_a_rule_may_hand_a_call_back_to_the_class():
    model = LinenOwnNorm()
    swapped = shunter.swap(
        model, rules={LinenOwnNorm: lambda module, x: 2 * LinenOwnNorm.__call__(module, x)}
    )
    assert_close(swapped.apply(variables_of(model), X), 2 * model.apply(variables_of(model), X), 0)


def test_quantize_reaches_the_dense_layers():
    model = linen.Dense(16)
    ours, stock = (m.apply(variables_of(model), X) for m in (shunter.swap(model, quantize="fp8"), model))
    assert 5e-3 < relative_error(ours, stock) < 0.1


def test_quantize_is_passed_to_the_rules_that_ask_for_it():
    swapped = shunter.swap(LinenOwnNorm(), rules={LinenOwnNorm: lambda _, x, *, quantize=None: quantize})
    assert swapped.apply({}, X) is None
    assert shunter.swap(swapped, quantize="fp8").apply({}, X) == "fp8"


def doubling(call, args, kwargs, context):
    result = call(*args, **kwargs)
    chosen = isinstance(context.module, linen.Dense | linen.LayerNorm | LinenOwnNorm)
    return 2 * result if chosen and context.method_name == "__call__" else result


class Intercepting(linen.Module):
    """Changes its layers from inside, as libraries for LoRA do."""

    @linen.compact
    def __call__(self, x):
        with linen.intercept_methods(doubling):
            return LinenModel(depth=1)(x)


def test_the_models_own_interceptors_still_see_its_layers():
    model = Intercepting()
    swapped, variables = shunter.swap(model, rules=RULES), variables_of(model)
    assert ops_in(swapped.apply, variables, X) == EVERY_OP
    for changed in (swapped, shunter.remat(model, only="*/norm")):
        assert_close(jax.jit(changed.apply)(variables, X), jax.jit(model.apply)(variables, X), 1e-5)


@pytest.mark.parametrize(
    "options", [{"quantize": "fp8"}, {"rules": {linen.Dense: lambda m, x: -linen.Dense.__call__(m, x)}}]
)
def test_swapping_a_model_keeps_an_earlier_swap_of_its_part(options):
    model = linen.Sequential([shunter.swap(linen.Dense(8), **options)])
    assert_close(*(m.apply(variables_of(model), X) for m in (shunter.swap(model), model)), 0)


def test_a_rule_reaches_the_norms_inside_our_attention():
    model = shunter.linen.MultiHeadAttention(2, normalize_qk=True)
    variables = variables_of(model)
    assert "layer_norm" in ops_in(model.apply, variables, X)
    swapped = shunter.swap(model, rules={linen.LayerNorm: lambda m, x: x * m.variables["params"]["scale"]})
    assert "layer_norm" not in ops_in(swapped.apply, variables, X)


def test_a_gated_mlp_is_not_quantized_if_its_kernels_are_skipped():
    model = shunter.linen.GatedMLP(16)
    variables = variables_of(model)
    skipped = shunter.swap(model, quantize="fp8", skip=["gate", "up", "down"])
    assert_close(skipped.apply(variables, X), model.apply(variables, X), 0)
    with pytest.raises(ValueError, match="all three or none"):
        shunter.swap(model, quantize="fp8", skip="down").apply(variables, X)
