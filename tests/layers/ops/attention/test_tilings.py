"""The Mosaic GPU tilings of long rows, which short ones would not choose, and the plans of their work."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shunter.layers.ops.attention.masking import Band, Settings
from shunter.layers.ops.attention.mosaic_gpu import backend, schedule, tile_masks
from shunter.layers.ops.attention.mosaic_gpu.tilings import candidates
from tests.layers.ops.attention.cases import CAUSAL, Case
from tests.support.hopper import both_passes, compile_for_hopper, needs_gpu_compiler

# Several key tiles for a task, a partial one among them, and queries that see no key.
OPTIONS = {**CAUSAL, "query_seq_lengths": np.int32([290])}
LONG = [
    pytest.param(Case(300, size, {**OPTIONS, "soft_cap": cap}, heads=(1, 1)), id=f"{size}-{cap}")
    for size, cap in [(64, None), (72, None), (96, None), (128, None), (64, 5.0)]
]


@pytest.fixture
def as_if_long(case, monkeypatch):
    long = jax.ShapeDtypeStruct((1, 8192, 1, case.size), case.dtype)
    tiling = candidates(long, long, Settings(1.0, soft_cap=case.options["soft_cap"]), packed=False)[0]
    assert tiling.query_gradient is None
    asked = []
    monkeypatch.setattr(backend, "candidates", lambda *args, **_: asked.append(args) or [tiling])
    jax.clear_caches()
    yield case
    jax.clear_caches()
    assert asked


@pytest.mark.slow
@pytest.mark.parametrize("case", LONG)
@pytest.mark.usefixtures("interpreter_finds_no_race")
def test_in_the_interpreter(as_if_long):
    as_if_long.assert_right("mosaic_gpu")


@pytest.mark.slow
@needs_gpu_compiler
@pytest.mark.parametrize("size", [72, 96])
def test_compiles(size):
    x = jax.ShapeDtypeStruct((1, 4096, 8, size), jnp.bfloat16)
    text = compile_for_hopper(both_passes(Case(4096).function("mosaic_gpu")), x, x, x).as_text()
    assert "attention_forward" in text and "attention_backward" in text


@pytest.mark.gpu
@pytest.mark.parametrize("case", LONG)
def test_on_a_gpu(as_if_long):
    options = {**as_if_long.options, "query_seq_lengths": np.int32([2000])}
    dataclasses.replace(as_if_long, queries=2048, heads=(24, 12), options=options).assert_right("mosaic_gpu")


@pytest.mark.slow
@pytest.mark.usefixtures("interpreter_finds_no_race")
def test_split_k_in_the_interpreter(monkeypatch):
    monkeypatch.setattr(schedule, "split_to_fill", lambda masks, work: work.split(4))
    Case(270, keys=70, heads=(2, 1)).assert_right("mosaic_gpu")


def _backward_work(band, keys=8192, batch=2, key_heads=8, group=4):
    grid = tile_masks.Grid(keys, 8192, 128, 64, band, rows_are_keys=True)
    masks = tile_masks.TileMasks(*[None] * 7)
    work = schedule.split_to_fill(masks, schedule.Work(grid, batch, key_heads, 132, 1, group))
    counts, tasks, _ = map(np.asarray, schedule.plan(masks, work))
    return work, [
        [schedule.Task(*task) for task in own[:count]] for own, count in zip(tasks, counts, strict=True)
    ]


@pytest.mark.parametrize(
    "shape",
    [{"band": Band(0, None)}, {"band": Band(0, 1023)}, {"band": Band(0, None), "key_heads": 1, "group": 16}],
)
def test_blocks_get_even_shares_and_every_tile_once(shape):
    work, queues = _backward_work(**shape)
    steps = [sum(task.steps for task in queue) for queue in queues]
    assert len(steps) == 132 and max(steps) <= 1.09 * np.mean(steps)
    live = tile_masks.classify_band(work.grid)[0]
    assert sum(steps) == live.sum() * work.batch * work.heads * work.parts
    for task in queues[0]:
        whole = schedule.Task(*(jnp.full(task.steps, field) for field in task))
        visited = task.first + whole.in_turn(jnp.arange(task.steps))
        assert sorted(visited.tolist()) == np.flatnonzero(live[task.row_tile]).tolist()


def test_one_tile_of_keys_still_fills_the_gpu():
    _, queues = _backward_work(Band(), keys=77, batch=1, group=1)
    assert len(queues) >= 64
