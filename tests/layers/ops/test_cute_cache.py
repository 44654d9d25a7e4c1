import re

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shunter
from shunter import ops
from shunter.layers.ops import cute_cache
from tests.hopper import lower_for_hopper

pytestmark = pytest.mark.slow


def kernels(epsilon=1e-6):
    """The custom calls of a program whose kernels have absent operands and results, and overwrite one."""

    def loss(x, table):
        with set_xla_metadata(mark="kept"):
            hidden = ops.rms_norm(x, epsilon=epsilon, implementation="cutlass")
        return ops.linear_cross_entropy(hidden, table, jnp.zeros(64, int), implementation="cutlass")

    jax.clear_caches()
    mesh = shunter.mesh(data=2, devices=jax.devices()[:2])
    x = jax.ShapeDtypeStruct((64, 128), jnp.bfloat16, sharding=NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh), shunter.options(axes={"batch": "data"}):
        text = lower_for_hopper(jax.grad(loss, (0, 1)), x, jax.ShapeDtypeStruct((256, 128), jnp.float32))
    return {re.sub(r"%[\w#]+", "", call) for call in re.findall(r"@CuteDSLRT.*", text)}


def test_a_kept_kernel_is_called_as_the_dsl_calls_it_and_is_built_again_only_if_it_must_be(
    tmp_path, monkeypatch
):
    pytest.importorskip("cutlass", reason="needs the cutlass extra")
    expected, built, build = kernels(), [], cute_cache._compile
    monkeypatch.setattr(cute_cache, "folder", lambda: tmp_path)
    monkeypatch.setattr(cute_cache, "_compile", lambda *arguments: built.append(1) or build(*arguments))

    def builds(same=True, **changes):
        built.clear()
        assert (kernels(**changes) == expected) == same
        return len(built)

    assert builds() == len(expected) >= 3
    assert builds() == 0
    damaged = next(tmp_path.iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-1])
    assert builds() == 1
    assert builds(epsilon=1e-3, same=False) >= 1
    monkeypatch.setattr(cute_cache, "_toolchain", lambda: "another version")
    assert builds() == len(expected)
    jax.clear_caches()
