"""Finds the path of the Flax module whose code is running, from the Python stack.

An NNX module does not know its own path. It is found here only while `explain` traces, since it is slow.
"""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

from shunter.runtime.intercept.paths import joined


def running_module() -> str | None:
    nnx, linen = sys.modules.get("flax.nnx"), sys.modules.get("flax.linen")
    kinds = tuple(api.Module for api in (nnx, linen) if api)
    modules = list({id(m): m for m in reversed(list(_first_arguments())) if isinstance(m, kinds)}.values())
    if not modules:
        return None
    if linen and isinstance(modules[-1], linen.Module):
        return None if modules[-1].scope is None else joined(modules[-1].path) or type(modules[-1]).__name__
    assert nnx is not None
    path: tuple[Any, ...] = ()
    outer, *inner = (module for module in modules if isinstance(module, nnx.Module))
    for module in inner:
        below = (at for at, node in nnx.iter_graph(outer, graph=True) if node is module)
        # A transformation such as `nnx.scan` runs a copy of the module, whose trace may serve many layers.
        copy = () if type(module) is type(outer) else (type(module).__name__,)
        path, outer = (*path, *next(below, copy)), module
    return joined(path) or type(outer).__name__


def _first_arguments() -> Iterator[Any]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_argcount:
            yield frame.f_locals.get(frame.f_code.co_varnames[0])
