"""What a backend needs to know of the device that a program is traced for."""

import dataclasses
import functools
import re
from typing import Any

import jax

# For cards that are named in an abstract mesh and so cannot be asked.
_CAPABILITIES = {
    r"\bG?B[123]00\b": (10, 0),
    r"\bG?H[1-8]?[02]0\b": (9, 0),
    r"\bL40?S?\b": (8, 9),
    r"\bA(10G?|40)\b": (8, 6),
    r"\bA(100|30)\b": (8, 0),
    r"\bT4\b": (7, 5),
    r"\bV100\b": (7, 0),
}


@dataclasses.dataclass(frozen=True)
class Hardware:
    platform: str  # As lowering spells it: "cpu", "cuda", "rocm" or "tpu".
    kind: str
    capability: tuple[int, int] | None = None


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
    known = (capability for pattern, capability in _CAPABILITIES.items() if re.search(pattern, kind))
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
