"""Checks what JAX takes on trust: that the ranks of a mesh agree on shapes, and on the values they share.

The checks go through the coordinator, since a collective from a loader's thread could cross the step's.
"""

import collections
import contextlib
import functools
import hashlib
import itertools
import json
import logging
import threading
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from shunter.runtime import private_api

_PATIENCE_SECONDS = 1800
_QUIET_SECONDS = 15
_SAMPLED = 1024  # Of each shard. Another seed or checkpoint changes nearly every number.

_calls: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
_meetings: dict[str, threading.Lock] = {}
_met: set[str] = set()


class Replica(NamedTuple):
    first_rank: int  # The lowest of those that hold it.
    checksum: int


@functools.lru_cache(maxsize=256)
def _key(what: str, mesh: Mesh) -> str:
    return hashlib.sha256(f"{mesh.shape_tuple} {mesh.device_ids.tolist()} {what}".encode()).hexdigest()


@contextlib.contextmanager
def _waiting(what: str, advice: str) -> Iterator[None]:
    problem = f"Rank {jax.process_index()} has {what}, and another rank has not"
    warning = threading.Timer(
        _QUIET_SECONDS, logging.getLogger("shunter").warning, ["%s yet, so it waits. %s", problem, advice]
    )
    warning.daemon = True
    warning.start()
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "DEADLINE_EXCEEDED" not in str(error):
            raise
        raise ValueError(f"{problem} after {_PATIENCE_SECONDS} s. {advice}") from None
    finally:
        warning.cancel()


def first_difference(call: str, mesh: Mesh, replicas: Mapping[str, Replica]) -> str | None:
    """Names a value of which this rank's copy is not its first rank's. Each rank of the mesh makes `call`."""
    store, rank = private_api.coordinator_client(), jax.process_index()
    kind = _key(call, mesh)
    key = f"shunter/{kind}/{next(_calls[kind])}"
    if own := {name: replica.checksum for name, replica in replicas.items() if replica.first_rank == rank}:
        store.key_value_set(f"{key}/{rank}", json.dumps(own))
    for first in sorted({replica.first_rank for replica in replicas.values()} - {rank}):
        with _waiting(f"called shunter.{call}", "Make the same calls on every rank of the mesh."):
            theirs = json.loads(store.blocking_key_value_get(f"{key}/{first}", _PATIENCE_SECONDS * 1000))
        for name, replica in replicas.items():
            if replica.first_rank == first and theirs.get(name) != replica.checksum:
                return name
    return None


def wait_for_the_same(what: str, mesh: Mesh, advice: str) -> None:
    """The first time that this rank has `what`, waits until each rank of the mesh has had it."""
    key = _key(what, mesh)
    with _meetings.setdefault(key, threading.Lock()):  # A loader may have several threads.
        if key not in _met:
            ranks = sorted({device.process_index for device in mesh.devices.flat})
            with _waiting(what, advice):
                private_api.coordinator_client().wait_at_barrier(key, _PATIENCE_SECONDS * 1000, ranks)
            _met.add(key)


@jax.jit
def _sample(shard: jax.Array) -> jax.Array:
    if jax.dtypes.issubdtype(shard.dtype, jax.dtypes.prng_key):
        shard = jax.random.key_data(shard)
    return shard.ravel()[:: shard.size // _SAMPLED + 1]


def require_one_model(arrays: Any, mesh: Mesh) -> None:
    """With a seed for each rank, every rank would train a model of its own, and report one loss for all."""
    replicas, spans_ranks = {}, False
    for keys, leaf in jax.tree.leaves_with_path(arrays):
        if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer) or leaf.is_fully_addressable:
            continue
        spans_ranks, holders = True, collections.defaultdict(set)
        indices: Mapping[Any, Any] = leaf.sharding.devices_indices_map(leaf.shape)
        for device, index in indices.items():
            holders[index].add(device.process_index)
        path = jax.tree_util.keystr(keys, simple=True, separator="/").removesuffix("/value")
        for index, data in {shard.index: shard.data for shard in leaf.addressable_shards}.items():
            if len(holders[index]) > 1 and leaf.sharding.memory_kind != "pinned_host":
                with private_api.no_mesh(), jax.ensure_compile_time_eval():
                    checksum = zlib.crc32(np.asarray(_sample(data)).tobytes())
                start = [piece.start or 0 for piece in index]
                replicas[f"{path}{f' at {start}' * any(start)}"] = Replica(min(holders[index]), checksum)
    if spans_ranks and (name := first_difference("shard", mesh, replicas)):
        raise ValueError(
            f"Ranks {replicas[name].first_rank} and {jax.process_index()} hold different values of {name}. "
            "Make the model from the same seed or checkpoint on every rank."
        )
