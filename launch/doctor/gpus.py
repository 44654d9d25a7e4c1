"""The NVIDIA driver, its GPUs, their links and pinned memory, through cuda-python."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from shunter.launch.doctor.findings import Finding, first_line

REINSTALL = "Install the NVIDIA driver again, reboot, and check that nvidia-smi works."

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_OLDEST_CUDA = 13000
_PINNED_TRIAL = 256 * 2**20
_FIXES = {
    "CUDA_ERROR_NO_DEVICE": "Check CUDA_VISIBLE_DEVICES, and start a container with `--gpus all`.",
    "CUDA_ERROR_STUB_LIBRARY": "Take the CUDA toolkit's stubs folder off LD_LIBRARY_PATH.",
    "CUDA_ERROR_SYSTEM_NOT_READY": "Start nvidia-fabricmanager, in the driver's version.",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": (
        "libcuda and the kernel module differ. Reboot, or take a `compat` folder off LD_LIBRARY_PATH."
    ),
}


class _DriverError(Exception):
    """Its text is the name of a CUDA status."""


def _checked(outcome: Sequence[Any]) -> Any:
    status, *values = outcome
    if status:
        raise _DriverError(status.name)
    return values[0] if values else None


def _has_nvidia_gpu() -> bool:
    """Whatever the state of the driver. Class 3 is a display controller, which leaves out NVSwitches."""
    with contextlib.suppress(OSError):
        return any(
            (device / "vendor").read_text().strip() == "0x10de"
            and (device / "class").read_text()[:4] == "0x03"
            for device in _PCI_DEVICES.iterdir()
        )
    return False


def check() -> Iterator[Finding]:
    expected = _has_nvidia_gpu() or os.path.exists("/dev/nvidiactl")
    none = Finding("driver", "no NVIDIA driver and no GPU, so ops run on their references")
    try:
        from cuda.bindings import driver
    except ImportError as error:
        fix = "pip install 'shunter[cuda]'"
        yield Finding("cuda-python", first_line(error), fix, problem=True) if expected else none
        return
    try:
        version = _checked(driver.cuDriverGetVersion())
        fix = "The CUDA 13 packages need driver 580 or newer." * (version < _OLDEST_CUDA)
        yield Finding("driver", f"for CUDA {version // 1000}.{version % 1000 // 10}", fix)
        _checked(driver.cuInit(0))
    except _DriverError as error:
        meant = str(error) == "CUDA_ERROR_NO_DEVICE" and not expected
        yield Finding(
            "driver", f"cannot start: {error}", _FIXES.get(str(error), REINSTALL), problem=not meant
        )
        return
    except RuntimeError as error:  # libcuda is missing, or cannot be loaded.
        fix = f"{REINSTALL} Start a container with `--gpus all`."
        yield Finding("driver", f"there is a GPU, but {error}", fix, problem=True) if expected else none
        return

    gpus = [_checked(driver.cuDeviceGet(index)) for index in range(_checked(driver.cuDeviceGetCount()))]
    for index, gpu in enumerate(gpus):
        yield _describe(driver, index, gpu)
    yield from _links(driver, gpus)
    if gpus:
        yield _pinning(driver, gpus[0])


def _text(padded: bytes) -> str:
    return padded.partition(b"\0")[0].decode()


def _describe(driver: Any, index: int, gpu: Any) -> Finding:
    major, minor = (
        _checked(driver.cuDeviceGetAttribute(getattr(driver.CUdevice_attribute, name), gpu))
        for name in (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR"))
    )
    name, size = _text(_checked(driver.cuDeviceGetName(256, gpu))), _checked(driver.cuDeviceTotalMem(gpu))
    fix = "Our attention and matmul kernels need Hopper (9.0). Here cuDNN and cuBLAS serve." * (major != 9)
    return Finding(f"GPU {index}", f"{name}, {size / 2**30:.1f} GiB, capability {major}.{minor}", fix)


def _links(driver: Any, gpus: Sequence[Any]) -> Iterator[Finding]:
    if cut := [
        f"{i}-{j}"
        for (i, one), (j, other) in itertools.combinations(enumerate(gpus), 2)
        if not _checked(driver.cuDeviceCanAccessPeer(one, other))
    ]:
        fix = "Their traffic goes through host memory. Keep tensor and context to GPUs that are linked."
        yield Finding("peer access", f"none between GPUs {', '.join(cut)}", fix)
    elif len(gpus) > 1:
        yield Finding("peer access", "between every two GPUs")

    try:
        from cuda.bindings import nvml

        nvml.init_v2()
        for index, gpu in enumerate(gpus):
            bus = _text(_checked(driver.cuDeviceGetPCIBusId(32, gpu)))
            yield _wiring(nvml, index, nvml.device_get_handle_by_pci_bus_id_v2(bus))
    except Exception as error:  # NVML comes apart from CUDA, and virtual machines refuse parts of it.
        yield Finding("links", f"NVML does not tell: {first_line(error)}")


def _wiring(nvml: Any, index: int, handle: int) -> Finding:
    links = 0
    for link in range(nvml.NVLINK_MAX_LINKS):
        with contextlib.suppress(nvml.NvmlError):  # The GPU has no such link.
            links += bool(nvml.device_get_nvlink_state(handle, link))
    generation = nvml.device_get_max_pcie_link_generation(handle)
    width, widest = nvml.device_get_curr_pcie_link_width(handle), nvml.device_get_max_pcie_link_width(handle)
    fix = f"It could be x{widest}. Offload and callbacks are slower for it: check the slot." * (
        width < widest
    )
    return Finding(f"links of GPU {index}", f"{links} NVLinks, PCIe {generation} x{width}", fix)


def _pinning(driver: Any, gpu: Any) -> Finding:
    size = f"{_PINNED_TRIAL >> 20} MiB"
    try:
        _checked(driver.cuCtxSetCurrent(_checked(driver.cuDevicePrimaryCtxRetain(gpu))))
    except _DriverError as error:
        fix = "See with nvidia-smi whether another process has filled the GPU, or holds it exclusively."
        return Finding("context", f"cannot be made on GPU 0: {error}", fix, problem=True)
    try:
        _checked(driver.cuMemFreeHost(_checked(driver.cuMemHostAlloc(_PINNED_TRIAL, 0))))
    except _DriverError as error:
        fix = "Offload and host callbacks need it. Raise the container's memory limit, and `ulimit -l`."
        return Finding("pinned memory", f"cannot pin {size}: {error}", fix, problem=True)
    return Finding("pinned memory", f"pinned {size} as a trial")
