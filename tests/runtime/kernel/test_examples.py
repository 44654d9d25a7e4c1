"""The three examples of a user's own kernel get gradients, vmap, sharding and a fallback."""

import re
import runpy
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shunter
from tests.runtime.kernel.opaque import MESH_TYPES, collectives_in, make_mesh, pulled_back, put
from tests.support.hopper import compile_for_hopper, lower_for_hopper, needs_gpu_compiler
from tests.support.numerics import assert_close, normal, with_gradients

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[3] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"kernel_{name}.py"))


@pytest.fixture(scope="module")
def ffi():
    if shutil.which("c++") is None:
        pytest.skip("needs a C++ compiler")
    return example("ffi")


@pytest.fixture(scope="module")
def cutlass():
    pytest.importorskip("cutlass", reason="needs the cutlass extra")
    return example("cutlass")


def test_pallas(capsys):
    names = example("pallas")
    names["main"]()
    assert re.search(r"split along.*squared_relu .* mosaic_gpu", capsys.readouterr().out, re.DOTALL)
    x = normal(0, (4, 2048))
    assert "mosaic_gpu" in lower_for_hopper(names["op"], x)
    assert "mosaic_gpu" not in lower_for_hopper(names["op"], x[:, :5])


def test_ffi(ffi, capsys):
    ffi["main"]()
    assert re.search(r"split along.*recurrence .* cpp +f32\[2,8\]", capsys.readouterr().out, re.DOTALL)
    decay, x = normal(0, (3, 8), scale=0.3), normal(1, (3, 8))
    for dtype, served in ((jnp.float32, "cpp"), (jnp.float16, "xla")):
        args = decay.astype(dtype), x.astype(dtype)
        assert_close(
            with_gradients(jax.vmap(ffi["op"]), *args), with_gradients(ffi["recurrence"], *args), 1e-5
        )
        assert shunter.explain(ffi["op"], *args).summary() == f"recurrence={served}"


@pytest.mark.parametrize("kind", MESH_TYPES)
def test_a_real_ffi_call_is_gathered_without_the_runtime_and_not_with_it(ffi, kind):
    decay, x, cotangent = (
        normal(0, (8, 2, 5), scale=0.3),
        normal(1, (8, 2, 5)),
        np.asarray(normal(2, (8, 2, 5))),
    )
    expected = jax.jit(pulled_back(ffi["recurrence"], cotangent))(decay, x)
    with jax.set_mesh(mesh := make_mesh(kind)):
        args = [put(array, mesh, "data", "tensor") for array in (decay, x)]
        assert "all-gather" in collectives_in(jax.jit(ffi["on_shard"]).lower(*args).compile())
        compiled = jax.jit(pulled_back(ffi["op"], cotangent)).lower(*args).compile()
    assert not collectives_in(compiled)
    assert "f32[2,1,5]{2,1,0} custom-call" in compiled.as_text()
    assert_close(compiled(*args), expected, 1e-5)


def test_cutlass_falls_back_on_a_cpu(cutlass, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")  # A narrow table wraps its cells.
    cutlass["main"]()
    assert re.search(r"xla \(fallback\).*split along 'f'", capsys.readouterr().out, re.DOTALL)


@needs_gpu_compiler
def test_cutlass_on_eight_gpus_keeps_its_shard_its_alias_and_its_place_in_a_cuda_graph(cutlass):
    mesh = make_mesh()
    rows, gain = put(jnp.ones((8, 6, 400)), mesh, "data", None, "tensor"), put(jnp.ones(400), mesh, "tensor")
    step = jax.vmap(lambda *operands: cutlass["op"](*operands, alpha=0.25), (0, 0, None))
    compiled = compile_for_hopper(jax.jit(step, donate_argnums=0), rows, rows, gain, gpus=8)
    (call,) = re.findall(r".*CuteDSLRT.*", compiled.as_text())
    assert "= f32[12,200]" in call and "output_to_operand_aliasing" in call and "NoCudaGraph" not in call
    assert not collectives_in(compiled)
    assert compiled.memory_analysis().temp_size_in_bytes == 0


@needs_gpu_compiler
def test_cutlass_keeps_its_alias_when_the_operand_is_a_slice(cutlass):
    def step(both, gain):
        return cutlass["op"](both[:64], both[64:], gain, alpha=0.25)

    text = compile_for_hopper(step, jnp.ones((128, 256)), jnp.ones(256)).as_text()
    (call,) = re.findall(r".*CuteDSLRT.*", text)
    assert "output_to_operand_aliasing" in call
    assert not re.search(r"custom-call\(%slice", call)
