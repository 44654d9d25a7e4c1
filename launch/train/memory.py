"""What the compiled step needs, and which flags would help when that is more than a device has."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

import jax

from shunter.launch.errors import UsageError
from shunter.launch.train.step import Step
from shunter.runtime.sharding.axes import BATCH_AXES

SHARE_OF_A_GPU = 0.95  # JAX's default leaves a quarter unused.

_GIB = 1 << 30
_MARGIN = 0.95  # Of the limit, for an estimate to count as fitting.


@dataclasses.dataclass(frozen=True)
class Needs:
    """Bytes on each device."""

    arguments: int
    temporary: int

    @classmethod
    def of(cls, compiled: jax.stages.Compiled) -> "Needs":
        sizes: Any = compiled.memory_analysis()
        undonated = max(sizes.output_size_in_bytes - sizes.alias_size_in_bytes, 0)
        return cls(sizes.argument_size_in_bytes, sizes.temp_size_in_bytes + undonated)

    @property
    def total(self) -> int:
        return self.arguments + self.temporary

    def __str__(self) -> str:
        return f"{shown(self.arguments)} of arguments + {shown(self.temporary)} temporary"


def shown(size: float) -> str:
    return f"{size / _GIB:.2f} GiB" if size >= _GIB else f"{size / (1 << 20):.1f} MiB"


def bytes_per_device(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


def device_limit() -> int | None:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def require_room(step: Step, needs: Needs, limit: int | None) -> None:
    if limit is not None and needs.total > limit:
        raise UsageError(
            f"Out of memory: the step needs {shown(needs.total)} on each device ({needs}), and each has "
            f"{shown(limit)}. {advice(step, needs, limit)}"
        )


@contextlib.contextmanager
def naming_exhaustion(step: Step, needs: Needs | None) -> Iterator[None]:
    """Covers what the compiler's figures cannot foresee: other processes, fragments, the autotuner."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not (found := re.search(r"RESOURCE_EXHAUSTED:? *([^\n\[]*)", str(error))):
            raise
        needed = f" The step needs {shown(needs.total)} on each device ({needs})." if needs else ""
        limit = min(device_limit() or math.inf, needs.total * 0.9 if needs else math.inf)
        raise UsageError(
            f"Out of memory ({found[1].rstrip('. ')[:200]}).{needed} See that the device is otherwise free. "
            f"{advice(step, needs, limit)}"
        ) from None


def advice(step: Step, needs: Needs | None, limit: float) -> str:
    """The flags that cost least speed and fit, by a rough estimate."""
    settings, config, sizes = step.recipe.settings, step.recipe.source.config, step.recipe.mesh.shape
    weights, frozen = map(bytes_per_device, (step.abstract_state["params"], step.abstract_frozen))
    rows = settings.batch // math.prod(sizes[axis] for axis in BATCH_AXES)
    tokens = rows // settings.accumulate * settings.seq // sizes["context"]
    width = step.recipe.dtype.itemsize
    inputs = tokens * config.features * config.layers * width  # What recomputation still keeps.
    block = tokens * (8 * config.features + 4 * config.hidden_features // sizes["tensor"]) * width
    recomputes = settings.remat or "activations" in settings.offload
    # The gradients take the place of activations that are finished with, unless they are accumulated.
    activations = needs.temporary - weights * (settings.accumulate > 1) if needs else block * config.layers
    head = 3 * config.vocab_size * config.features * 4 // sizes["tensor"]
    logits = tokens * config.vocab_size // sizes["tensor"] * 6 * settings.stock

    parts = [n for n in range(settings.accumulate, rows + 1) if rows % n == 0]
    for offload in [True] if "optimizer" in settings.offload else [False, True]:
        for remat in [True] if recomputes else [False, True]:
            live = min(activations, inputs + 2 * block + logits) if remat and not recomputes else activations
            for accumulate in parts:
                flags = [f"--accumulate {accumulate}"] * (accumulate != settings.accumulate)
                flags += ["--remat"] * (remat and not recomputes)
                if offload and "optimizer" not in settings.offload:
                    flags.append("--offload " + ",".join(("optimizer", *settings.offload)))
                estimate = (
                    frozen
                    + weights * (2 if offload else 4)
                    + head // 2
                    + live * settings.accumulate / accumulate
                )
                if flags and estimate <= limit * _MARGIN:
                    return f"Add {' '.join(flags)}, for an estimated {shown(estimate)}."
    return (
        f"The weights and their gradients alone take {shown(frozen + 2 * weights)} on each. Spread them "
        "over more devices with --mesh fsdp=N, or lower --seq; `shunter plan` finds what fits."
    )
