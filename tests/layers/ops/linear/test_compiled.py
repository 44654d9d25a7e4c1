"""The CuTe kernels of `linear`, compiled for a Hopper GPU that is not present."""

import jax
import jax.numpy as jnp
import pytest

from shunter import ops
from tests.support.hopper import (
    compile_for_hopper,
    cute_kernels,
    needs_gpu_compiler,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("needs_cutlass")]

BF16, F32 = jnp.bfloat16, jnp.float32
Shape = jax.ShapeDtypeStruct


@needs_gpu_compiler
def test_projections_of_one_input_share_its_rounding():
    def project(x, *kernels):
        return [ops.linear(x, kernel, quantize="fp8", implementation="cutlass") for kernel in kernels]

    text = compile_for_hopper(project, Shape((512, 256), BF16), *[Shape((256, 256), F32)] * 3).as_text()
    assert sum("operand_layout_constraints={bf16[512,256]" in call for call in cute_kernels(text)) == 1
