"""Lowers and compiles for Hopper GPUs that are not present.

Arguments are arrays or `jax.ShapeDtypeStruct`s. For several GPUs, shard them over a mesh of the CPU devices.
"""

import importlib.util
import re

import jax
import pytest

from shunter.runtime import options
from shunter.runtime.explain.compiling import compile_program
from shunter.runtime.explain.targets import Target
from shunter.runtime.hardware import CHIPS, Hardware

H100 = Hardware("cuda", CHIPS["h100"].kind, (9, 0))

needs_gpu_compiler = pytest.mark.skipif(
    importlib.util.find_spec("jax_cuda13_plugin") is None, reason="needs the gpu-compiler extra"
)


def lower_for_hopper(fn, *args, hardware=H100):
    """The StableHLO text. Mosaic and CuTe kernels are built, and XLA's CUDA plugin is not needed."""
    with options.changed(target=hardware):
        return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def compile_for_hopper(fn, *args, gpus=None):
    """The compiled program, with `as_text()` and `memory_analysis()`. `fn` may be jitted, to donate."""
    program = compile_program(fn, args, {}, Target("h100", gpus))
    assert gpus in (None, program.devices)
    return program.executable


def both_passes(fn, trained=None):
    """`fn` with the gradients of its first `trained` arguments, by default all of them."""

    def run(*args):
        count = len(args) if trained is None else trained
        out, pull_back = jax.vjp(lambda *leading: fn(*leading, *args[count:]), *args[:count])
        return out, pull_back(out)

    return run


def cute_kernels(text):
    """The lines of a program that call a CuTe kernel."""
    return re.findall(r".*CuteDSLRT_NvJaxCutlassCall.*", text)
