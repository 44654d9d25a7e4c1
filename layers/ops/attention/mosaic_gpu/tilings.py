"""The kernels' tilings for each head size. The first of a list is the default, as measured on an H100."""

from typing import NamedTuple

from shunter.layers.ops.attention.mosaic_gpu.backward import Tiling as ByKey
from shunter.layers.ops.attention.mosaic_gpu.forward import Tiling as ByQuery


class Tiling(NamedTuple):
    forward: ByQuery
    backward: ByKey
    query_gradient: ByQuery


def candidates(size: int, dropout: bool) -> list[Tiling]:
    """Tilings for a head size that is a multiple of 64."""
    if size > 128:
        return [Tiling(ByQuery(2, 64, 2), ByKey(1, 64, 2, 1, False, False), ByQuery(1, 64, 2))]
    if size == 128:
        forward, backward = [ByQuery(2, 128, 2, False)], [ByKey(2, 64, 2, 1, True, False)]
    else:
        forward, backward = (
            [ByQuery(3, 128, 3, False), ByQuery(2, 128, 3, False)],
            [ByKey(2, 128, 2, 1, True, False)],
        )
    return [Tiling(f, b, ByQuery(2, 64, 3)) for f in forward for b in backward]
