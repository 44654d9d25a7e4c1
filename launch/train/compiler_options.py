"""What XLA is told about the step. These are the step's own options, so they hold under any starter."""

import math
import os
from typing import Any

import jax

from shunter.launch.train.recipe import Recipe
from shunter.runtime.sharding.axes import WEIGHT_AXES


def for_step(recipe: Recipe, block: Any) -> dict[str, Any]:
    """`block` is any one of the sharded model's. A flag that is in the user's `XLA_FLAGS` is left out."""
    wanted: dict[str, Any] = {}
    if "optimizer" in recipe.settings.offload:
        # XLA counts moments on the host as if they were on the GPU, and repeats matmuls to make room.
        wanted["xla_disable_hlo_passes"] = "rematerialization"
    if recipe.mesh.devices.flat[0].platform in ("gpu", "cuda"):
        if not recipe.settings.stock:
            # Our kernels leave XLA only plain matmuls. It would compile and time many kernels for each, and
            # the step would be no faster than on cuBLAS's first choice.
            wanted |= {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
        if recipe.mesh.size > 1:
            wanted |= _to_overlap_collectives(recipe, block)
    return {name: value for name, value in wanted.items() if name not in os.environ.get("XLA_FLAGS", "")}


def _to_overlap_collectives(recipe: Recipe, block: Any) -> dict[str, Any]:
    mesh = recipe.mesh
    wanted: dict[str, Any] = {"xla_gpu_enable_latency_hiding_scheduler": True}
    if mesh.shape.get("expert", 1) > 1:
        # Between processes, XLA's own ragged all-to-all needs peer access throughout, and otherwise raises.
        # NCCL's sends and receives work over any link.
        wanted["xla_gpu_experimental_ragged_all_to_all_use_barrier_with_nccl"] = False
        wanted["xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback"] = True
    if (shards := math.prod(mesh.shape[axis] for axis in WEIGHT_AXES)) > 1:
        # XLA runs one collective at a time, and a kernel hides at most one, so a layer's weights travel
        # together. The limits count a result's bytes, and leave no room for a matrix of the next layer.
        sizes = [
            recipe.dtype.itemsize * math.prod(weight.sharding.shard_shape(weight.shape))
            for weight in jax.tree.leaves(block)
            if weight.ndim == 2
        ]
        layer = sum(sizes) + min(sizes) - 1
        wanted["xla_gpu_all_gather_combine_threshold_bytes"] = min(layer * shards, 2**31 - 1)
        wanted["xla_gpu_reduce_scatter_combine_threshold_bytes"] = min(layer, 2**31 - 1)
    return wanted
