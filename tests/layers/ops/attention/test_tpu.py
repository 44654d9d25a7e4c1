"""The Mosaic TPU kernels of attention in the interpreter, on two cores, with its race detector on."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shunter
from shunter import ops
from shunter.layers.ops.attention.masking import Band, Masks, visible
from shunter.layers.ops.attention.mosaic_tpu import schedule
from tests.layers.ops.attention.cases import CASES, assert_documents_are_independent, documents

pytestmark = pytest.mark.usefixtures("small_tpu_and_no_race")

F32 = jnp.float32
NOT_TAKEN = [name for name, case in CASES.items() if case.sinks or "return_residual" in case.options]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name not in ("deterministic", *NOT_TAKEN)])
def test_attention(name):
    # Here every gradient is deterministic.
    # TPUs have no float16, so that case is the one for float32.
    dtype = F32 if CASES[name].dtype == jnp.float16 else None
    with shunter.options(strict=False):
        CASES[name].assert_right("mosaic_tpu", dtype)


@pytest.mark.slow
def test_attention_with_a_mask_that_broadcasts_over_queries():
    mask = np.random.default_rng(0).random((2, 1, 1, 150)) < np.linspace(1.5, -0.3, 150)
    dataclasses.replace(CASES["causal"], queries=150, batch=2, options={"mask": mask}).assert_right(
        "mosaic_tpu"
    )


@pytest.mark.slow
def test_documents_are_independent():
    assert_documents_are_independent("mosaic_tpu", 140)


@pytest.mark.parametrize(
    ("masks", "band"),
    [
        (Masks(query_segments=(ids := documents(64, 4, 2)), key_segments=ids), Band(right=0)),
        (Masks(key_lengths=np.int32([0, 21])), Band(17, 3)),
        (Masks(dense=(ids[:, :, None] == ids[:, None])[:, None]), Band()),
    ],
)
def test_the_table_lists_just_the_blocks_that_are_not_empty(masks, band):
    table = jax.jit(
        lambda: schedule.Table.of(schedule.block_kinds(masks, band, schedule.Tiling(8, 4), 64, 64))
    )()
    seen = jax.jit(lambda: visible(masks, band, jnp.arange(64), jnp.arange(64)))()
    blocks = np.asarray(seen).reshape(16, 8, 16, 4)
    for row, entries, count in zip(
        blocks, np.asarray(table.entries).reshape(16, 16), table.counts.tolist(), strict=True
    ):
        (wanted,) = row.any((0, 2)).nonzero()
        assert entries[:count].tolist() == (2 * wanted + row.all((0, 2))[wanted]).tolist()
        # A step past the count names the block that is there already, so nothing is fetched.
        assert len(set(entries[max(count - 1, 0) :] // 2)) == 1


@pytest.mark.parametrize("name", NOT_TAKEN)
def test_sinks_and_the_logsumexp_are_refused_with_the_reason(name):
    with pytest.raises(shunter.FallbackError, match=r"sinks|logsumexp|return_residual"):
        jax.eval_shape(CASES[name].function("mosaic_tpu"), *CASES[name].arrays())


def test_what_the_kernels_cannot_take_falls_back_with_the_reason():
    with pytest.raises(shunter.FallbackError, match="no bias"):
        jax.eval_shape(lambda x: ops.attention(x, x, x, bias=x[0]), jax.ShapeDtypeStruct((8, 8, 8), F32))
