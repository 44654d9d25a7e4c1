# The loss's two passes for TPUs, in Pallas, on a mesh of the chip's TensorCores.
#
# Tiling:   Each core owns an equal share of the table. For each block of tokens, it streams that through
#           VMEM. A tile of logits is [words, tokens], so that a number for each token lies along the lanes.
# Pipeline: Two buffers, each with a DMA semaphore: the table's next block arrives while this one is used.
# Forward:  Keeps a running maximum and sum of exponentials for each token. Each core writes its own.
# Backward: Makes the tile again and turns it into its gradient. That of the tokens is summed in VMEM, for
#           each core. The table's is summed in HBM in float32: a block is read, added to and written back,
#           through two more buffers, and only by its owner.
# Limits:   Operands are padded to whole blocks. Only `columns` words count.

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from shunter.layers.ops.linear_cross_entropy.objective import Objective
from shunter.layers.ops.tpu import chip as tpu_chip
from shunter.layers.ops.tpu.chip import FIRST_PEAK, dot

_CORE = "tensor_core"


class Tiling(NamedTuple):
    tokens: int
    words: int

    def footprint(self, features: int, itemsize: int) -> int:
        """The backward pass's bytes of VMEM: its buffers, the two matmuls, and the tile's temporaries."""
        rows = self.tokens * (itemsize + 8) + self.words * (2 * itemsize + 12)
        return rows * features + 4 * 4 * self.tokens * self.words


class _Stream:
    """Moves this core's blocks of a `[vocab, features]` array between HBM and two buffers."""

    def __init__(self, array: Any, scratch: tuple[Any, Any], cores: int) -> None:
        self.array, (self.buffers, self.semaphores) = array, scratch
        self.words = self.buffers.shape[1]
        self.steps = array.shape[0] // (self.words * cores)
        self.offset = jax.lax.axis_index(_CORE) * self.steps

    def first_word(self, step: Any) -> Any:
        return pl.multiple_of((self.offset + step) * self.words, self.words)

    def buffer(self, step: Any) -> Any:
        return self.buffers.at[step % 2]

    def fetch(self, step: Any) -> Any:
        block = self.array.at[pl.ds(self.first_word(step), self.words)]
        return pltpu.make_async_copy(block, self.buffer(step), self.semaphores.at[step % 2])

    def write_back(self, step: Any) -> Any:
        block = self.array.at[pl.ds(self.first_word(step), self.words)]
        return pltpu.make_async_copy(self.buffer(step), block, self.semaphores.at[step % 2])

    def fold(self, body: Callable[[Any, Any], Any], carry: Any) -> Any:
        """Runs `carry = body(step, carry)` with each block in `buffer(step)`, and the next on its way."""

        def turn(step: Any, carry: Any) -> Any:
            pl.when(step + 1 < self.steps)(lambda: self.fetch(step + 1).start())
            self.fetch(step).wait()
            return body(step, carry)

        self.fetch(0).start()
        return jax.lax.fori_loop(0, self.steps, turn, carry)


def _stream_scratch(tiling: Tiling, features: int, dtype: Any) -> tuple[Any, Any]:
    return pltpu.VMEM((2, tiling.words, features), dtype), pltpu.SemaphoreType.DMA((2,))


def _tile(table: _Stream, step: Any, hidden_ref: Any, objective: Objective) -> tuple[jax.Array, jax.Array]:
    """The capped logits, and the word that each belongs to."""
    logits = objective.cap(dot(table.buffer(step)[...], hidden_ref[...], (1, 1)))
    return logits, table.first_word(step) + jax.lax.broadcasted_iota(jnp.int32, logits.shape, 0)


def _over_words(tile: jax.Array) -> jax.Array:
    return tile.sum(0, keepdims=True)


def _forward_kernel(
    table_hbm: Any,
    blocks_hbm: Any,
    out_hbm: Any,
    table_scratch: Any,
    block_refs: Any,
    out_ref: Any,
    *,
    cores: int,
    columns: int,
    objective: Objective,
) -> None:
    table, (hidden_ref, labels_ref) = _Stream(table_hbm, table_scratch, cores), block_refs

    def add_tile(step: Any, carry: Any) -> Any:
        before, mass, picked, total = carry
        logits, word = _tile(table, step, hidden_ref, objective)
        # A word of padding has the logit 0, so it adds nothing to these two.
        picked += _over_words(jnp.where(word == labels_ref[...], logits, 0))
        total += _over_words(logits) if objective.label_smoothing else 0
        logits = jnp.where(word < columns, logits, -jnp.inf)
        peak = jnp.maximum(before, logits.max(0, keepdims=True))
        return peak, mass * jnp.exp(before - peak) + _over_words(jnp.exp(logits - peak)), picked, total

    @pl.loop(0, blocks_hbm[0].shape[0])
    def _(block: Any) -> None:
        pltpu.sync_copy([hbm.at[block] for hbm in blocks_hbm], block_refs)
        zeros = jnp.zeros(labels_ref.shape, jnp.float32)
        peak, mass, *sums = table.fold(add_tile, (zeros + FIRST_PEAK, zeros, zeros, zeros))
        for index, row in enumerate((peak + jnp.log(mass), *sums)):
            out_ref[index] = row
        pltpu.sync_copy(out_ref, out_hbm.at[jax.lax.axis_index(_CORE), block])


