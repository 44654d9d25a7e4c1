"""Which backend serves, and how a fallback is announced."""

import re
import warnings

import jax
import jax.numpy as jnp
import pytest

import shunter
from shunter.runtime import options
from shunter.runtime.explain.targets import TARGETS
from shunter.runtime.hardware import CHIPS, Hardware, hardware_of
from tests.support.hopper import H100, lower_for_hopper

X = jnp.ones((2, 4))
A100 = Hardware("cuda", "NVIDIA A100", (8, 0))


def numbered(name="count", **backends):
    """An op whose result says which backend ran: 0 for the reference, then 1, 2 and so on."""
    op = shunter.kernel(lambda x, **_: jnp.floor(x / 2), rule="... k -> ... k", name=name)
    for number, (backend, settings) in enumerate(backends.items(), 1):
        op.register(backend, lambda x, number=number, **_: jnp.full_like(x, number), **settings)
    return op


def served(op, x=X, **keywords):
    return int(op(x, **keywords)[0, 0])


def refuse(*_, **__):
    return "it needs a multiple of 64"


def on_gpu(kind):
    device = jax.sharding.AbstractDevice(kind, 132, "cuda")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device))


def test_the_call_then_options_then_priority_decide():
    op = numbered(low={"priority": 1}, high={"priority": 2}, unasked={"priority": 0})
    assert served(op) == 2
    with shunter.options(implementation="low"):
        assert served(op) == 1
        assert served(op, implementation="unasked") == 3
        with shunter.options(implementation={"count": "xla"}):
            assert served(op) == 0
        with shunter.options(implementation={"another op": "xla"}, strict=True):
            assert served(op) == 1
    assert served(numbered(unasked={"priority": 0})) == 0


def test_priority_and_supports_see_the_shapes_and_keywords():
    op = numbered(
        wide={"priority": lambda x, **_: x.shape[1] // 8 * 2},
        even={"supports": lambda x, step=0: "the step is odd" if step % 2 else None},
    )
    assert [served(op), served(op, jnp.ones((2, 8))), served(op, step=1)] == [2, 1, 0]


def test_options_are_part_of_the_cache_key_of_jit():
    step = jax.jit(numbered(first={"priority": 2}, second={}))
    with shunter.options(implementation="second"):
        assert served(step) == 2
    assert served(step) == 1


def test_the_backward_pass_keeps_the_options_of_its_call():
    op = shunter.kernel(jnp.sin, rule="... -> ...")
    op.register("odd", jnp.sin, vjp=(lambda x: (jnp.sin(x), None), lambda _, g: (7 * g,)), priority=0)

    def loss(x):
        with shunter.options(implementation="odd"):
            return op(x)

    assert jax.jit(jax.grad(loss))(0.0) == 7


def test_registering_a_name_again_replaces_it():
    op = numbered(mine={})
    op.register("mine", lambda x: x + 8)
    assert served(op) == 9 and op.implementations == ("xla", "mine")


@pytest.mark.parametrize("call", [lambda f: f, jax.jit, jax.vmap])
@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("picky", "a multiple of 64"),
        ("gpu", "runs on cuda, and this call is on cpu"),
        ("typo", "no backend 'typo'"),
    ],
)
def test_a_named_backend_that_cannot_serve_raises_and_names_one_that_can(call, name, why):
    op = numbered(picky={"supports": refuse}, gpu={"platform": "cuda"}, works={})
    with pytest.raises(shunter.FallbackError, match=f"{why}.*Use implementation='works' or 'xla'"):
        call(lambda x: op(x, implementation=name))(X)


def test_a_name_for_every_op_passes_by_those_that_lack_it_and_a_name_for_one_op_does_not():
    op = numbered(mine={})
    with shunter.options(implementation="cudnn", strict=True):
        assert served(op) == 1
    with (
        shunter.options(implementation={"count": "cudnn"}),
        pytest.raises(ValueError, match="no backend 'cudnn'"),
    ):
        served(op)


@pytest.mark.parametrize(
    ("misspelt", "message"),
    [("cutlas", "no op has such a backend. counter has 'xla', 'mine'"), ({"countr": "xla"}, "Use 'counter'")],
)
def test_a_misspelt_option_is_an_error(misspelt, message):
    with shunter.options(implementation=misspelt), pytest.raises(ValueError, match=message):
        served(numbered("counter", mine={}))


@pytest.mark.parametrize("call", [lambda f: f, jax.jit])
def test_a_fallback_is_quiet_on_a_cpu_and_an_error_under_strict(call):
    op = numbered(picky={"supports": refuse})
    with warnings.catch_warnings(action="error"):
        assert served(call(op)) == 0
    with (
        shunter.options(strict=True),
        pytest.raises(shunter.FallbackError, match="picky: it needs a multiple"),
    ):
        call(op)(X)
    with shunter.options(strict=True, implementation="xla"):
        assert served(call(op)) == 0


def test_a_fallback_warns_once_on_an_accelerator():
    op = numbered("warns_once", picky={"supports": refuse, "platform": "cuda"})
    with on_gpu(H100.kind), warnings.catch_warnings(record=True, action="always") as caught:
        for rows in (2, 3, 4):
            jax.eval_shape(op, jax.ShapeDtypeStruct((rows, 4), jnp.float32))
    assert [(w.category, str(w.message)) for w in caught] == [
        (shunter.FallbackWarning, "warns_once falls back to xla: picky: it needs a multiple of 64.")
    ]


