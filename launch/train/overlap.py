"""What XLA is told so that the step's collectives run beside its computation, under any starter."""

import math
import os
from typing import Any

from jax.sharding import Mesh

from shunter.launch.train.model_source import Parameters


def compiler_options(mesh: Mesh, parameters: Parameters, itemsize: int) -> dict[str, Any]:
    """Weights travel as `itemsize` bytes each. A flag that is in the user's `XLA_FLAGS` is left out."""
    if mesh.size == 1 or mesh.devices.flat[0].platform not in ("gpu", "cuda"):
        return {}
    wanted: dict[str, Any] = {"xla_gpu_enable_latency_hiding_scheduler": True}
    if (shards := mesh.shape["fsdp"]) > 1:
        # XLA runs one collective at a time, and a kernel hides at most one, so a layer's weights travel
        # together. The limits count a result's bytes, and leave no room for a matrix of the next layer.
        sizes = [
            itemsize * math.prod(like.sharding.shard_shape(like.shape))
            for path, like in parameters.items()
            if path.startswith("layers.0.") and like.ndim == 2
        ]
        layer = sum(sizes) + min(sizes) - 1
        wanted["xla_gpu_all_gather_combine_threshold_bytes"] = min(layer * shards, 2**31 - 1)
        wanted["xla_gpu_reduce_scatter_combine_threshold_bytes"] = min(layer, 2**31 - 1)
    return {name: value for name, value in wanted.items() if name not in os.environ.get("XLA_FLAGS", "")}
