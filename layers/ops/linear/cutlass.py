"""`linear` in FP8 on Hopper: one CuTe kernel makes the operands, and another multiplies them."""

from shunter.layers.ops.fp8 import cutlass, reference
from shunter.layers.ops.linear.fp8 import Passes

_passes = Passes(cutlass.ARITHMETIC)

forward = _passes.result
vjp = (_passes.forward, _passes.backward)
supports = cutlass.unsupported
expects = reference.EXPECTED
