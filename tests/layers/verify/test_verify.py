import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

import shunter
from shunter import ops
from tests.support.small_models import (
    KEY,
    LinenModel,
    LinenOwnNorm,
    LinenStacked,
    OwnNorm,
    Stacked,
    X,
    build,
    linen_own_norm,
    own_norm,
    variables_of,
)


def faulty_kernel(value=1.0, gradient=1.0):
    """The identity, with a backend whose forward or backward pass is off by a factor."""
    op = shunter.kernel(lambda x: x, rule="... -> ...", name="identity")
    vjp = (lambda x: (x * value, ()), lambda _, cotangent: (cotangent * gradient,))
    op.register("faulty", lambda x: x * value, vjp=vjp)
    return op


def test_a_right_swap_passes_and_prints_each_layer(capsys):
    model = build(layers=1, dtype=jnp.bfloat16)
    swapped = shunter.swap(model, rules={OwnNorm: own_norm}, skip=["*/attention/*", "heads"])
    report = shunter.verify(model, swapped, X)
    assert report.ok and report.first_difference is None
    paths = [layer.path for layer in report.layers]
    assert paths == ["layers/0/norm", "layers/0/attention", "layers/0/own", ""]
    printed = capsys.readouterr().out
    assert "layers/0/attention" in printed and "The models agree" in printed


@pytest.mark.parametrize(
    ("api", "fault", "message"),
    [
        ("nnx", {"value": 1.001}, "result is off"),
        ("linen", {"gradient": 1.001}, "the gradient of"),
        ("nnx", {"value": jnp.nan}, "nan"),
    ],
)
def test_a_wrong_kernel_or_backward_fails_at_its_own_layer(api, fault, message):
    op = faulty_kernel(**fault)
    if api == "nnx":
        model, inputs, wrong = nnx.Sequential(*(OwnNorm() for _ in range(2))), (X,), "layers/0"
        right, faulty = {OwnNorm: own_norm}, {OwnNorm: lambda m, x: op(own_norm(m, x))}
    else:
        model, inputs, wrong = linen.Sequential([LinenOwnNorm() for _ in range(2)]), (X,), "layers_0"
        right, faulty = {LinenOwnNorm: linen_own_norm}, {LinenOwnNorm: lambda m, x: op(linen_own_norm(m, x))}
    swapped = shunter.swap(shunter.swap(model, rules=right), rules=faulty, only=wrong)
    report = shunter.verify(model, swapped, *inputs, quiet=True)
    assert not report.ok and report.first_difference == wrong
    assert [layer.ok for layer in report.layers] == [False, True, False]
    assert f"The first layer that differs is {wrong}" in repr(report) and message in repr(report)


def test_the_tolerance_fits_the_dtype():
    def passes(dtype, factor, **options):
        model, op = OwnNorm(), faulty_kernel(factor)
        swapped = shunter.swap(model, rules={OwnNorm: lambda m, x: op(own_norm(m, x))})
        return shunter.verify(model, swapped, X.astype(dtype), quiet=True, **options).ok

    assert passes(jnp.bfloat16, 1.008) and not passes(jnp.bfloat16, 1.05)
    assert passes(jnp.float32, 1.008, tolerance=0.01)


def test_a_rule_that_forgets_a_parameter_fails_even_where_the_values_agree():
    model = OwnNorm()  # Its gain starts at zero.
    report = shunter.verify(model, shunter.swap(model, rules={OwnNorm: lambda _, x: ops.rms_norm(x)}), X)
    assert "the gradient of gain" in repr(report) and not report


def test_a_result_of_another_dtype_fails():
    model = OwnNorm()
    swapped = shunter.swap(model, rules={OwnNorm: lambda m, x: own_norm(m, x).astype(jnp.bfloat16)})
    assert "is bfloat16[2, 5, 8], and should be float32" in repr(shunter.verify(model, swapped, X))


def test_parameters_that_differ_fail():
    model = nnx.Sequential(OwnNorm())
    swapped = shunter.swap(nnx.clone(model))
    swapped.layers[0].gain[...] += 1
    assert shunter.verify(model, swapped, X).first_difference == "layers/0"


@pytest.mark.slow
def test_dropout_and_state_do_not_disturb_it_and_are_not_disturbed():
    rngs = nnx.Rngs(0)
    attention = nnx.MultiHeadAttention(2, 8, dropout_rate=0.5, decode=False, deterministic=False, rngs=rngs)
    model = nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), attention)
    before = jax.tree.leaves(model)
    assert shunter.verify(model, shunter.swap(model, skip="layers/2/*"), X).ok
    assert all(a is b for a, b in zip(before, jax.tree.leaves(model), strict=True))


@pytest.mark.slow
def test_a_linen_model_with_dropout_is_verified_through_another_method():
    model = LinenModel(depth=1, dropout_rate=0.5)
    swapped = shunter.swap(model, skip="*/attention/*", rules={LinenOwnNorm: linen_own_norm})
    report = shunter.verify(model, swapped, variables_of(model), X, method="encode", rngs={"dropout": KEY})
    assert report.ok
    assert [layer.path for layer in report.layers] == [
        "layers_0/norm",
        "layers_0/attention",
        "layers_0/own",
        "",
    ]


