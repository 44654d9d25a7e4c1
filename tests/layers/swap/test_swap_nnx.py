import dataclasses
import functools

import jax
import pytest
from flax import nnx

import shunter
from tests.support.numerics import assert_close, relative_error
from tests.support.serving import drawn, ops_in
from tests.support.small_models import OwnNorm, Stacked, X, build, own_norm

RULES = {OwnNorm: own_norm}


def call(model, x=X):
    return model(x)


def swapped_paths(model):
    return {entry.path for entry in shunter.swap_summary(model).swapped}


def test_the_original_is_untouched_and_shares_its_arrays():
    model = build()
    swapped = shunter.swap(model, rules=RULES)
    assert ops_in(call, model) == set()
    assert ops_in(call, swapped) == {"attention", "layer_norm", "linear", "rms_norm"}
    assert jax.tree.structure(nnx.state(swapped)) == jax.tree.structure(nnx.state(model))
    assert all(a is b for a, b in zip(jax.tree.leaves(swapped), jax.tree.leaves(model), strict=True))
    assert_close(jax.jit(call)(swapped), jax.jit(call)(model), 1e-5)

    swapped.eval()
    assert model.layers[0].attention.deterministic is None


def test_swapping_twice_changes_nothing():
    once = shunter.swap(build(), rules=RULES, quantize="fp8")
    for again in (shunter.swap(once), shunter.swap(once, rules=RULES, quantize="fp8")):
        assert jax.tree.structure(again) == jax.tree.structure(once)


def test_modules_under_scan_remat_and_vmap_are_reached():
    model = build(Stacked)
    swapped = shunter.swap(model, rules=RULES)
    assert ops_in(call, swapped) == {"attention", "layer_norm", "linear", "rms_norm"}
    assert_close(jax.jit(call)(swapped), jax.jit(call)(model), 1e-5)


def test_a_shared_module_stays_shared():
    linear = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    first, second = shunter.swap(nnx.Sequential(linear, linear)).layers
    assert first is second and isinstance(first, shunter.nnx.Linear)


@pytest.mark.parametrize("glob", ["layers/0", "layers/1", "layers/1/layers/0"])
def test_a_glob_finds_a_shared_module_under_any_of_its_paths(glob):
    linear = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    model = nnx.Sequential(linear, nnx.Sequential(linear))
    model.layers[1].owner = model
    assert type(shunter.swap(model, skip=glob, quantize="fp8").layers[0]) is nnx.Linear
    assert type(shunter.swap(model, only=glob).layers[0]) is shunter.nnx.Linear


def test_only_and_skip_choose_by_path():
    swapped = shunter.swap(build(), only=["layers/*/norm", "heads"], skip="layers/0", quantize="fp8")
    assert swapped_paths(swapped) == {"layers/1/norm", "heads/main"}


@pytest.mark.parametrize("argument", ["only", "skip"])
def test_a_glob_that_matches_nothing_is_an_error(argument):
    with pytest.raises(ValueError, match=f"'layers/0/atention' in `{argument}`.*'layers/0/attention'"):
        shunter.swap(build(), **{argument: ["heads", "layers/0/atention"]})


