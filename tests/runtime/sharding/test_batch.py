"""In one process. tests/launch/distributed/test_jobs.py covers several ranks."""

import numpy as np
import pytest
from jax import P

import shunter


@pytest.fixture
def mesh():
    return shunter.mesh(data=2, fsdp=2, context=2)


def test_rows_and_sequence_are_split(mesh):
    tokens = np.arange(48, dtype=np.int32).reshape(8, 6)
    rows = tokens[shunter.local_rows(8, mesh)]
    batch = shunter.shard_batch({"tokens": rows, "lengths": rows[:, 0], "step": 3}, mesh)
    rows[:] = 0
    np.testing.assert_array_equal(batch["tokens"], tokens)
    assert batch["tokens"].sharding.spec == P(("data", "fsdp"), "context")
    assert batch["lengths"].sharding.spec == P(("data", "fsdp"))
    assert batch["step"] == 3


def test_leading_microbatch_dimension(mesh):
    tokens = np.arange(72).reshape(3, 4, 6)
    batch = shunter.shard_batch(tokens, mesh, axis=1)
    np.testing.assert_array_equal(batch, tokens)
    assert batch.sharding.spec == P(None, ("data", "fsdp"), "context")


def test_sizes_that_do_not_divide(mesh):
    with pytest.raises(ValueError, match=r"6 rows does not divide over data=2,fsdp=2.*such as 8"):
        shunter.local_rows(6, mesh)
    with pytest.raises(ValueError, match="6 rows do not divide"):
        shunter.shard_batch(np.ones((6, 4)), mesh)
    with pytest.raises(ValueError, match="sequence of 5 does not divide over context=2"):
        shunter.shard_batch(np.ones((4, 5)), mesh)
