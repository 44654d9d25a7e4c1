"""Imports `transformers`, which defines how a model's config and tokenizer are read, without torch."""

import contextlib
import importlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

_own_modules: dict[str, Any] = {}


@contextlib.contextmanager
def transformers() -> Iterator[Any]:
    """Gives the library. Call it only inside the block, since it imports more of itself as it goes.

    It loads torch wherever that is installed, which takes seconds and brings a second set of CUDA libraries.
    With torch hidden it disables its models for good, so that copy is kept from the rest of the program.
    """
    modules: dict[str, Any] = sys.modules
    private = not {"torch", "transformers"} & modules.keys()
    if private:
        modules.update(_own_modules, torch=None)
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))  # Its advice is for its own callers: to install torch, say.
    try:
        library = importlib.import_module("transformers")
        if private:
            library.logging.disable_default_handler()  # The program's own copy would print each line twice.
        yield library
    finally:
        logging.disable(level)
        if private:
            del modules["torch"]
            ours = [name for name in list(modules) if name.partition(".")[0] == "transformers"]
            _own_modules.update({name: modules.pop(name) for name in ours})


def cause(error: Exception) -> str:
    """What the library said, on one line. Its errors have no common class."""
    return " ".join(str(error).split())[:300] or type(error).__name__
