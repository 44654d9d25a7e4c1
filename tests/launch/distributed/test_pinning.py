"""The trainer's pool of pinned host memory."""

import os
import time

import jax
import jax.numpy as jnp
import pytest

from shunter.launch.distributed import pinning
from shunter.launch.train.state import on_host
from shunter.runtime.memory import pinned_pool

GIB = 2**30


@pytest.fixture(autouse=True)
def no_limit_of_the_users(monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != pinned_pool.VARIABLE})


@pytest.mark.parametrize(
    ("parameters", "host_gib", "perhaps", "limit"),
    [
        (8e9, 512, True, 188),  # Room for a checkpoint's copy too.
        (8e9, 128, True, 80),  # With the 15 GiB of weights, that is three quarters of the host.
        (8e9, 104, True, 65),  # Too little, so the trainer does not choose to offload.
        (8e9, 104, False, 76),  # A flag wins.
        (1e9, 512, True, 64),
        (3e9, 48, True, 30),  # XLA's own limit would let the pool double past the host.
    ],
)
def test_the_pool_leaves_room_on_the_host(monkeypatch, parameters, host_gib, perhaps, limit):
    monkeypatch.setattr(pinned_pool, "usable_bytes", lambda: host_gib * GIB)
    pinning.make_room(int(parameters), perhaps=perhaps)
    assert pinned_pool.limit_gib() == limit


def test_the_users_limit_wins():
    os.environ[pinned_pool.VARIABLE] = "5"
    pinning.make_room(8 * 10**9, perhaps=False)
    assert pinned_pool.limit_gib() == 5


@pytest.mark.parametrize(("limit", "pieces"), [("1", 12), ("1e-6", 0)])
def test_as_much_is_pinned_as_the_state_needs_and_none_is_kept(monkeypatch, limit, pieces):
    os.environ[pinned_pool.VARIABLE] = limit
    monkeypatch.setattr(pinning, "_PIECE_BYTES", 1001)
    like = jax.ShapeDtypeStruct((3, 1001), jnp.float32, sharding=jnp.zeros(()).sharding)
    made, put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda *args: made.append(result := put(*args)) or result)

    def pinned():
        return sum(x.nbytes for x in made if x.sharding.memory_kind == "pinned_host")

    with pinning.meanwhile({"step": like, "params": like, "optimizer": on_host(like)}):
        deadline = time.monotonic() + 30
        while pinned() < 1001 * pieces and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.1)
    assert pinned() == 1001 * pieces
    made.clear()
    assert not any(x.shape == (1001,) and x.dtype == jnp.uint8 for x in jax.live_arrays())