def _backward_kernel(
    table_hbm: Any,
    blocks_hbm: Any,
    d_hidden_hbm: Any,
    d_table_hbm: Any,
    table_scratch: Any,
    block_refs: Any,
    d_hidden_ref: Any,
    d_table_scratch: Any,
    *,
    cores: int,
    columns: int,
    objective: Objective,
) -> None:
    table, d_table = _Stream(table_hbm, table_scratch, cores), _Stream(d_table_hbm, d_table_scratch, cores)
    hidden_ref, labels_ref, weights_ref, log_sums_ref = block_refs

    def add_tile(is_first: Any, step: Any, _: None) -> None:
        # The sum so far arrives under two matmuls, once its buffer's last content has left.
        pl.when(step >= 2)(lambda: d_table.write_back(step - 2).wait())
        pl.when(~is_first)(lambda: d_table.fetch(step).start())

        logits, word = _tile(table, step, hidden_ref, objective)
        gradient = objective.gradient(logits, word == labels_ref[...], log_sums_ref[...]) * weights_ref[...]
        gradient = jnp.where(word < columns, gradient, 0).astype(hidden_ref.dtype)
        d_hidden_ref[...] += dot(gradient, table.buffer(step)[...], (0, 0))

        sum_ref = d_table.buffer(step)

        @pl.when(is_first)
        def _clear() -> None:
            sum_ref[...] = jnp.zeros(sum_ref.shape, jnp.float32)

        pl.when(~is_first)(lambda: d_table.fetch(step).wait())
        sum_ref[...] += dot(gradient, hidden_ref[...])
        d_table.write_back(step).start()

    @pl.loop(0, blocks_hbm[0].shape[0])
    def _(block: Any) -> None:
        pltpu.sync_copy([hbm.at[block] for hbm in blocks_hbm], block_refs)
        d_hidden_ref[...] = jnp.zeros_like(d_hidden_ref)
        table.fold(functools.partial(add_tile, block == 0), None)
        pltpu.sync_copy(d_hidden_ref, d_hidden_hbm.at[jax.lax.axis_index(_CORE), block])
        for step in range(max(table.steps - 2, 0), table.steps):
            d_table.write_back(step).wait()


def _launch(
    kernel: Any,
    name: str,
    table: jax.Array,
    blocks: list[jax.Array],
    results: list[jax.ShapeDtypeStruct],
    scratch: list[Any],
    *,
    matmuls: int,
    tiling: Tiling,
    **static: Any,
) -> list[jax.Array]:
    chip, steps = tpu_chip.current(), len(blocks[0])
    logits = steps * tiling.tokens * len(table)
    streamed = [table, *results[1:], *results[1:]] * steps
    return pl.kernel(
        functools.partial(kernel, cores=chip.cores, **static),
        results,
        mesh=pltpu.TensorCoreMesh(axis_name=_CORE, num_cores=chip.cores),
        scratch_types=[
            _stream_scratch(tiling, table.shape[1], table.dtype),
            [pltpu.VMEM(array.shape[1:], array.dtype) for array in blocks],
            pltpu.VMEM(results[0].shape[2:], jnp.float32),
            *scratch,
        ],
        compiler_params=chip.compiler_params(),
        cost_estimate=tpu_chip.cost(
            2 * matmuls * logits * table.shape[1], logits, blocks, results[0], streamed
        ),
        name=name,
    )(table, blocks)


def statistics(table: jax.Array, hidden: jax.Array, labels: jax.Array, **static: Any) -> jax.Array:
    """Returns each core's `Statistics`, as `[cores, blocks, 3, 1, tokens]`.

    `hidden` is `[blocks, tokens, features]`, and `labels` is `[blocks, 1, tokens]`.
    """
    blocks, tokens, _ = hidden.shape
    out = jax.ShapeDtypeStruct((tpu_chip.current().cores, blocks, 3, 1, tokens), jnp.float32)
    return _launch(_forward_kernel, "cross_entropy", table, [hidden, labels], [out], [], matmuls=1, **static)[
        0
    ]


def gradients(table: jax.Array, hidden: jax.Array, *rows: jax.Array, **static: Any) -> list[jax.Array]:
    """Given labels, weights and log-sums, returns `hidden`'s gradient by core, and the table's."""
    shapes = (tpu_chip.current().cores, *hidden.shape), table.shape
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    scratch = [_stream_scratch(static["tiling"], table.shape[1], jnp.float32)]
    name = "cross_entropy_backward"
    return _launch(_backward_kernel, name, table, [hidden, *rows], results, scratch, matmuls=3, **static)
