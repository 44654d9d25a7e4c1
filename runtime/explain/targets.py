"""Hardware that is not present, as devices that XLA can compile for."""

import dataclasses
import functools
import importlib.resources
import importlib.util
import os
import re
import string
from typing import Any

import jax
from jax.experimental import topologies

from shunter.runtime import private_api
from shunter.runtime.hardware import Hardware, hardware_of

CARDS_PER_NODE = 8
MAX_DEVICES = 16384


class TargetError(ValueError):
    """A target is unknown, or its compiler is not installed."""


@dataclasses.dataclass(frozen=True)
class Chip:
    platform: str
    kind: str
    memory_bytes: int
    bandwidth: float  # Of its memory, in bytes a second.
    l2_bytes: int = 0
    memory_clock_ghz: float = 0.0


CHIPS = {
    "h100": Chip("cuda", "NVIDIA H100 80GB HBM3", 85_017_493_504, 3.35232e12, 50 * 2**20, 2.619),
    "h200": Chip("cuda", "NVIDIA H200", 150_109_880_320, 4.814304e12, 60 * 2**20, 3.201),
    "v5e": Chip("tpu", "TPU v5 lite", 16 * 2**30, 8.19e11),
    "v5p": Chip("tpu", "TPU v5", 95 * 2**30, 2.765e12),
    "v6e": Chip("tpu", "TPU v6 lite", 32 * 2**30, 1.64e12),
}


@dataclasses.dataclass(frozen=True)
class Target:
    model: str
    count: int | None = None  # None leaves it to the program's mesh.

    def __post_init__(self) -> None:
        count = 1 if self.count is None else self.count
        if not 1 <= count <= MAX_DEVICES:
            raise TargetError(f"The target {self} must have from 1 to {MAX_DEVICES} devices.")
        if self.chip.platform == "tpu" and count & (count - 1):
            raise TargetError(f"The target {self} is not a slice. Give a power of two.")
        if self.chip.platform == "cuda" and count > CARDS_PER_NODE and count % CARDS_PER_NODE:
            raise TargetError(
                f"The target {self} is not a whole number of nodes. Give a multiple of {CARDS_PER_NODE}."
            )

    @classmethod
    def parse(cls, text: str) -> "Target":
        match = re.fullmatch(r"([a-z]\w+?)(?:x([0-9]{1,9}))?", str(text).strip().lower())
        if not match or match[1] not in CHIPS:
            raise TargetError(
                f"Unknown target {text!r}. Use one of {', '.join(CHIPS)}, with a count if there is more than "
                "one device, as in 'h100x8'."
            )
        return cls(match[1], int(match[2]) if match[2] else None)

    def __str__(self) -> str:
        return self.model if self.count in (None, 1) else f"{self.model}x{self.count}"

    @property
    def chip(self) -> Chip:
        return CHIPS[self.model]

    @property
    def hardware(self) -> Hardware:
        return hardware_of(self.devices()[0])

    def devices(self) -> tuple[Any, ...]:
        make = _cards if self.chip.platform == "cuda" else _tpus
        return make(self.model, self.count or 1)


@functools.cache
def _cards(model: str, count: int) -> tuple[Any, ...]:
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (13, 12)):
        raise TargetError(
            f"Compiling for {model} needs the packages jax-cuda13-plugin and jax-cuda13-pjrt, but no GPU. "
            "Install them with: pip install 'shunter[gpu-compiler]'"
        )
    private_api.load_cuda_compiler()
    template = string.Template(importlib.resources.files(__package__).joinpath("hopper.txtpb").read_text())
    chip = CHIPS[model]
    description = template.substitute(dataclasses.asdict(chip), bandwidth=int(chip.bandwidth))
    topology = f"{-(-count // CARDS_PER_NODE)}x1x{min(count, CARDS_PER_NODE)}"
    return tuple(
        topologies.get_topology_desc(platform="cuda", topology=topology, target_config=description).devices
    )


@functools.cache
def _tpus(model: str, count: int) -> tuple[Any, ...]:
    if importlib.util.find_spec("libtpu") is None and not os.environ.get("TPU_LIBRARY_PATH"):
        raise TargetError(
            f"Compiling for {model} needs the package libtpu, but no TPU. "
            "Install it with: pip install 'shunter[tpu-compiler]'"
        )
    if not private_api.on_tpu_machine():
        # libtpu would otherwise ask the cloud's metadata server for its settings, and JAX would start it.
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
        if not jax.config.jax_platforms and not private_api.backends_have_started():
            jax.config.update("jax_platforms", "cpu")
    # The smallest slice that libtpu describes is one host's four chips.
    sides = [1] * (3 if model == "v5p" else 2)
    for doubling in range(max(count, 4).bit_length() - 1):
        sides[doubling % len(sides)] *= 2
    shape = "x".join(map(str, sorted(sides) if count > 4 else sides))
    try:
        described = topologies.get_topology_desc(platform="tpu", topology_name=f"{model}:{shape}")
    except jax.errors.JaxRuntimeError as error:
        raise TargetError(f"libtpu cannot describe a {shape} slice of {model}: {error}") from error
    return tuple(described.devices[:count])
