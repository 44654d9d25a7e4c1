"""The kernels' tilings for each head size. The first of a list is the default, as measured on an H100."""

import dataclasses
from typing import NamedTuple

from shunter.layers.ops.attention.mosaic_gpu.backward import Tiling as ByKey
from shunter.layers.ops.attention.mosaic_gpu.forward import Tiling as ByQuery


class Tiling(NamedTuple):
    forward: ByQuery
    backward: ByKey
    query_gradient: ByQuery


def candidates(size: int, *, short_tasks: bool, capped: bool, bounded: bool) -> list[Tiling]:
    """Tilings for a head size that is a multiple of 64. Short tasks favour small tiles and loading ahead."""
    if size > 128:
        return [Tiling(ByQuery(2, 64, 2), ByKey(1, 64, 2, 1, fuse_query_gradient=False), ByQuery(1, 64, 2))]
    if size == 128:
        pairs = [(ByQuery(2, 128, 2), ByKey(2, 64, 3, 1)), (ByQuery(2, 128, 2), ByKey(2, 64, 2, 1))]
    else:
        pairs = [(ByQuery(3, 128, 3), ByKey(2, 128, 2, 1)), (ByQuery(2, 128, 3), ByKey(2, 128, 2, 2))]
        pairs = pairs[::-1] if short_tasks else pairs
        if capped and not bounded and not short_tasks:
            pairs.insert(0, (ByQuery(2, 128, 3), ByKey(2, 128, 2, 1)))
        if bounded:  # Wider heads have matmul enough to hide every exponential behind.
            pairs = [(dataclasses.replace(first, polynomial_share=0.5), second) for first, second in pairs]
    return [Tiling(forward, backward, ByQuery(2, 64, 3)) for forward, backward in pairs]
