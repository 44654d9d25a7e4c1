"""The kernels' tilings for each shape. The first of a list is the default, as measured on an H100."""

import dataclasses
from typing import Any, NamedTuple

from shunter.layers.ops.attention.masking import Settings
from shunter.layers.ops.attention.mosaic_gpu import scores
from shunter.layers.ops.attention.mosaic_gpu.forward import Tiling as ByQuery
from shunter.layers.ops.attention.mosaic_gpu.key_walk import Tiling as ByKey


class Tiling(NamedTuple):
    size: int  # The head size that the tiles have.
    forward: ByQuery
    backward: ByKey
    query_gradient: ByQuery | None  # None leaves dQ to the backward kernel's atomics.


# Atomics need a float32 dQ, which is cleared, added to and rounded: three more passes over memory. A kernel
# of its own needs two more matmuls. So it is the faster up to `_FEW_KEYS` keys for each query.
_ATOMICS = {
    64: Tiling(64, ByQuery(3, 128, 3), ByKey(128, 2, 2), None),
    80: Tiling(80, ByQuery(3, 64, 4), ByKey(64, 4, 2), None),
    96: Tiling(96, ByQuery(2, 128, 3), ByKey(64, 2, 2), None),
    128: Tiling(128, ByQuery(2, 128, 2), ByKey(64, 3, 1), None),
}
_NO_ATOMICS = {
    64: Tiling(64, ByQuery(2, 128, 3), ByKey(128, 3, 2), ByQuery(2, 128, 3)),
    80: Tiling(80, ByQuery(2, 128, 3), ByKey(128, 2, 2), ByQuery(3, 64, 3)),
    96: Tiling(96, ByQuery(2, 128, 3), ByKey(64, 4, 2), ByQuery(3, 64, 3)),
    128: Tiling(128, ByQuery(2, 128, 2), ByKey(64, 3, 2), ByQuery(2, 64, 4)),
    160: Tiling(160, ByQuery(2, 128, 2), ByKey(64, 3, 2), ByQuery(2, 64, 3)),
    192: Tiling(192, ByQuery(2, 64, 3), ByKey(64, 3, 1), ByQuery(2, 64, 2)),
    256: Tiling(256, ByQuery(2, 64, 2), ByKey(64, 2, 1), ByQuery(2, 64, 2, value_stages=1)),
}
_FEW_KEYS = {64: 640, 80: 1500, 96: 1500, 128: 900}
_LONG_ROW = 1024


def tile_size(head_size: int) -> int:
    return next(size for size in _NO_ATOMICS if size >= head_size)


def candidates(query: Any, key: Any, settings: Settings, *, packed: bool) -> list[Tiling]:
    size, seen = tile_size(query.shape[3]), settings.band.mean_columns(query.shape[1], key.shape[1])
    found = [_NO_ATOMICS[size]]
    if size in _ATOMICS:
        # A third consumer gains only on long rows, and has no registers for a cap beside a running maximum.
        crowded = settings.soft_cap is not None and not scores.are_bounded(settings, query.dtype)
        forward = (_NO_ATOMICS if packed or crowded or seen < _LONG_ROW else _ATOMICS)[size].forward
        found = [tilings[size]._replace(forward=forward) for tilings in (_NO_ATOMICS, _ATOMICS)]
        if settings.deterministic_gradient:
            found = found[:1]
        elif seen > _FEW_KEYS[size]:
            found.reverse()
    if size == 64 and scores.are_bounded(settings, query.dtype):
        # Wider heads have matmul enough to hide every exponential behind.
        return [t._replace(forward=dataclasses.replace(t.forward, polynomial_share=0.5)) for t in found]
    return found
