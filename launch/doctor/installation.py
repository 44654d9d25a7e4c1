"""Versions and the host's limits. Imports none of the packages that it names."""

import importlib.metadata
import os
import platform
import re
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

import shunter
from shunter.launch.distributed import gpus
from shunter.launch.doctor.findings import Finding
from shunter.runtime.memory import pinned_pool

GIB = 2**30

_REQUIRED = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint")
_OPTIONAL = (
    r"jax-cuda\d+-(plugin|pjrt)|cuda-bindings|nvidia-(cutlass-dsl|cudnn-cu\d+|nccl-cu\d+)|libtpu|torch"
)
_LEAST_SHARED_MEMORY = GIB  # What NCCL's guide gives a container.


def versions() -> Iterator[Finding]:
    yield Finding("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    installed: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        installed.setdefault(re.sub(r"[_.]", "-", package.metadata.get("Name", "").lower()), package.version)
    yield Finding("shunter", f"{shunter.__version__}, in {Path(shunter.__file__).parent}")
    for name in (*_REQUIRED, *sorted(name for name in installed if re.fullmatch(_OPTIONAL, name))):
        if name not in installed:
            yield Finding(name, "not installed", "Install shunter with pip, which brings it.", problem=True)
        elif name.startswith("jax-cuda") and installed[name] != installed.get("jaxlib"):
            fix = f"It must match jaxlib: pip install {name}=={installed.get('jaxlib')}"
            yield Finding(name, installed[name], fix, problem=True)
        else:
            yield Finding(name, installed[name])
    if len(plugins := [name for name in installed if re.fullmatch(r"jax-cuda\d+-plugin", name)]) > 1:
        fix = "Uninstall all but one, and their -pjrt packages."
        yield Finding("plugins", " and ".join(sorted(plugins)), fix, problem=True)


def host(gpu_count: int) -> Iterator[Finding]:
    memory = psutil.virtual_memory()
    cores = len(gpus.allowed_cores()) or os.cpu_count()
    yield Finding("host", f"{cores} cores, {memory.available / GIB:.1f} of {memory.total / GIB:.1f} GiB free")
    pool = f"up to {pinned_pool.limit_gib():g} GiB a process ({pinned_pool.VARIABLE})"
    yield Finding("XLA's pinned pool", pool)

    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if locked == resource.RLIM_INFINITY:
        yield Finding("locked memory", "unlimited")
    else:
        fix = "InfiniBand needs `ulimit -l unlimited`, or `--ulimit memlock=-1` in Docker."
        yield Finding("locked memory", f"up to {locked / 2**20:g} MiB", fix * bool(gpu_count))
    if os.path.isdir("/dev/shm"):
        free = shutil.disk_usage("/dev/shm").free
        fix = "NCCL needs more between GPUs: `--shm-size=1g` or `--ipc=host` in Docker."
        yield Finding(
            "/dev/shm",
            f"{free / GIB:.2f} GiB free",
            fix * (gpu_count > 1 and free < 0.9 * _LEAST_SHARED_MEMORY),
        )
