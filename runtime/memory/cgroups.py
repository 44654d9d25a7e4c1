"""The memory limits of a container or a Slurm job, which the machine's own figures do not show."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Memory(NamedTuple):
    limit: int
    used: int  # Less the page cache, which the kernel gives back before it kills.


def memory(root: Path = Path("/")) -> Iterator[Memory]:
    """The bytes of each cgroup that holds this process and has a limit, in version 1 or 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        limit, usage = ("limit_in_bytes", "usage_in_bytes") if controllers else ("max", "current")
        # A container may be told its path on the host, and yet have its own group mounted at the top.
        own = Path(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / name for name in (own, *own.parents)):
            if (most := _read(folder / f"memory.{limit}")).isdigit():
                counts = dict(row.split() for row in _read(folder / "memory.stat").splitlines())
                names = ("total_" * bool(controllers) + name for name in ("active_file", "inactive_file"))
                cache = sum(int(counts.get(name, 0)) for name in names)
                yield Memory(int(most), max(int(_read(folder / f"memory.{usage}") or 0) - cache, 0))


def _read(path: Path) -> str:
    return path.read_text().strip() if os.access(path, os.R_OK) else ""
