"""The one table of chips, and what a backend needs to know of the device that a program is traced for."""

import dataclasses
import functools
import re
from typing import Any, NamedTuple

import jax


class Rates(NamedTuple):
    """What a chip sustains, in FLOPs or bytes a second. docs/guides/plan.md says which are measured."""

    matmul: float = 0
    fp8_matmul: float = 0
    attention: float = 0  # At a head size of 128, counting 6 FLOPs for each causal pair and feature.
    near_link: float = 0  # Between the GPUs of a node, or the chips of a slice.
    far_link: float = 0  # Out of a node, for each of its GPUs.
    host_link: float = 0  # Both directions together.


@dataclasses.dataclass(frozen=True)
class Chip:
    """A row that gives its memory is also a target of `explain` and `plan`, and needs its rates."""

    platform: str
    kind: str  # As JAX reports it.
    capability: tuple[int, int] | None = None
    family: str = ""  # A pattern for the names of the GPUs that share this capability.
    cores: int = 0  # Multiprocessors, or the TensorCores behind one JAX device.
    memory_bytes: int = 0
    bandwidth: float = 0  # Of its memory, in bytes a second.
    rates: Rates = dataclasses.field(default_factory=Rates)
    l2_bytes: int = 0
    memory_clock_ghz: float = 0
    per_node: int = 8
    torus_dimensions: int = 2  # Of a TPU slice.


def _tpu(kind: str, cores: int, gib: int, bandwidth: float, rates: Rates, **rest: Any) -> Chip:
    return Chip("tpu", kind, cores=cores, memory_bytes=gib << 30, bandwidth=bandwidth, rates=rates, **rest)


_H100 = Chip(
    "cuda",
    "NVIDIA H100 80GB HBM3",
    (9, 0),
    r"G?H[1-8]?[02]0",
    cores=132,
    memory_bytes=85_017_493_504,
    bandwidth=3.35232e12,
    rates=Rates(700e12, 1250e12, 420e12, 360e9, 45e9, 52e9),
    l2_bytes=50 << 20,
    memory_clock_ghz=2.619,
)
CHIPS = {
    "v100": Chip("cuda", "Tesla V100-SXM2-16GB", (7, 0), "V100"),
    "t4": Chip("cuda", "Tesla T4", (7, 5), "T4"),
    "a100": Chip("cuda", "NVIDIA A100-SXM4-80GB", (8, 0), "A100|A30"),
    "a10": Chip("cuda", "NVIDIA A10", (8, 6), "A10G?|A40"),
    "l40s": Chip("cuda", "NVIDIA L40S", (8, 9), "L40?S?"),
    "h100": _H100,
    "h200": dataclasses.replace(
        _H100,
        kind="NVIDIA H200",
        memory_bytes=150_109_880_320,
        bandwidth=4.814304e12,
        rates=_H100.rates._replace(host_link=90e9),
        l2_bytes=60 << 20,
        memory_clock_ghz=3.201,
    ),
    "b200": Chip("cuda", "NVIDIA B200", (10, 0), "G?B[12]00"),
    "b300": Chip("cuda", "NVIDIA B300", (10, 3), "G?B300"),
    # 70% of the published matmul rate and 35% for attention, and one ring of the torus.
    "v5e": _tpu("TPU v5 lite", 1, 16, 8.19e11, Rates(138e12, 138e12, 69e12, 90e9, 90e9, 25e9)),
    "v5p": _tpu(
        "TPU v5", 2, 95, 2.765e12, Rates(321e12, 321e12, 160e12, 180e9, 180e9, 25e9), torus_dimensions=3
    ),
    "v6e": _tpu("TPU v6 lite", 1, 32, 1.64e12, Rates(643e12, 643e12, 321e12, 180e9, 180e9, 50e9)),
}


@dataclasses.dataclass(frozen=True)
class Hardware:
    platform: str  # As lowering spells it: "cpu", "cuda", "rocm" or "tpu".
    kind: str
    capability: tuple[int, int] | None = None

    @property
    def architecture(self) -> str:
        """As NVIDIA's compilers name it. From Hopper on, "a" allows instructions that only this one has."""
        if self.capability is None:
            raise ValueError(f"A CUDA kernel cannot be built for {self.kind}: its capability is unknown.")
        major, minor = self.capability
        return f"sm_{major}{minor}{'a' * (major >= 9)}"


HOST = Hardware("cpu", "cpu")


@functools.cache
def hardware_of(device: Any) -> Hardware:
    """Describes a `jax.Device` or a `jax.sharding.AbstractDevice`."""
    kind, platform = device.device_kind, device.platform
    if platform == "gpu":
        platform = "rocm" if "AMD" in kind else "cuda"
    if platform != "cuda":
        return Hardware(platform, kind)
    if isinstance(device, jax.sharding.AbstractDevice):
        device = next((real for real in jax.local_devices() if real.device_kind == kind), device)
    if reported := getattr(device, "compute_capability", None):
        return Hardware(platform, kind, parse_capability(reported))
    # A GPU that is only named, in an abstract mesh, cannot be asked.
    known = (
        chip.capability for chip in CHIPS.values() if chip.family and re.search(rf"\b({chip.family})\b", kind)
    )
    return Hardware(platform, kind, next(known, None))


def parse_capability(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)\.(\d+)\w?", text)
    if not match:
        raise ValueError(f"{text!r} is not a compute capability. Write it as '9.0' or '>=8.0'.")
    return int(match[1]), int(match[2])


def default_hardware() -> Hardware:
    """The device of the mesh that is set, or else the one that JAX would put a new array on."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return hardware_of(device)


def multiprocessors() -> int:
    """Of the mesh's GPU, or else of this machine's. With no GPU, those of an H100 SXM or an H200."""
    of_mesh = getattr(jax.sharding.get_abstract_mesh().abstract_device, "num_cores", None)
    return int(of_mesh or getattr(jax.local_devices()[0], "core_count", _H100.cores))
