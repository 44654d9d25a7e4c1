"""The ways to lay a run out on a target, as the trainer's settings."""

import dataclasses
import itertools
import math
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from shunter.launch.train.settings import OFFLOADS, Settings
from shunter.layers.models.config import DecoderConfig
from shunter.runtime.explain.targets import Target
from shunter.runtime.sharding.axes import BATCH_AXES, MESH_AXES

_OFFLOAD_CHOICES = ((), OFFLOADS[:1], OFFLOADS[1:], OFFLOADS)


def layouts(
    config: DecoderConfig, base: Settings, count: int, fixed: Mapping[str, Any]
) -> Iterator[Settings]:
    """`fixed` holds those of mesh, accumulate, remat and offload that the user has chosen."""

    def choices(name: str, free: Any) -> Any:
        return [fixed[name]] if name in fixed else free

    for mesh in _meshes(config, base, count):
        if "mesh" in fixed and any(fixed["mesh"].get(axis, 1) not in (-1, mesh[axis]) for axis in MESH_AXES):
            continue
        rows = base.batch // math.prod(mesh[axis] for axis in BATCH_AXES)
        for accumulate, remat, offload in itertools.product(
            choices("accumulate", _divisors(rows)),
            choices("remat", (False, True)),
            choices("offload", _OFFLOAD_CHOICES),
        ):
            # Offloading activations recomputes too, so it goes with --remat unless the user asked for it.
            is_allowed = remat or "activations" not in offload or "offload" in fixed
            if rows % accumulate == 0 and is_allowed:
                yield dataclasses.replace(
                    base, mesh=mesh, accumulate=accumulate, remat=remat, offload=offload
                )


def _meshes(config: DecoderConfig, base: Settings, count: int) -> Iterator[dict[str, int]]:
    for tensor in _divisors(math.gcd(count, config.heads)):
        for context in _divisors(math.gcd(count // tensor, base.seq)):
            replicas = count // tensor // context
            if base.batch % replicas == 0:
                for fsdp in _divisors(math.gcd(replicas, config.features)):
                    yield {"data": replicas // fsdp, "fsdp": fsdp, "context": context, "tensor": tensor}


def _divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def only_saves_more(layout: Settings, other: Settings) -> bool:
    """Whether `layout` is `other` with further savings, and so pointless if `other` fits."""

    def savings(settings: Settings) -> set[str]:
        return {*settings.offload, *["remat"] * (settings.remat or "activations" in settings.offload)}

    return (
        layout.mesh == other.mesh
        and layout.accumulate >= other.accumulate
        and savings(layout) >= savings(other)
    )


def flags(layout: Settings) -> list[str]:
    """What tells this layout apart from the others."""
    mesh = ",".join(f"{axis}={size}" for axis, size in layout.mesh.items() if size > 1)
    return [
        *["--mesh", mesh] * bool(mesh),
        *["--accumulate", str(layout.accumulate)] * (layout.accumulate > 1),
        *["--remat"] * layout.remat,
        *["--offload", ",".join(layout.offload)] * bool(layout.offload),
    ]


def command(layout: Settings, target: Target) -> str:
    """On several nodes, each runs it with its own rank in place of RANK."""
    train = ["train", "--model", layout.model, "--batch", str(layout.batch), "--seq", str(layout.seq)]
    train += ["--precision", str(layout.precision)] * (layout.precision != "bf16") + flags(layout)
    count, per_node = target.count or 1, target.chip.per_node
    if count == 1 or target.chip.platform != "cuda":
        return shlex.join(["shunter", *train])
    launch = ["launch", "-n", str(min(count, per_node))]
    if count > per_node:
        launch += ["--nodes", str(count // per_node), "--node-rank", "RANK", "--coordinator", "HOST:PORT"]
    return shlex.join(["shunter", *launch, "-m", "shunter", *train])
