"""int64 tensors as JAX's int32, with no wrong number and, as a rule, no wait for the GPU.

Only the GPU knows whether a tensor fits, and only once the work before it is done. So on a busy stream the
program is given the answer and makes its results NaN if it is no, while a copy of it goes to pinned memory,
where a later call finds it and raises. An assertion on the device would cost the process its CUDA context.
"""

import atexit
import sys
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

_FITS, _ON_ITS_WAY = 1, 2

_lock = threading.Lock()
_answers: list[tuple[Any, str, Any]] = []  # A byte that the GPU will write, its tensor's name, and the GPU.


def is_busy(device: Any) -> bool:
    return device.type == "cuda" and not torch.cuda.current_stream(device).query()


def narrow(tensor: Any) -> tuple[Any, Any]:
    """The tensor in int32, and a scalar on its device that says whether the two are equal."""
    narrowed = tensor.to(torch.int32)
    return narrowed, (narrowed == tensor).all()


def nan_unless(fits: Sequence[jax.Array], results: Sequence[jax.Array]) -> Sequence[jax.Array]:
    return [jnp.where(jnp.stack(fits).all(), x, jnp.nan) for x in results] if fits else results


def check(fits: Any, what: str) -> None:
    """Waits for the current stream."""
    if not fits.item():
        raise OverflowError(
            f"{what} holds an int64 that does not fit in JAX's int32. Turn on jax_enable_x64."
        )


def check_later(fits: Any, what: str) -> None:
    answer = torch.full((), _ON_ITS_WAY, dtype=torch.uint8, device="cpu", pin_memory=fits.is_cuda)
    answer.copy_(fits.view(torch.uint8), non_blocking=True)
    with _lock:
        _answers.append((answer, what, fits.device))


def raise_for_earlier_calls() -> None:
    """Raises for the first bad answer among those that have arrived, and forgets them all."""
    if not _answers:
        return
    with _lock:
        read = [(entry[0].item(), entry) for entry in _answers]
        _answers[:] = [entry for answer, entry in read if answer == _ON_ITS_WAY]
    for answer, (_, what, _) in read:
        if answer not in (_FITS, _ON_ITS_WAY):
            raise OverflowError(
                f"In an earlier call, {what} held an int64 that does not fit in JAX's int32, so that call's "
                "results and gradients are NaN. Turn on jax_enable_x64."
            )


@atexit.register
def _report_the_last_calls() -> None:
    for device in {device for answer, _, device in _answers if answer.item() == _ON_ITS_WAY}:
        torch.cuda.synchronize(device)
    try:
        raise_for_earlier_calls()
    except OverflowError as error:
        print(f"shunter: {error}", file=sys.stderr)
