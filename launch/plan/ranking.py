"""Ranks layouts by arithmetic, for `shunter plan` and for a trainer that is left to choose."""

import bisect
import collections
import dataclasses
import socket
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax

from shunter.launch.distributed import ranks
from shunter.launch.plan import layouts
from shunter.launch.plan.costs import Costs
from shunter.launch.train.fitting import Estimate
from shunter.launch.train.recipe import Recipe
from shunter.launch.train.settings import SAVINGS, Settings
from shunter.layers.models.config import DecoderConfig
from shunter.runtime.explain.targets import TARGETS, Target
from shunter.runtime.hardware import hardware_of
from shunter.runtime.memory import pinned_pool


def ranked(
    config: DecoderConfig, found: Iterable[Settings], target: Target, fixed: Mapping[str, Any], room: float
) -> list[Estimate]:
    """The fastest first. Each recomputes just enough to fit in `room` bytes, or else all that it may."""

    def estimated(layout: Settings) -> tuple[float, Estimate]:
        def size(degree: int) -> float:
            return Costs(config, layouts.recomputing(layout, config.layers, degree), target).device_bytes()

        if not ({"remat", "recompute"} & fixed.keys() or "activations" in layout.offload):
            degree = 0 if size(0) <= room else 2 * config.layers
            if degree and size(degree) <= room:
                degree = bisect.bisect_left(range(degree), True, key=lambda n: size(n) <= room)
            layout = layouts.recomputing(layout, config.layers, degree)
        costs = Costs(config, layout, target)
        return costs.seconds().total, Estimate(
            layout, costs.device_bytes(), costs.host_bytes(), costs.state_bytes()
        )

    return [estimate for _, estimate in sorted(map(estimated, found), key=lambda pair: pair[0])]


def for_trainer(recipe: Recipe, free: Collection[str], room: float) -> list[Estimate]:
    """The recipe's settings with each choice of the `free` savings that its hosts have room for.

    Every rank calls it, and gets the same.
    """
    settings, sizes = recipe.settings, dict(recipe.mesh.shape)
    fixed = {name: getattr(settings, name) for name in SAVINGS if name not in free}
    found = layouts.on_mesh(dataclasses.replace(settings, mesh=sizes), fixed)
    host = _host_room() if "offload" in free else float("inf")
    is_small = settings.lora and "offload" in free  # An optimizer of adapters is not worth moving.
    return [
        each._replace(settings=dataclasses.replace(each.settings, mesh=settings.mesh))
        for each in ranked(recipe.source.config, found, _nearest_target(recipe), fixed, room)
        if each.host_bytes <= host and not (is_small and "optimizer" in each.settings.offload)
    ]


def _nearest_target(recipe: Recipe) -> Target:
    """Only the ratios of its rates matter."""
    hardware = hardware_of(recipe.mesh.devices.flat[0])

    def likeness(name: str) -> tuple[bool, ...]:
        chip = Target(name).chip
        same = chip.kind == hardware.kind, chip.capability == hardware.capability
        return chip.platform == hardware.platform, *same, name == "h100"

    return Target(max(TARGETS, key=likeness))


def _host_room() -> float:
    """For each device, on the host that has least."""
    own = socket.gethostname(), jax.local_device_count(), pinned_pool.host_share(), pinned_pool.limit_gib()
    every = ranks.gather(own)
    devices = collections.Counter(name for name, count, *_ in every for _ in range(count))
    return min(min(share / devices[name], limit * 2**30) for name, _, share, limit in every)
