"""Context variables, for what a call has to tell those inside it and `jax.jit` must not key on."""

import contextlib
import contextvars
from collections.abc import Iterator


@contextlib.contextmanager
def holding[T](variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