@pytest.mark.slow
def test_layers_under_scan_remat_and_vmap_are_compared():
    op = faulty_kernel(gradient=1.01)
    for model, rules in (
        (build(Stacked), {OwnNorm: lambda m, x: op(own_norm(m, x))}),
        (LinenStacked(), {LinenOwnNorm: lambda m, x: op(linen_own_norm(m, x))}),
    ):
        report = shunter.verify(model, shunter.swap(model, rules=rules, skip="*/attention"), X)
        assert report.first_difference == "blocks/own"
        assert all(layer.value for layer in report.layers) and len(report.layers) == 3


def test_models_that_cannot_be_compared_are_refused():
    with pytest.raises(TypeError, match="One model is NNX"):
        shunter.verify(OwnNorm(), LinenOwnNorm(), X)
    with pytest.raises(ValueError, match="Only one of the two models has the variable"):
        shunter.verify(OwnNorm(), build(), X)


@pytest.mark.slow
def test_fp8_widens_the_tolerance_only_for_the_layers_that_use_it():
    op = faulty_kernel(1.01)
    for model, rules in (
        (
            nnx.Sequential(nnx.Linear(8, 8, rngs=nnx.Rngs(0)), OwnNorm()),
            {OwnNorm: lambda m, x: op(own_norm(m, x))},
        ),
        (
            linen.Sequential([linen.Dense(8), LinenOwnNorm()]),
            {LinenOwnNorm: lambda m, x: op(linen_own_norm(m, x))},
        ),
    ):
        report = shunter.verify(model, shunter.swap(model, rules=rules, quantize="fp8"), X)
        assert [layer.ok for layer in report.layers] == [True, False, True]


def test_a_layer_whose_result_is_dropped_is_not_called_ok():
    class Model(nnx.Module):
        def __init__(self):
            self.norm = OwnNorm()

        def __call__(self, x):
            self.norm(x)
            return x

    model = Model()
    assert "is not used" in repr(shunter.verify(model, shunter.swap(model, rules={OwnNorm: own_norm}), X))


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_wrong_backward_is_found_on_a_mesh(axis_type):
    op, model = faulty_kernel(gradient=1.01), nnx.Sequential(OwnNorm())
    swapped = shunter.swap(model, rules={OwnNorm: lambda m, x: op(own_norm(m, x))})
    with jax.set_mesh(shunter.mesh(data=2, axis_types=axis_type, devices=jax.devices()[:2])):
        report = shunter.verify(model, swapped, jax.device_put(X, jax.P("data")))
    assert report.first_difference == "layers/0" and report.layers[0].value.ok


def test_statistics_that_differ_are_found():
    norm = nnx.BatchNorm(X.shape[-1], use_running_average=True, rngs=nnx.Rngs(0))
    model = nnx.Sequential(norm)
    swapped = shunter.swap(nnx.clone(model))
    swapped.layers[0].mean[...] += 5
    report = shunter.verify(model, swapped, X)
    assert report.first_difference == "layers/0"
    assert "different values of mean" in report.layers[0].fault


def test_a_rule_that_forgets_to_write_a_variable_differs():
    def forgetful(norm, x):
        return nnx.BatchNorm.__call__(nnx.clone(norm), x)

    model = nnx.BatchNorm(8, rngs=nnx.Rngs(0))
    model.large, model.unset = nnx.Variable(jnp.full(3, -1e9)), nnx.Variable(jnp.full(3, jnp.nan))

    def fault(rule):
        return shunter.verify(model, shunter.swap(model, rules={nnx.BatchNorm: rule}), X).layers[0].fault

    assert fault(nnx.BatchNorm.__call__) is None
    assert fault(forgetful).startswith("the variable mean is off")
    assert fault(lambda norm, x: nnx.BatchNorm.__call__(norm, x) + 1).startswith("result is off")


def test_a_statistic_that_is_zero_but_for_rounding_does_not_differ():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.BatchNorm(8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
    )
    assert shunter.verify(model, shunter.swap(model, quantize="fp8"), X).ok


def _sowing(module, x):
    module.sow(nnx.Intermediate, "balance", (x**2).mean())
    return x


def _storing(module, x):
    module.kept[...] = -2e4 - x.sum()
    return x


def _masked(x):
    return jnp.where(jnp.arange(x.shape[-1]) < 2, x, -1e9)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (_sowing, lambda _, x: x),
        (_storing, lambda _, x: x),
        (lambda _, x: _masked(x + 1), lambda _, x: _masked(x)),
        (lambda _, x: (x + 1, jnp.full(2, 1e9)), lambda _, x: (x, jnp.full(2, 1e9))),
        (lambda _, x: (x, x.argmax(-1) + 500_000), lambda _, x: (x, x.argmin(-1) + 500_000)),
    ],
    ids=["sown", "very negative state", "masked logits", "beside a large result", "large ids"],
)
@pytest.mark.filterwarnings("ignore:Using .Module.sow")
def test_a_mistake_is_not_lost_among_large_numbers_or_new_variables(right, wrong):
    class Layer(nnx.Module):
        def __init__(self):
            self.kept = nnx.Variable(jnp.zeros(()))

        __call__ = right

    def passes(rule):
        return shunter.verify(Layer(), shunter.swap(Layer(), rules={Layer: rule}), X, quiet=True).ok

    assert (passes(right), passes(wrong)) == (True, False)
