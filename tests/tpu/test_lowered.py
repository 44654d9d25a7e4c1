"""Lowering for a TPU needs no libtpu. It checks Pallas's own rules, and not VMEM or Mosaic's layouts."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding

from shunter.runtime import options, private_api
from shunter.runtime.explain.targets import Target
from shunter.runtime.hardware import CHIPS, Hardware
from tests.tpu import programs
from tests.tpu.programs import CALLS, EVERY_CALL, SIZES, SMALL

CORES = {name: chip.cores for name, chip in CHIPS.items() if chip.platform == "tpu"}
VMEM_MIB = {"v5e": 128, "v5p": 64, "v6e": 128}


def mesh_of(chip, count=1):
    device = AbstractDevice(CHIPS[chip].kind, CORES[chip], "tpu")
    return AbstractMesh((count,), ("x",), (AxisType.Auto,), abstract_device=device)


def lowered(target, fn, *args, spec=jax.P()):  # noqa: B008
    target = Target.parse(target)
    mesh = mesh_of(target.model, target.count or 1)
    args = jax.tree.map(lambda x: x.update(sharding=NamedSharding(mesh, spec)), args)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(fn).trace(*args).lower(lowering_platforms=("tpu",)).as_text()


def kernels(text):
    return set(re.findall(r'@tpu_custom_call\(.*kernel_name = "(\w+)"', text))


@pytest.mark.parametrize("op", CALLS)
@pytest.mark.parametrize(
    ("chip", "preset"), [pytest.param(*each, marks=[pytest.mark.slow] * (each[0] != "v5p")) for each in SIZES]
)
def test_each_kernel_at_llama_sizes(chip, preset, op):
    text = programs.kernel(chip, op, preset, lowered)
    assert kernels(text) == CALLS[op]
    assert str(VMEM_MIB[chip] * 3 << 18) in text  # The tiles were chosen for this chip.


@pytest.mark.slow
def test_odd_sizes_and_every_option():
    assert kernels(programs.odd_sizes_and_every_option("v5e", lowered)) == EVERY_CALL


@pytest.mark.slow
def test_the_example():
    assert kernels(programs.example("v5e", lowered))


@pytest.mark.slow
@pytest.mark.parametrize("axes", [{"data": 2, "tensor": 2}, {"fsdp": 2, "context": 2}])
def test_the_trainers_step_on_four_chips(axes):
    with jax.sharding.use_abstract_mesh(mesh_of("v6e")):
        chip = pltpu.get_tpu_info()
    settings = {
        "config": SMALL,
        "seq": 256,
        "precision": "bf16",
        "implementation": dict.fromkeys(CALLS, "mosaic_tpu"),
    }
    step = programs.trainer_step(jax.devices()[:4], mesh=axes, **settings)
    target = Hardware("tpu", CHIPS["v6e"].kind)
    with options.changed(target=target), private_api.cpu_described_as_tpu(lambda: chip), step.scope():
        text = step.jitted.trace(*step.abstract_arguments).lower(lowering_platforms=("tpu",)).as_text()
    assert kernels(text) == EVERY_CALL


@pytest.mark.slow
def test_placements_are_asked_for():
    assert '_xla_compute_type = "sparseoffload"' in programs.embedding("v5p", 128, lowered)
    assert '_xla_compute_type = "sparseoffload"' in programs.on_sparse_cores("v6e", "psum", lowered)
    assert '_xla_compute_type = "host"' in programs.on_host("v5p", lowered)
    assert '"pinned_host"' in programs.offloaded_activations("v5p", lowered)


def test_lowering_refuses_a_block_that_a_tpu_cannot_take():
    def copy(source, result):
        result[...] = source[...]

    x, block = jax.ShapeDtypeStruct((16, 256), jnp.float32), pl.BlockSpec((8, 64), lambda i: (0, i))
    with pytest.raises(ValueError, match="divisible by 8 and 128"):
        lowered("v5e", pl.pallas_call(copy, x, grid=(4,), in_specs=[block], out_specs=block), x)
