"""Brings an exception from a callback to the caller.

XLA carries only text, and jaxlib makes a `JaxRuntimeError` of it. So the text holds a number, and a patch
gives the callback's own exception in place of a `JaxRuntimeError` with that number.
"""

import collections
import contextvars
import dataclasses
import itertools
import re
import threading
import traceback
from collections.abc import Sequence
from types import TracebackType
from typing import Any

import jax

from shunter.runtime import private_api
from shunter.runtime.intercept.context import holding
from shunter.runtime.private_api.patches import exceptions

_NUMBER = re.compile(r"\[shunter failure (\d+)\]")
_REMEMBERED = 16  # A traceback holds the callback's arrays.


@dataclasses.dataclass
class _Failure:
    error: BaseException
    frames: TracebackType | None
    delivered: bool = False


_flushing = contextvars.ContextVar("flushing", default=False)
_numbers = itertools.count()
_recent: collections.OrderedDict[int, _Failure] = collections.OrderedDict()
_deferred: list[BaseException] = []
_lock = threading.Lock()
_further = 0


def as_text(error: BaseException, where: str) -> str:
    """The message with which to stop the program."""
    number = next(_numbers)
    with _lock:
        _recent[number] = _Failure(error, error.__traceback__)
        if len(_recent) > _REMEMBERED:
            _recent.popitem(last=False)
    text = f"[shunter failure {number}] {where} raised:\n{''.join(traceback.format_exception(error))}"
    return text.encode(errors="backslashreplace").decode()


def _original(argument: Any) -> BaseException | None:
    # jaxlib raises what it has made as a `JaxRuntimeError`, so Python tries to convert it.
    if any(argument is failure.error for failure in list(_recent.values())):
        return argument
    if match := isinstance(argument, str) and _NUMBER.search(argument):
        # Otherwise the failed token would fail every later program with ordered effects.
        private_api.forget_effect_order()
        if not _flushing.get() and (found := _recent.get(int(match[1]))):
            return _delivered(found)
    return None


exceptions.finders.append(_original)


def _delivered(found: _Failure) -> BaseException:
    for failure in list(_recent.values()):  # Each device of a mesh reports the same exception.
        failure.delivered |= failure.error is found.error
    return found.error.with_traceback(found.frames)


def wait_for(tokens: Sequence[Any]) -> None:
    """Waits for programs, then defers each exception that no caller has had."""
    with holding(_flushing, True):
        for token in tokens:
            try:
                token.block_until_ready()
            except jax.errors.JaxRuntimeError as error:
                if not _NUMBER.search(str(error)):
                    defer(error)
    for failure in list(_recent.values()):
        if not failure.delivered:
            defer(_delivered(failure))


def defer(error: BaseException) -> None:
    """Keeps an exception that has no caller, for `flush`. Of several, the first is kept."""
    global _further
    with _lock:
        if _deferred:
            _further += 1
        else:
            _deferred.append(error)


def raise_deferred() -> None:
    global _further
    with _lock:
        if not _deferred:
            return
        error, further, _further = _deferred.pop(), _further, 0
    if further:
        error.add_note(f"{further} later callback(s) raised too.")
    raise error
