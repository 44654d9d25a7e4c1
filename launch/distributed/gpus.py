"""Finds this machine's NVIDIA GPUs, and the cores near each, without starting CUDA."""

import functools
import importlib.metadata
import itertools
import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from shunter.launch.errors import UsageError

_PCI_DEVICES = Path("/sys/bus/pci/devices")


@dataclass(frozen=True)
class Gpu:
    name: str  # As CUDA_VISIBLE_DEVICES spells it.
    near_cores: frozenset[int] = frozenset()
    uuid: str = ""  # The same in every process that sees it.


def visible_gpus(environment: Mapping[str, str]) -> list[Gpu]:
    """The GPUs that JAX would use in this environment, in CUDA's order."""
    platforms = environment.get("JAX_PLATFORMS")
    if platforms and not {"cuda", "gpu"} & set(platforms.split(",")):
        return []
    if not (installed := _installed_gpus()) or not _has_cuda_plugin():
        return []
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    names = [index for index, _, _ in installed] if listed is None else [n.strip() for n in listed.split(",")]

    def find(name: str) -> Gpu | None:
        for index, uuid, bus in installed:
            if name == index or (name.startswith("GPU-") and uuid.startswith(name)):
                return Gpu(name, _near_cores(bus), uuid)
        return Gpu(name, uuid=name) if name.startswith("MIG-") else None

    # CUDA stops at the first entry that names no GPU.
    return list(filter(None, itertools.takewhile(bool, map(find, names))))


def too_many_ranks(ranks: int, gpus: Sequence[Gpu]) -> UsageError:
    return UsageError(
        f"This node has {ranks} ranks but {len(gpus)} visible GPU{'s' * (len(gpus) > 1)} "
        f"({','.join(gpu.name for gpu in gpus)}). Start at most {len(gpus)}, widen CUDA_VISIBLE_DEVICES, "
        "or set JAX_PLATFORMS=cpu."
    )


def share_cores(gpus: Sequence[Gpu], allowed: set[int]) -> list[set[int]]:
    """Gives each GPU's rank the allowed cores near it, or all of them if the near ones are too few."""
    near = [allowed & gpu.near_cores for gpu in gpus]
    # Ranks on one socket share its cores rather than split them, since their host work comes in bursts.
    return [cores if len(cores) >= 2 * near.count(cores) else allowed for cores in near]


@functools.cache
def _installed_gpus() -> list[tuple[str, str, str]]:
    query = ["nvidia-smi", "--query-gpu=index,uuid,pci.bus_id", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (line.split(", ") for line in listing.splitlines())
    return [(row[0], row[1], row[2]) for row in rows if len(row) == 3]


def _has_cuda_plugin() -> bool:
    return any("cuda" in entry.name for entry in importlib.metadata.entry_points(group="jax_plugins"))


def _near_cores(bus: str) -> frozenset[int]:
    # nvidia-smi prints eight digits of PCI domain, and sysfs four.
    try:
        spans = (_PCI_DEVICES / bus.lower().removeprefix("0000") / "local_cpulist").read_text().split(",")
        bounds = [[int(bound) for bound in span.split("-")] for span in spans]
    except (OSError, ValueError):
        return frozenset()
    return frozenset(core for span in bounds for core in range(span[0], span[-1] + 1))


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
