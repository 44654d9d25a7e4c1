"""Attention as a kernel: its sharding rule and its backends."""

from shunter.layers.ops.attention import reference, xla
from shunter.runtime.kernel import kernel

QUERIES = "batch q_length heads size"
KEYS = "batch kv_length heads? size"
SCORES = "batch? heads? q_length? kv_length?"
# In the order of masking.Masks.
MASKS = (
    f"{SCORES}, batch, batch, batch q_length, batch kv_length, "
    "batch? heads? q_length, batch? heads? kv_length"
)
OPERANDS = f"{QUERIES}, {KEYS}, {KEYS}, {SCORES}, {MASKS}"

op = kernel(
    reference.attention,
    rule=f"{OPERANDS} -> {QUERIES}",
    split="batch heads",
    example=lambda query, key, *_, **unused: {5: query.shape[1], 6: key.shape[1]},  # The sequences' lengths.
)
op.register("xla", xla.forward, supports=xla.supports)
op.register("cudnn", "shunter.layers.ops.attention.cudnn", platform="cuda", capability=">=8.0", priority=1)
op.register(
    "mosaic_gpu",
    "shunter.layers.ops.attention.mosaic_gpu.backend",
    platform="cuda",
    capability="9.0",
    priority=2,
    residuals=f"{QUERIES}, {KEYS}, {KEYS}, {QUERIES}, batch heads q_length, {MASKS}",
)
op.register(
    "mosaic_tpu",
    "shunter.layers.ops.attention.mosaic_tpu.backend",
    platform="tpu",
    # Not timed on a chip, so it is the default only where a block of scores is less than all of them.
    priority=lambda query, key, *_, **unused: int(query.shape[1] * key.shape[1] >= 1024**2),
    residuals=f"{QUERIES}, {KEYS}, {KEYS}, {QUERIES}, batch heads q_length, {MASKS}",
)
