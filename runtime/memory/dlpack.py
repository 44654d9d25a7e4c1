"""Shows memory to another library through DLPack, without giving it away."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shunter import _native

CPU, CUDA = 1, 2

_CODES_BY_KIND = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_CODES_BY_NAME = {
    "bfloat16": 4,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}


def capsule(
    address: int, shape: Sequence[int], dtype: np.dtype, device: tuple[int, int], owner: Any = None
) -> Any:
    """For a C-contiguous array. Whoever takes the capsule keeps `owner` alive."""
    code = _CODES_BY_NAME.get(dtype.name) or _CODES_BY_KIND[dtype.kind]
    return _native.dlpack_capsule(address, shape, (code, 8 * dtype.itemsize), device, owner)
