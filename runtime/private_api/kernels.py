"""Pallas, Mosaic GPU and cuDNN."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import config


def pallas_is_interpreting() -> bool:
    return config.pallas_tpu_interpret_mode_context_manager.value is not None


@contextlib.contextmanager
def cpu_described_as_tpu(describe: Callable[[], Any]) -> Iterator[None]:
    """Gives Pallas `describe()` for its `TpuInfo` where the mesh's devices are CPUs."""
    from jax._src import tpu_info

    tpu_info.registry["cpu"] = describe
    try:
        yield
    finally:
        del tpu_info.registry["cpu"]


def mosaic_launcher(module: bytes) -> Any:
    """Loads a Mosaic GPU kernel. `launch(pointers, torch_device)` runs it on torch's default stream."""
    from jax.experimental.mosaic.gpu import core

    return core._compile_as_torch_gpu_kernel(module)[0]


def cudnn_attention_with_dropout(query: Any, key: Any, value: Any, lengths: Any, rate: float) -> jax.Array:
    """cuDNN on padded rows, as a benchmark's peer. `jax.nn` has no dropout, and this one has a fixed seed."""
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    settings = {"scale": query.shape[-1] ** -0.5, "mask_type": MaskType.PADDING, "dropout_rate": rate}
    return dot_product_attention(query, key, value, q_seqlen=lengths, kv_seqlen=lengths, **settings)  # type: ignore[arg-type]
