"""XLA's own buffers on a GPU, as `fill(on_device=True)` hands them over."""

import gc
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from shunter.runtime.memory import dlpack


class _Export:
    """Lives as long as something that was made from a buffer through DLPack."""


class Lease:
    """The buffers of one call, which XLA takes back when it returns."""

    def __init__(self, device: int, stream: int) -> None:
        self.device, self.stream = device, stream
        self.ended = False
        self.exports: list[weakref.ref[_Export]] = []

    def buffers(self, places: Sequence[tuple[int, tuple[int, ...]]], dtypes: Sequence[np.dtype]) -> list[Any]:
        return [DeviceBuffer(self, *place, dtype) for place, dtype in zip(places, dtypes, strict=True)]

    def check_nothing_is_kept(self) -> None:
        if any(export() for export in self.exports):
            gc.collect()
        if any(export() for export in self.exports):
            raise RuntimeError(
                "The function kept a view of one of the device's buffers, and XLA reuses them as soon as it "
                "returns. Keep a copy instead, such as tensor.clone()."
            )


class DeviceBuffer:
    """A C-contiguous array on a GPU, for DLPack or the CUDA array interface. It is good for one call."""

    def __init__(self, lease: Lease, address: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._lease, self._address, self.shape, self.dtype = lease, address, shape, dtype

    def __repr__(self) -> str:
        return f"<DeviceBuffer {self.dtype}{self.shape} on cuda:{self._lease.device}>"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def address(self) -> int:
        if self._lease.ended:
            raise RuntimeError(
                "This buffer went back to XLA when its callback returned. Copy it in the callback."
            )
        return self._address

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        place = {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.address, False),
            "strides": None,
        }
        return {**place, "version": 3, "stream": self._lease.stream}

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._lease.device

    def __dlpack__(self, *, stream: int | None = None, **requests: Any) -> Any:
        if requests.get("copy") or requests.get("dl_device") not in (None, self.__dlpack_device__()):
            raise BufferError("A DeviceBuffer can only be shared where it lies.")
        if stream not in (-1, self._lease.stream):
            raise BufferError(
                "The buffer is in use on XLA's stream, and was asked for on another. Work on the stream that "
                "the callback is given, as in `with torch.cuda.stream(torch.cuda.ExternalStream(stream)):`."
            )
        export = _Export()
        self._lease.exports.append(weakref.ref(export))
        return dlpack.capsule(self.address, self.shape, self.dtype, self.__dlpack_device__(), export)

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError("This buffer is on the GPU. For NumPy arrays, leave out on_device=True.")
