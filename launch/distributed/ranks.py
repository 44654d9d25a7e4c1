"""Small agreements between the ranks of a job. All ranks make the same calls, from their main thread."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from shunter.launch.errors import UsageError

_BLOCK = 1 << 12  # Messages are padded to a multiple of this, so that one compiled program carries most.


def gather(value: Any) -> list[Any]:
    """Returns every rank's `value`, which must be JSON."""
    if jax.process_count() == 1:
        return [value]
    message = json.dumps(value).encode()
    size = int(multihost_utils.process_allgather(np.int32(len(message))).max())
    padded = np.frombuffer(message.ljust(size + -size % _BLOCK), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def first_problem(problem: str | None) -> str | None:
    """That of the lowest rank that has one, so that all ranks act on it alike."""
    return next(filter(None, gather(problem)), None)


def on_first(fn: Callable[[], Any]) -> Any:
    """Runs `fn` on rank 0. Every rank gets its result, or its `UsageError` or `OSError`."""
    if jax.process_count() == 1:
        return fn()
    outcome: dict[str, Any] = {}
    if jax.process_index() == 0:
        try:
            outcome = {"result": fn()}
        except UsageError as error:
            outcome = {"usage_error": str(error)}
        except OSError as error:
            outcome = {"failure": [error.errno, error.strerror, str(error.filename or "")]}
    outcome = gather(outcome)[0]
    if "usage_error" in outcome:
        raise UsageError(outcome["usage_error"])
    if "failure" in outcome:
        raise OSError(*outcome["failure"])
    return outcome["result"]
