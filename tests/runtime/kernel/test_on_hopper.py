"""The runtime, the examples and tuning on a real GPU."""

import runpy
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import shunter
from shunter import ops
from tests.support.numerics import assert_close, normal, with_gradients

pytestmark = pytest.mark.gpu

EXAMPLES = Path(__file__).parents[3] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"kernel_{name}.py"))


def test_the_pallas_example():
    names, x = example("pallas"), normal(0, (4, 2048))
    assert len(shunter.check_backend(names["op"], "mosaic_gpu", x)) == 3
    assert shunter.explain(names["op"], x).summary() == "squared_relu=mosaic_gpu"
    assert_close(with_gradients(jax.vmap(names["op"]), x), with_gradients(names["squared_relu"], x), 1e-6)
    with pytest.warns(shunter.FallbackWarning, match="whole blocks of 1024"):
        assert_close(names["op"](x[:, :5]), names["squared_relu"](x[:, :5]), 1e-6)


def test_the_cutlass_example_in_place_and_in_a_cuda_graph():
    pytest.importorskip("cutlass", reason="needs the cutlass extra")
    names = example("cutlass")
    stream, branch, gain = normal(0, (6, 200)), normal(1, (6, 200)), normal(2, (200,))
    assert len(shunter.check_backend(names["op"], "cutlass", stream, branch, gain, alpha=0.25)) == 3

    def thrice(f):
        return lambda stream: f(
            f(f(stream, branch, gain, alpha=1.0), branch, gain, alpha=2.0), branch, gain, alpha=1.0
        )

    graphs = {"xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL", "xla_gpu_graph_min_graph_size": 1}
    step = jax.jit(thrice(names["op"]), donate_argnums=0, compiler_options=graphs)
    ours, expected = stream + 0, stream
    address = ours.unsafe_buffer_pointer()
    for _ in range(4):
        ours, expected = step(ours), thrice(names["scaled_add"])(expected)
    assert ours.unsafe_buffer_pointer() == address
    assert_close(ours, expected, 1e-5)
    assert shunter.explain(step, stream).summary() == "scaled_add=cutlass"


def test_arrays_on_the_cpu_of_a_gpu_machine_fall_back_and_say_why():
    x = jax.device_put(normal(0, (64, 256)), jax.devices("cpu")[0])
    expected = with_gradients(lambda x: ops.rms_norm(x, implementation="xla"), x)
    assert ops.rms_norm(x).devices() == x.devices()
    assert_close(with_gradients(ops.rms_norm, x), expected, 1e-5)
    (kernel,) = shunter.explain(ops.rms_norm, x).kernels
    assert kernel.implementation == "xla" and "this call is on cpu" in kernel.reason
    for call in (lambda f: f, jax.jit):
        with pytest.raises(shunter.FallbackError, match="Use implementation='xla'"):
            call(lambda x: ops.rms_norm(x, implementation="cutlass"))(x)


def test_the_memory_in_a_report_for_an_absent_gpu_is_that_for_this_one():
    def loss(query, weight):
        return ops.attention(query @ weight, query, query, is_causal=True).astype(jnp.float32).sum()

    args = normal(0, (2, 1024, 4, 64), jnp.bfloat16), normal(1, (64, 64), jnp.bfloat16)
    here, absent = (shunter.explain(jax.grad(loss), *args, target=target) for target in (None, "h100"))
    assert here.summary() == absent.summary() != "attention=xla"
    assert not here.warnings and here.memory.limit_bytes
    assert here.memory.argument_bytes == absent.memory.argument_bytes
    assert here.memory.device_bytes == pytest.approx(
        absent.memory.device_bytes, abs=2**25
    )  # cuBLAS's workspace.


def test_tune_times_every_backend_and_its_choice_then_serves(tmp_path, monkeypatch):
    monkeypatch.setenv("SHUNTER_CACHE_DIR", str(tmp_path))
    step = jax.jit(jax.grad(lambda x, scale: (ops.layer_norm(x, scale).astype(jnp.float32) ** 3).sum()))
    args = jax.ShapeDtypeStruct((8192, 2048), jnp.bfloat16), jax.ShapeDtypeStruct((2048,), jnp.float32)
    with warnings.catch_warnings(action="error", category=shunter.FallbackWarning):
        (tuned,) = shunter.tune(step, *args)
        (kernel,) = shunter.explain(step, *args).kernels
    assert {timing.backend for timing in tuned.timings if timing.milliseconds} == {"cutlass", "xla"}
    assert (kernel.implementation, kernel.reason) == (
        tuned.chosen.backend,
        "measured fastest at these shapes",
    )