def test_an_older_gpu_falls_back_and_says_why():
    op = numbered("on_older", hopper={"platform": "cuda", "capability": "9.0"})
    reason = "needs compute capability 9.0, and NVIDIA A100 has 8.0"
    with on_gpu(A100.kind):
        with pytest.warns(shunter.FallbackWarning, match=reason):
            jax.eval_shape(op, X)
        with pytest.raises(shunter.FallbackError, match=f"{reason}. Use implementation='xla'"):
            jax.eval_shape(lambda x: op(x, implementation="hopper"), X)
    op.register("ampere", lambda x: x + 8, platform="cuda", capability=">=8.0")
    assert "dense<8.0" in lower_for_hopper(op, X, hardware=A100)


def test_backends_of_one_name_serve_each_its_own_capability():
    op = numbered("by_capability")

    def register(capability, number, **settings):
        op.register("ours", lambda x: x + number, platform="cuda", capability=capability, **settings)

    def serving(*capability):
        with shunter.options(strict=True):
            text = lower_for_hopper(lambda x: op(x), X, hardware=Hardware("cuda", "a GPU", capability))
        return "floor" if "floor" in text else float(re.search(r"dense<(.*?)>", text)[1])

    for capability, number in [("9.0", 1), ("9.0", 90), ("10.0", 100), (">=8.6", 86), (">=8.0", 80)]:
        register(capability, number)
    assert [serving(*each) for each in [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0)]] == [80, 86, 90, 100, 86]

    # One that is meant for another GPU neither gives the reason nor makes a fallback.
    op = numbered("by_capability")
    register("9.0", 90, priority=0)
    register("8.0", 80, supports=refuse)
    register("10.0", 100)
    assert serving(9, 0) == "floor"
    with pytest.raises(shunter.FallbackError, match="ours: it needs a multiple of 64"):
        serving(8, 0)


@pytest.mark.parametrize(
    ("kind", "architecture"),
    [
        ("NVIDIA A100-PCIE-40GB", "sm_80"),
        ("NVIDIA A10G", "sm_86"),
        ("NVIDIA L4", "sm_89"),
        ("NVIDIA GH200 480GB", "sm_90a"),
        ("NVIDIA GB200", "sm_100a"),
    ],
)
def test_a_backend_is_traced_knowing_the_gpu_that_it_was_chosen_for(kind, architecture):
    op, seen = numbered("aware"), set()
    op.register("ours", lambda x: seen.add(options.hardware().architecture) or x, platform="cuda")
    device = jax.sharding.AbstractDevice(kind, 100, "cuda")
    mesh = jax.sharding.AbstractMesh((1,), ("x",), (jax.sharding.AxisType.Explicit,), abstract_device=device)
    jax.eval_shape(op, jax.ShapeDtypeStruct((2, 4), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P())))
    assert seen == {architecture}


def test_every_chip_is_known_by_its_own_name_and_a_target_has_all_its_figures():
    for name, chip in CHIPS.items():
        device = jax.sharding.AbstractDevice(chip.kind, chip.cores, chip.platform)
        assert hardware_of(device).capability == chip.capability
        assert (name in TARGETS) == all([chip.cores, chip.bandwidth, *chip.rates])


@pytest.mark.parametrize("stale", ["shunter.layers.ops.moved", "shunter.moved.ops.cutlass"])
def test_a_module_of_ours_that_has_moved_is_an_error_and_no_fallback(stale, tmp_path, monkeypatch):
    op = numbered()
    with pytest.raises(ModuleNotFoundError, match="moved"):
        op.register("for_another_machine", stale, platform="tpu")
    (tmp_path / "imports_the_old_name.py").write_text(f"import {stale}\n")
    monkeypatch.syspath_prepend(tmp_path)
    op.register("indirect", "imports_the_old_name")
    with pytest.raises(ModuleNotFoundError, match="moved"):
        op(X)


def test_a_backend_whose_package_is_missing_falls_back_and_names_it(tmp_path, monkeypatch):
    (tmp_path / "needs_a_dsl.py").write_text("import some_dsl.language\n")
    monkeypatch.syspath_prepend(tmp_path)
    op = numbered()
    op.register("dsl", "needs_a_dsl")
    assert served(op) == 0
    assert "needs the Python package 'some_dsl'" in shunter.explain(op, X + 0).kernels[0].reason
    with pytest.raises(shunter.FallbackError, match=r"not installed. Use implementation='xla'"):
        op(X, implementation="dsl")


def test_a_program_traced_for_a_gpu_and_lowered_for_the_cpu_falls_back_in_both_passes():
    op = shunter.kernel(jnp.sin, rule="... -> ...")
    wrong = (lambda x: (x, x + 1), lambda saved, g: (saved,))
    op.register("gpu", lambda x: x, platform="cuda", vjp=wrong, residuals="...")
    with options.changed(target=H100):
        value, gradient = jax.jit(jax.value_and_grad(op))(1.0)
    assert (value, gradient) == (pytest.approx(jnp.sin(1.0)), pytest.approx(jnp.cos(1.0)))


def test_with_no_reference_and_no_backend_each_reason_is_given():
    op = shunter.kernel(rule="... -> ...", name="lonely", result_shapes=lambda x: x)
    op.register("picky", lambda x: x, supports=refuse)
    with pytest.raises(shunter.FallbackError, match=r"No backend of lonely can serve \(picky: it needs"):
        op(X)
