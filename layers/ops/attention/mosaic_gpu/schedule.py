"""Which block of a persistent kernel takes which row of tiles, and which tiles of that row it visits."""

import functools
import heapq
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shunter.layers.ops.attention.mosaic_gpu import tile_masks
from shunter.layers.ops.attention.mosaic_gpu.tile_masks import Grid, TileMasks

_NOT_VISITED = 1 << 30


class Task(NamedTuple):
    """One row of tiles. Under a band alone, it visits `steps` tiles from `first` on."""

    batch: jax.Array
    head: jax.Array
    row_tile: jax.Array
    steps: jax.Array  # At least 1, so that a row with nothing to see needs no path of its own.
    first: jax.Array
    whole_from: jax.Array
    whole_to: jax.Array


class Schedule(NamedTuple):
    counts: Any  # [blocks]
    tasks: Any  # [blocks, rounds, fields of Task]
    visits: Any  # [batch, heads, row tiles, column tiles]: 2 * tile + partial, if the masks depend on data

    def for_each_task(self, body: Callable[[Task, Any], Any], carry: Any) -> Any:
        """In a kernel: runs `body` on each task of this block."""
        block = lax.axis_index("block")

        def run(index: jax.Array, carry: Any) -> Any:
            return body(Task(*(self.tasks[block, index, field] for field in range(len(Task._fields)))), carry)

        return lax.fori_loop(jnp.int32(0), self.counts[block], run, carry)

    def visit(self, task: Task, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """In a kernel: the column tile of this step, and whether it is partial."""
        if self.visits is None:
            tile = task.first + step
            return tile, (tile < task.whole_from) | (tile >= task.whole_to)
        entry = self.visits[*tile_masks.broadcast_at(self.visits, task.batch, task.head), task.row_tile, step]
        return entry >> 1, (entry & 1) == 1


def plan(
    masks: TileMasks, grid: Grid, *, batch: int, heads: int, blocks: int, heads_together: int
) -> Schedule:
    """Shares the rows of tiles among at most `blocks` blocks.

    `heads_together` heads are worked on at a time, so that what they stream stays in the L2 cache.
    """
    blocks = min(blocks, batch * heads * grid.shape[0])
    if masks.depend_on_data:
        return _plan_from_masks(masks, grid, batch, heads, blocks)
    counts, tasks = _plan_from_band(grid, batch, heads, blocks, heads_together)
    return Schedule(jnp.asarray(counts), jnp.asarray(tasks), None)


@functools.lru_cache(maxsize=64)
def _plan_from_band(
    grid: Grid, batch: int, heads: int, blocks: int, heads_together: int
) -> tuple[np.ndarray, np.ndarray]:
    """Costs are known while tracing, so each task, longest first, goes to the block that is free first."""
    live, whole = tile_masks.classify_band(grid)
    steps, whole_from = np.maximum(live.sum(1), 1), whole.argmax(1)
    spans = np.stack([steps, live.argmax(1), whole_from, whole_from + whole.sum(1)], 1)

    head, row_tile = np.indices((batch * heads, grid.shape[0])).reshape(2, -1)
    # Counted from the end, so that the last group is a full one and has short tasks to even out the finish.
    group = -((batch * heads - 1 - head) // heads_together)
    order = np.lexsort((head, row_tile, -steps[row_tile], group))
    tasks = np.column_stack([head // heads, head % heads, row_tile, spans[row_tile]])[order]

    queues: list[list[int]] = [[] for _ in range(blocks)]
    free_at = [(0, block) for block in range(blocks)]
    for index, cost in enumerate((steps[row_tile[order]] + 1).tolist()):
        time, block = free_at[0]
        queues[block].append(index)
        heapq.heapreplace(free_at, (time + cost, block))
    rounds = max(map(len, queues))
    table = np.array([queue + [0] * (rounds - len(queue)) for queue in queues])
    return np.array([len(queue) for queue in queues], np.int32), tasks[table].astype(np.int32)


def _plan_from_masks(masks: TileMasks, grid: Grid, batch: int, heads: int, blocks: int) -> Schedule:
    """The costs are known only on the device: tasks are sorted there, and dealt out back and forth."""
    live, whole = tile_masks.classify(masks, grid)
    if live.shape[1] > heads:  # One task serves a group of query heads.
        grouped = (live.shape[0], heads, -1, *grid.shape)
        live, whole = live.reshape(grouped).any(2), whole.reshape(grouped).all(2)
    entries = 2 * jnp.arange(grid.shape[1], dtype=jnp.int32) + ~whole
    visits = jnp.sort(jnp.where(live, entries, entries + _NOT_VISITED), stable=False) % _NOT_VISITED

    # Heads with one mask cost the same, so they are sorted as one and then run side by side.
    mask_heads = live.shape[1]
    sharing = heads // mask_heads
    steps = jnp.broadcast_to(live.sum(-1, dtype=jnp.int32), (batch, mask_heads, grid.shape[0])).ravel()
    total = steps.size * sharing
    place = np.arange(-(-total // blocks) * blocks, dtype=np.int32).reshape(-1, blocks)
    place[1::2] = place[1::2, ::-1].copy()
    counts, place = (place < total).sum(0, dtype=np.int32), np.minimum(place, total - 1).T
    row = jnp.argsort(-steps)[place // sharing].astype(jnp.int32)
    of_batch, mask_head, row_tile = jnp.unravel_index(row, (batch, mask_heads, grid.shape[0]))
    fields = [of_batch, mask_head + place % sharing, row_tile, jnp.maximum(steps[row], 1)]
    fields += [jnp.zeros_like(row)] * (len(Task._fields) - len(fields))
    return Schedule(jnp.asarray(counts), jnp.stack(fields, -1), visits)
