"""`experts` on Hopper: the matmuls are the CuTe kernels of `grouped_matmul`, and XLA does the rest."""

from typing import Any

import jax

from shunter.layers.ops.experts.passes import Passes
from shunter.layers.ops.grouped_matmul import cutlass as grouped

_passes = Passes(grouped.by_rows, grouped.by_contraction)

forward = _passes.result
# No `residuals` are declared: they are sorted on each device, so the compiler must not split them anew.
vjp = (_passes.forward, _passes.backward)


def supports(*shards: Any, activation: str) -> str | None:
    x, gate, _, down, indices = shards[:5]
    rows = jax.ShapeDtypeStruct((indices.size, x.shape[-1]), x.dtype)
    return grouped.supports(rows, gate) or grouped.supports(rows, down)
