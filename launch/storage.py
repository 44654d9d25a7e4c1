"""Where caches live, and writes that a crash cannot leave half done."""

import json
import os
from pathlib import Path
from typing import IO, Any


def cache_folder(name: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shunter")
    return Path(os.path.expanduser(os.environ.get("SHUNTER_CACHE_DIR") or default), name).absolute()


def sync(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Makes the names in `folder` survive a loss of power."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, value: Any) -> None:
    """Afterwards `path` holds either what it held before or all of `value`."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("w") as file:
        json.dump(value, file, indent=1)
        file.write("\n")
        sync(file)
    partial.replace(path)
    sync_folder(path.parent)
