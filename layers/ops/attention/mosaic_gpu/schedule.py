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
from shunter.layers.ops.attention.mosaic_gpu.tile_masks import Grid, Partial, TileMasks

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
    visits: (
        Any  # If masks are data, [batch, heads, row tiles, column tiles]: 4 * tile + 2 * by data + by band
    )

    def for_each_task(self, body: Callable[[Task, Any], Any], carry: Any) -> Any:
        """In a kernel: runs `body` on each task of this block."""
        block = lax.axis_index("block")

        def run(index: jax.Array, carry: Any) -> Any:
            return body(Task(*(self.tasks[block, index, field] for field in range(len(Task._fields)))), carry)

        return lax.fori_loop(jnp.int32(0), self.counts[block], run, carry)

    def visit(self, task: Task, step: jax.Array) -> tuple[jax.Array, Partial]:
        """In a kernel: the column tile of this step, and what hides part of it."""
        if self.visits is None:
            tile = task.first + step
            return tile, Partial((tile < task.whole_from) | (tile >= task.whole_to), None)
        entry = self.visits[*tile_masks.broadcast_at(self.visits, task.batch, task.head), task.row_tile, step]
        return entry >> 2, Partial((entry & 1) != 0, (entry & 2) != 0)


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
    """The costs are known only on the device, so the tables are made there."""
    live, whole = tile_masks.classify(masks, grid)
    if live.shape[1] > heads:  # One task serves a group of query heads.
        grouped = (live.shape[0], heads, -1, *grid.shape)
        live, whole = live.reshape(grouped).any(2), whole.reshape(grouped).all(2)
    by_band = ~tile_masks.classify_band(grid)[1]
    entries = 4 * jnp.arange(grid.shape[1], dtype=jnp.int32) + 2 * (~whole).astype(jnp.int32) + by_band
    visits = jnp.sort(jnp.where(live, entries, entries + _NOT_VISITED), stable=False) % _NOT_VISITED

    steps = jnp.broadcast_to(jnp.maximum(live.sum(-1, dtype=jnp.int32), 1), (batch, heads, grid.shape[0]))
    counts, dealt, dealt_steps = _deal(steps.ravel(), blocks)
    fields = [*jnp.unravel_index(dealt, steps.shape), dealt_steps]
    fields += [jnp.zeros_like(dealt)] * (len(Task._fields) - len(fields))
    return Schedule(jnp.asarray(counts), jnp.stack(fields, -1), visits)


def _deal(steps: jax.Array, blocks: int) -> tuple[np.ndarray, jax.Array, jax.Array]:
    """Returns how many tasks each block gets, and their numbers and steps as `[blocks, rounds]`.

    A round holds neighbours, which share what they stream in the L2 cache. It is sorted by length and dealt
    out against the round before. The last two or three are sorted as one, to even out the finish.
    """
    rounds = -(-steps.size // blocks)
    alone = max(rounds - 2, 0) // 2 * 2
    costs = -jnp.pad(steps, (0, rounds * blocks - steps.size)).reshape(rounds, blocks)
    numbers: Any = np.arange(rounds * blocks, dtype=np.int32).reshape(rounds, blocks)
    first = lax.sort((costs[:alone], numbers[:alone]), num_keys=2)
    last = lax.sort((costs[alone:].ravel(), numbers[alone:].ravel()), num_keys=2)
    place = np.where(np.arange(rounds)[:, None] % 2, numbers[:, ::-1], numbers).T
    costs, dealt = (jnp.concatenate([a.ravel(), b])[place] for a, b in zip(first, last, strict=True))
    return (place < steps.size).sum(1, dtype=np.int32), dealt, -costs
