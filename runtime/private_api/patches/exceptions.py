"""Lets jaxlib raise a callback's own exception where it would make a `JaxRuntimeError`."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax

from shunter.runtime.private_api.compiling import hlo_module_from
from shunter.runtime.private_api.patches.installing import Change, around

# Each is given the error's first argument, and returns the exception to raise instead, or None.
finders: list[Callable[[Any], BaseException | None]] = []


def ask_finders() -> Iterator[Change]:
    def new(stock: Any, cls: type, *args: Any, **kwargs: Any) -> BaseException:
        for find in tuple(finders) if args else ():
            if (found := find(args[0])) is not None:
                return found
        return stock(cls, *args, **kwargs)

    yield jax.errors.JaxRuntimeError, "__new__", around(new)


def found_exception_is_raised() -> bool:
    ours, checker = LookupError(), threading.current_thread()
    finders.append(find := lambda _: ours if threading.current_thread() is checker else None)
    try:
        hlo_module_from(b"not a module")
    except Exception as error:
        return error is ours
    finally:
        finders.remove(find)
    return False
