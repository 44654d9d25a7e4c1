"""Where in the user's code an equation was made."""

import functools
import importlib.util
import os
import sysconfig
from typing import Any

# Their layers are how a model is written, so the line that calls one says more. A library of models, such as
# `transformers`, is the user's code here.
_FRAMEWORKS = ("jax", "flax", "optax", "equinox", "haiku", "einops", "chex", "jaxtyping", "qwix")


@functools.cache
def _frameworks() -> tuple[str, ...]:
    specs = filter(None, map(importlib.util.find_spec, (*_FRAMEWORKS, "shunter.runtime", __package__)))
    return tuple(folder + os.sep for spec in specs for folder in spec.submodule_search_locations or ())


@functools.cache
def _is_users(file: str) -> bool:
    in_python = file.startswith(sysconfig.get_path("stdlib")) and "site-packages" not in file
    return not (in_python or file.startswith(("<frozen", *_frameworks())))


def user_source(traceback: Any) -> str:
    """The innermost `file:line` of the user's, or "" if the equation was made in a library's own `jit`."""
    for code, instruction in zip(*(traceback.raw_frames() if traceback else ((), ())), strict=True):
        if _is_users(code.co_filename):
            return f"{os.path.basename(code.co_filename)}:{traceback.code_addr2line(code, instruction)}"
    return ""