class Doubled(nnx.RMSNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Labelled(nnx.RMSNorm):
    label = "kept"


def test_a_subclass_is_left_alone_only_if_it_overrides_call():
    model = nnx.Sequential(Doubled(8, rngs=nnx.Rngs(0)), Labelled(8, rngs=nnx.Rngs(0)))
    swapped = shunter.swap(model)
    (left,) = shunter.swap_summary(swapped).left
    assert (left.path, left.reason) == ("layers/0", "it overrides the __call__ of RMSNorm")
    assert type(swapped.layers[0]) is Doubled and swapped.layers[1].label == "kept"
    assert ops_in(call, swapped.layers[1]) == {"rms_norm"}
    with shunter.options(strict=True), pytest.raises(shunter.FallbackError, match="layers/0"):
        shunter.swap(model)

    ruled = shunter.swap(model, rules={Doubled: lambda m, x: 2 * shunter.ops.rms_norm(x, m.scale[...])})
    assert swapped_paths(ruled) == {"layers/0", "layers/1"}
    assert_close(call(ruled.layers[0]), call(model.layers[0]), 1e-6)


def test_attention_functions_are_known_or_reported():
    def halved(*args, **kwargs):
        return nnx.dot_product_attention(*args, **kwargs) / 2

    rotary = functools.partial(nnx.dot_product_attention_with_rope, rope=nnx.RoPE())
    for function, known in ((rotary, True), (halved, False)):
        model = nnx.MultiHeadAttention(2, 8, decode=False, attention_fn=function, rngs=nnx.Rngs(0))
        swapped = shunter.swap(model)
        assert ("attention" in ops_in(call, swapped)) == known
        assert ("its attention_fn, halved," in repr(shunter.swap_summary(swapped))) != known
        assert_close(jax.jit(call)(swapped), jax.jit(call)(model), 1e-5)


def test_a_rule_may_hand_a_call_back_to_the_class():
    model = build()
    swapped = shunter.swap(model, rules={OwnNorm: lambda module, x: OwnNorm.__call__(module, x)})
    assert_close(call(swapped.layers[0].own), call(model.layers[0].own), 0)


def test_quantize_reaches_the_linear_layers():
    model = nnx.Linear(8, 16, rngs=nnx.Rngs(0))
    assert 5e-3 < relative_error(call(shunter.swap(model, quantize="fp8")), call(model)) < 0.1


def test_the_summary_folds_layers_that_repeat():
    lines = [line.split() for line in repr(shunter.swap_summary(shunter.swap(build()))).splitlines()]
    assert ["layers/*/attention", "2", "MultiHeadAttention", "ops.attention"] in lines
    assert ["layers/*/own", "2", "OwnNorm", "left:"] in [line[:4] for line in lines]


def test_the_summary_does_not_count_what_xlas_matmul_serves():
    model = nnx.Sequential(nnx.Linear(8, 8, rngs=nnx.Rngs(0)), shunter.nnx.GatedMLP(8, 8, rngs=nnx.Rngs(0)))
    (left,) = shunter.swap_summary(shunter.swap(model)).left
    assert left.path == "layers/0" and "XLA's matmul" in left.reason
    assert not shunter.swap_summary(shunter.swap(model, quantize="fp8")).left


def test_an_optimizer_state_made_before_the_swap_says_what_to_do():
    model = build()
    with pytest.raises(ValueError, match=r"call shunter\.swap before tx\.init"):
        jax.tree.map(lambda *_: None, shunter.swap(model), model)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (OwnNorm, {}, "Build the module first"),
        ({"params": {}}, {}, "not its variables"),
        (OwnNorm(), {"rules": {"OwnNorm": own_norm}}, "maps a module's class to a function"),
        (OwnNorm(), {"quantize": "int4"}, "Choose 'fp8'"),
    ],
)
def test_mistaken_arguments_are_explained(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        shunter.swap(model, **options)


def test_quantize_is_passed_to_the_rules_that_ask_for_it():
    rules = {OwnNorm: lambda _, x, *, quantize=None: quantize}
    swapped = shunter.swap(OwnNorm(), rules=rules)
    assert swapped(X) is None
    assert shunter.swap(swapped, quantize="fp8")(X) == "fp8"


def test_a_skipped_layer_of_a_gated_mlp_is_not_quantized():
    mlp = shunter.nnx.GatedMLP(8, 16, rngs=nnx.Rngs(0))
    assert ops_in(call, shunter.swap(mlp, quantize="fp8")) == {"gated_mlp"}
    gate, up = (shunter.ops.linear(X, layer.kernel[...], quantize="fp8") for layer in (mlp.gate, mlp.up))
    swapped = shunter.swap(mlp, quantize="fp8", skip="down")
    assert_close(swapped(X), (jax.nn.silu(gate) * up) @ mlp.down.kernel[...], 1e-6)


def test_fp8_serves_the_base_of_a_lora_layer():
    layer = drawn(nnx.LoRALinear(8, 8, lora_rank=2, use_bias=False, rngs=nnx.Rngs(0)))
    expected = shunter.ops.linear(X, layer.kernel[...], quantize="fp8") + layer.lora(X)
    assert_close(shunter.swap(layer, quantize="fp8")(X), expected, 1e-6)


def test_a_frozen_dataclass_is_swapped():
    @dataclasses.dataclass(frozen=True, init=False, eq=False)
    class Frozen(nnx.Linear):
        pass

    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    object.__setattr__(model, "__class__", Frozen)
    assert swapped_paths(shunter.swap(model, quantize="fp8")) == {""}


def test_a_layers_own_quantize_is_not_taken_for_ours():
    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    model.quantize = "fp8"
    swapped = shunter.swap(model)
    assert "`quantize` of its own" in shunter.swap_summary(swapped).left[0].reason
    assert_close(swapped(X), model(X), 0)
