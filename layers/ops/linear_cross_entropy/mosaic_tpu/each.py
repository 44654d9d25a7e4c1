"""The `"mosaic_tpu"` backend of the loss for each token: pads to whole blocks, and joins the cores."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from shunter.layers.ops.linear_cross_entropy.mosaic_tpu import kernels
from shunter.layers.ops.linear_cross_entropy.mosaic_tpu.kernels import Tiling
from shunter.layers.ops.linear_cross_entropy.objective import Objective, Statistics
from shunter.layers.ops.linear_cross_entropy.vocabulary import Part
from shunter.layers.ops.matmul.matrices import as_rows, shaped_like
from shunter.layers.ops.tpu import chip as tpu_chip
from shunter.layers.ops.tpu.chip import LANES, even_block, padded

residuals = "... features, vocab features, ..., vocab, ..."
collectives = "vocab"


def tilings(hidden: Any, table: Any, *_: Any, dtype: jnp.dtype, **unused: Any) -> list[Tiling]:
    chip, features = tpu_chip.current(), tpu_chip.round_up(table.shape[1], LANES)
    tokens, words = math.prod(hidden.shape[:-1]), -(-table.shape[0] // chip.cores)
    # Tokens come first: the table and its gradient cross HBM once for each block of them. From 1024,
    # the matmuls should hide that even on a v6e.
    limits = (1024, 256), (2048, 256), (512, 256), (512, 512), (256, 256), (256, 128), (128, 128)
    blocks = (Tiling(even_block(tokens, most), even_block(words, widest)) for most, widest in limits)
    return chip.fitting(blocks, lambda tiling: tiling.footprint(features, dtype.itemsize))


def supports(
    hidden: Any,
    table: Any,
    labels: Any,
    bias: Any,
    *_: Any,
    dtype: jnp.dtype,
    quantize: str | None,
    **unused: Any,
) -> str | None:
    if quantize:
        return "it has no FP8 kernel"
    if bias is not None:
        return "it takes no bias"
    return tpu_chip.unsupported(jax.ShapeDtypeStruct(hidden.shape, dtype)) or (
        None
        if tilings(hidden, table, dtype=dtype)
        else tpu_chip.current().too_small(f"{table.shape[1]} features")
    )


def _run(
    kernel: Any,
    hidden: jax.Array,
    table: jax.Array,
    *rows: jax.Array,
    objective: Objective,
    dtype: jnp.dtype,
    tiling: Tiling,
    **unused: Any,
) -> Any:
    """A token of padding is zero, and so is its weight."""
    whole = padded(table.astype(dtype), tiling.words * tpu_chip.current().cores, LANES)
    blocks = padded(as_rows(hidden.astype(dtype)), tiling.tokens, LANES).reshape(
        -1, tiling.tokens, whole.shape[1]
    )
    lanes = (padded(row.ravel(), tiling.tokens).reshape(-1, 1, tiling.tokens) for row in rows)
    return kernel(whole, blocks, *lanes, columns=len(table), objective=objective, tiling=tiling)


def terms(
    hidden: jax.Array,
    table: jax.Array,
    labels: jax.Array,
    bias: None,
    *,
    objective: Objective,
    axes: dict[str, tuple[str, ...]],
    **static: Any,
) -> tuple[Part, jax.Array, jax.Array]:
    """Returns this device's part of the vocabulary, its term of each token's loss, and the log-sums."""
    part = Part(axes["vocab"], len(table))
    by_core = _run(kernels.statistics, hidden, table, part.columns(labels), objective=objective, **static)
    log_sums, picked, total = (
        by_core[:, :, index].reshape(len(by_core), -1)[:, : labels.size].reshape(-1, *labels.shape)
        for index in range(3)
    )
    statistics = part.with_whole_log_sum(
        Statistics(jax.nn.logsumexp(log_sums, 0), picked.sum(0), total.sum(0))
    )
    return part, part.losses(objective, statistics), statistics.log_sum


def _forward_and_save(*operands: Any, **static: Any) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    part, losses, log_sums = terms(*operands, **static)
    return part.complete(losses), (*operands, log_sums)


def backward(
    saved: Any,
    cotangent: jax.Array,
    *,
    axes: dict[str, tuple[str, ...]],
    **static: Any,
) -> tuple[jax.Array, jax.Array, None, None]:
    hidden, table, labels, _, log_sums = saved
    columns = Part(axes["vocab"], len(table)).columns(labels)
    by_core, d_table = _run(kernels.gradients, hidden, table, columns, cotangent, log_sums, **static)
    words, features = table.shape
    d_hidden = shaped_like(as_rows(by_core.sum(0))[:, :features], hidden)
    return d_hidden, d_table[:words, :features], None, None


def forward(*operands: jax.Array, **static: Any) -> jax.Array:
    return _forward_and_save(*operands, **static)[0]


vjp = (_forward_and_save, backward)
