"""The Mosaic GPU tilings that are no default, and that `tune` may choose."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shunter.layers.ops.attention.mosaic_gpu import backend
from shunter.layers.ops.attention.mosaic_gpu.tilings import candidates
from tests.hopper import both_passes, compile_for_hopper, needs_gpu_compiler
from tests.layers.ops.attention.cases import CAUSAL, Case

# Several key tiles for a task, a partial one among them, and queries that see no key.
OPTIONS = {**CAUSAL, "query_seq_lengths": np.int32([290])}
OTHERS = [
    pytest.param(Case(300, size, {**OPTIONS, "soft_cap": cap}, heads=(1, 1)), tiling, id=f"{size}-{cap}-{i}")
    for size, cap in [(64, None), (128, None), (64, 5.0)]
    for i, tiling in enumerate(candidates(size, short_tasks=False, capped=bool(cap), bounded=bool(cap))[1:])
]

pytestmark = pytest.mark.parametrize(("case", "tiling"), OTHERS)


@pytest.fixture(autouse=True)
def only_this_tiling(tiling, monkeypatch):
    asked = []
    monkeypatch.setattr(backend, "candidates", lambda *args, **_: asked.append(args) or [tiling])
    jax.clear_caches()
    yield
    jax.clear_caches()
    assert asked


@pytest.mark.slow
@pytest.mark.usefixtures("interpreter_finds_no_race")
def test_in_the_interpreter(case):
    case.assert_right("mosaic_gpu")


@pytest.mark.slow
@needs_gpu_compiler
def test_compiles(case):
    x = jax.ShapeDtypeStruct((1, 4096, 8, case.size), jnp.bfloat16)
    text = compile_for_hopper(both_passes(case.function("mosaic_gpu")), x, x, x).as_text()
    assert "attention_forward" in text and "attention_backward" in text


@pytest.mark.gpu
def test_on_a_card(case):
    options = {**case.options, "query_seq_lengths": np.int32([2000])}
    dataclasses.replace(case, queries=2048, heads=(24, 12), options=options).assert_right("mosaic_gpu")
