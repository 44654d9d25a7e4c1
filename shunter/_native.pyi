"""The native library. Its source is in native/."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

class Handle:
    """Keeps a function registered."""

def register(
    id: int,
    run: Callable[..., Any],
    argument_dtypes: Sequence[np.dtype],
    result_count: int,
    on_device: bool,
    has_peers: bool,
    muted_devices: Sequence[int],
    /,
) -> Handle | None:
    """Makes `run` the function of the custom calls whose attribute is `id`. None if that id is taken.

    A tap calls `run(arrays)`, and does nothing on the devices whose ordinals are muted.

    A call calls `run(arguments, outputs, stream, device, run_id)`. `outputs` has `(address, shape)` for each
    result. With `on_device` on CUDA so has `arguments`; otherwise it has arrays, and `stream` is None. `run`
    returns a message with which to stop the program, or a list with a C-contiguous array for each result,
    or None for one that is to be left as it is.
    """

def targets(cuda: bool, /) -> dict[str, dict[str, Any]]:
    """Each handler's stages, for `jax.ffi.register_ffi_target`."""

def state_type(cuda: bool, /) -> Any:
    """The type of the handlers' state, for `jax.ffi.register_ffi_type`."""

def serve_taps(report: Callable[[str], None], /) -> None:
    """Delivers taps on this thread until `close`. `report` gets the faults of the device."""

def wait_for_taps() -> None:
    """Waits for the taps that are queued now, then shrinks the pools."""

def taps_hold_up_a_step() -> bool:
    """Whether a step is waiting for room in the queue."""

def close() -> None:
    """Refuses further callbacks, and waits for the calls that are in Python."""

def memory() -> dict[str, int]:
    """The bytes in the "pageable", "pinned" and "device" pools, and the bytes of taps that are "queued"."""

def dlpack_capsule(
    address: int, shape: Sequence[int], dtype: tuple[int, int], device: tuple[int, int], owner: object, /
) -> Any:
    """Describes C-contiguous memory. `dtype` is DLPack's code and the bits, and `device` its type and number.

    Whoever takes the capsule keeps `owner` alive. If that is None, letting go of it needs no GIL.
    """

def instruction_sets() -> list[str]:
    """Those with which this processor can run AdamW, fastest first."""
