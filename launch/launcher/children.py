"""How to start one of shunter's modules in a process of its own."""

import sys
from pathlib import Path

import shunter


def module_command(name: str) -> list[str]:
    """The child imports the same shunter as this process.

    A plain `python -m` looks in the working directory first. In a clone that holds the sources, with no
    native library, and elsewhere it may hold a user's `signal.py`.
    """
    imported_from_here = Path(shunter.__file__).resolve().parents[1] == Path.cwd()
    return [sys.executable, *["-P"] * (not imported_from_here), "-m", name]
