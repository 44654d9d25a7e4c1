"""What a report lists, and what it warns of."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx

import shunter
from shunter import ops
from tests.runtime.kernel.opaque import make_mesh, put

X = jnp.ones((8, 16))
Shape = jax.ShapeDtypeStruct


def picky(name="wide_only"):
    op = shunter.kernel(jnp.sin, "... k -> ... k", name=name)
    op.register("slow", jnp.sin, priority=0.5, supports=lambda x: None if x.shape[-1] >= 32 else "too narrow")
    op.register("fast", jnp.sin, supports=lambda x: None if x.shape[-1] % 64 == 0 else "it needs 64 features")
    return op


def kinds(report):
    return [finding.kind for finding in report.warnings]


def test_each_call_is_listed_with_why_the_others_lost():
    op = picky()
    report = shunter.explain(
        lambda *arrays: [op(x) for x in arrays], *(jnp.ones((2, n)) for n in (64, 32, 4))
    )
    assert [(k.implementation, k.fallback, k.shard_shapes) for k in report.kernels] == [
        ("fast", False, ("float32[2,64]",)),
        ("slow", False, ("float32[2,32]",)),
        ("xla", True, ("float32[2,4]",)),
    ]
    assert report.kernels[0].rejected == {"slow": "ranks below fast", "xla": "ranks below fast"}
    assert report.kernels[1].rejected["fast"] == "it needs 64 features"
    assert report.summary() == "wide_only=fast+slow+xla"
    (finding,) = report.warnings
    assert finding.kind == "fallback" and "test_explain.py:" in finding.problem
    assert "fast: it needs 64 features; slow: too narrow" in finding.problem
    assert str(report).index(finding.fix) < str(report).index("Kernels")


@pytest.mark.parametrize("width", [64, 4])
def test_a_kernel_that_is_dead_code_is_not_listed(width):
    op, x = picky(), jnp.ones((2, width))
    assert not shunter.explain(lambda x: (op(x), x + 1)[1], x).kernels
    # Only XLA can tell that this one is dead.
    assert not shunter.explain(lambda x: jax.lax.cond(jnp.arange(3).sum() > 9, op, jnp.cos, x), x).kernels
    assert len(shunter.explain(jax.value_and_grad(lambda x: op(op(x)).sum()), x).kernels) == 2


def test_a_dropped_region_is_found_and_is_an_error_under_strict():
    step = jax.jit(shunter.place("stream:1")(jnp.sin))
    report = shunter.explain(step, X)
    assert [(r["where"], r["honoured"]) for r in report.to_dict()["regions"]] == [("stream:1", False)]
    assert kinds(report) == ["placement"] and "only a GPU has streams" in report.warnings[0].problem
    with shunter.options(strict=True), pytest.raises(shunter.FallbackError):
        shunter.explain(step, X)


def test_what_a_backend_expects_is_confirmed_in_the_program():
    op = shunter.kernel(jnp.sin, "... -> ...")
    op.register("mine", jnp.sin, expects={"a sine": r"sine\(", "a cosine": r"cosine\("})
    report = shunter.explain(lambda x: jnp.cos(op(x)), X)
    assert report.kernels[0].confirmed == {"a sine": True, "a cosine": False}
    assert kinds(report) == ["unconfirmed"]


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.linear = nnx.RMSNorm(16, rngs=rngs), nnx.Linear(16, 16, rngs=rngs)

    def __call__(self, x):
        return self.linear(self.norm(x))


class Stack(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.List([Block(rngs), Block(rngs)])

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def nnx_step(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss


@pytest.mark.parametrize("form", ["plain", "jitted", "abstract"])
def test_an_nnx_step_is_not_run_and_its_kernels_have_module_paths(form):
    def make():
        model = shunter.swap(Stack(nnx.Rngs(0)))
        return model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    model, optimizer = nnx.eval_shape(make) if form == "abstract" else make()
    step = nnx.jit(nnx_step, donate_argnums=(0, 1)) if form == "jitted" else nnx_step
    report = shunter.explain(step, model, optimizer, X)
    assert [k.module for k in report.kernels if k.op == "rms_norm"] == ["blocks/0/norm", "blocks/1/norm"]
    assert "blocks/*/norm" in str(report)
    assert not report.warnings
    assert (report.memory.donated_bytes > 0) == (form == "jitted")
    assert form == "abstract" or optimizer.step[...] == 0


def test_a_model_in_which_no_kernel_runs_needs_attention():
    dense, norm = shunter.swap(linen.Dense(4)), shunter.swap(linen.RMSNorm())
    for report in (
        shunter.explain(lambda model, x: model(x), Stack(nnx.Rngs(0)), X),
        shunter.explain(dense.apply, jax.eval_shape(dense.init, jax.random.key(0), X), X),
    ):
        assert kinds(report) == ["kernels"] and "Nothing needs" not in str(report) + report._repr_html_()
    assert "No kernel of ours runs" in str(shunter.explain(ops.linear, X, X.T))
    on_cpu = shunter.explain(norm.apply, jax.eval_shape(norm.init, jax.random.key(0), X), X)
    assert not on_cpu.warnings and "a CPU, which runs no kernel of ours" in str(on_cpu)
    assert "Nothing needs attention." in str(shunter.explain(picky(), jnp.ones((2, 64))))


def test_a_linen_model_has_module_paths():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.LayerNorm(name="last")(linen.RMSNorm(name="first")(x))

    model = shunter.swap(Model())
    report = shunter.explain(model.apply, jax.eval_shape(model.init, jax.random.key(0), X), X)
    assert [(k.op, k.module) for k in report.kernels] == [("rms_norm", "first"), ("layer_norm", "last")]


def test_static_and_keyword_arguments_and_each_stage_of_jit():
    step = jax.jit(lambda x, *, norm: getattr(ops, norm)(x), static_argnames="norm")
    assert shunter.explain(step, X, norm="layer_norm").summary() == "layer_norm=xla"
    traced = step.trace(X, norm="rms_norm")
    for stage in (traced, traced.lower(), traced.lower().compile()):
        assert shunter.explain(stage).summary() == "rms_norm=xla"
    with pytest.raises(TypeError, match="traced already"):
        shunter.explain(traced, target="h100")
    assert shunter.explain(lambda: None).summary() == "none"


def test_a_program_that_another_process_compiled_still_names_its_kernels(monkeypatch):
    compiled = jax.jit(picky()).lower(jnp.ones((2, 64))).compile()
    monkeypatch.setattr(shunter.runtime.records, "_scopes", {})
    assert shunter.explain(compiled).summary() == "wide_only=fast"


def test_callbacks_are_counted_through_loops():
    def log(value):
        raise AssertionError("explain must not run the step")

    def step(x):
        x = jax.lax.scan(lambda x, _: (shunter.host.tap(log, x) * 2, None), x, length=5)[0]
        return jax.pure_callback(log, Shape((2,), jnp.float32), x)

    tap, stock = shunter.explain(step, X).callbacks
    assert (tap.kind, tap.count, tap.bytes_to_host) == ("tap", 5, 5 * X.nbytes) and "log" in tap.function
    assert (stock.kind, stock.count, stock.bytes_to_host, stock.bytes_to_device) == (
        "JAX callback",
        1,
        X.nbytes,
        8,
    )


def test_state_that_is_not_donated():
    def step(weights, x):
        return weights - 0.1 * jax.grad(lambda weights: jnp.tanh(x @ weights).sum())(weights)

    args = Shape((1024, 1024), jnp.float32), Shape((1024, 1024), jnp.float32)
    kept, donated = shunter.explain(step, *args), shunter.explain(jax.jit(step, donate_argnums=0), *args)
    assert kinds(kept) == ["donation"] and "values of weights and keeps the old ones: 4.0 MiB" in str(kept)
    assert not donated.warnings and donated.memory.donated_bytes == 2**22
    # A result that only has an argument's shape is no new value of it.
    assert not shunter.explain(jax.grad(lambda weights, x: jnp.tanh(x @ weights).sum()), *args).warnings


def test_the_dict_is_json_with_the_documented_keys_and_sizes_are_for_one_device():
    x = put(jnp.ones((8, 1024)), make_mesh(), "data")
    found = shunter.explain(lambda x: ops.rms_norm(x).sum(), x).to_dict()
    assert json.loads(json.dumps(found)) == found
    assert found["kernels"][0].keys() >= {"op", "implementation", "reason"}
    assert [(c["kind"], c["bytes"], c["axes"]) for c in found["collectives"]] == [("all-reduce", 4, ["data"])]
    assert found["memory"]["argument_bytes"] == x.nbytes // 4 < found["memory"]["device_bytes"]
    assert (found["regions"], found["callbacks"], found["memory"]["host_bytes"]) == ([], [], 0)


def test_a_source_is_the_users_line_and_never_one_of_ours():
    def step(x):
        return shunter.ops.linear(x, x.T)

    (kernel,) = shunter.explain(step, X).kernels
    assert kernel.source == f"test_explain.py:{step.__code__.co_firstlineno + 1}"
    (kernel,) = shunter.explain(shunter.ops.linear, X, X.T).kernels
    assert kernel.source == ""


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Gain:
    """Like an Equinox module, it cannot be hashed, and its flags and functions are leaves."""

    scale: jax.Array
    is_on: bool = True
    activation: object = jnp.tanh

    def __call__(self, x):
        return self.activation(ops.rms_norm(x, self.scale) if self.is_on else x)


def test_a_module_that_is_a_tree_may_be_the_function_or_an_argument():
    module = Gain(jnp.ones(16))
    for report in shunter.explain(module, X), shunter.explain(lambda module, x: module(x), module, X):
        assert report.summary() == "rms_norm=xla"
        assert report.memory.argument_bytes == X.nbytes + module.scale.nbytes
