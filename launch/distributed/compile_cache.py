"""Keeps JAX's persistent compile cache on in a job only if every rank finds the same programs in it.

Only rank 0 writes that cache. If a rank finds a program there and another does not, the second compiles it,
and waits a day for the first's part of XLA's autotuning. To tune on each rank alone is no cure: ranks that
choose different kernels can order their collectives differently, and hang.
"""

import contextlib
import functools
import json
import logging
import os
import secrets
import threading
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from shunter.launch.distributed.rendezvous import name_all
from shunter.runtime import private_api

# JAX announces this before each look in the cache. A script may name its folder at any time before that.
_LOOKING = "/jax/compilation_cache/compile_requests_use_cache"
_PATIENCE_SECONDS = 60

_checked: list[str] = []
_checking = threading.Lock()


@functools.cache
def require_sharing() -> None:
    """From now on, the ranks compare their caches before they first look in one."""
    jax.monitoring.register_event_listener(_check)


def _check(event: str, **_: Any) -> None:
    # A TPU's compiler waits for no other rank.
    if event != _LOOKING or jax.process_count() == 1 or jax.default_backend() == "tpu":
        return
    with _checking:
        if not (folder := jax.config.jax_compilation_cache_dir) or folder in _checked:
            return
        _checked.append(folder)
        if problem := _compare(folder, f"shunter/compile cache {len(_checked)}"):
            jax.config.update("jax_enable_compilation_cache", False)
            compilation_cache.reset_cache()
            if jax.process_index() == 0:
                logging.getLogger("shunter").warning("The compile cache is off for this job: %s", problem)


def _compare(folder: str, name: str) -> str | None:
    """Returns why the ranks cannot use the cache. Either all of them get a reason or none does."""
    store, rank, patience = private_api.coordinator_client(), jax.process_index(), _PATIENCE_SECONDS * 1000
    with contextlib.ExitStack() as stack:
        if rank == 0:
            # A new file, since copies of a folder hold the same old ones.
            store.key_value_set(f"{name}/marker", marker := f".shunter-{secrets.token_hex(8)}")
            with contextlib.suppress(OSError):
                if local := _local(folder):
                    local.mkdir(parents=True, exist_ok=True)
                    (local / marker).touch()
                    stack.callback((local / marker).unlink, missing_ok=True)
        try:
            store.wait_at_barrier(f"{name}/marked", patience)
            marker, local = store.blocking_key_value_get(f"{name}/marker", patience), _local(folder)
            view = [os.path.exists(local / marker) if local else folder, _in_every_key()]
            store.key_value_set(f"{name}/views/{rank}", json.dumps(view))
            store.wait_at_barrier(f"{name}/looked", patience)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
            return (
                f"not every rank began to use one within {_PATIENCE_SECONDS} s of the first. Set "
                "JAX_COMPILATION_CACHE_DIR on all of them."
            )
    views = {
        int(key.split("/")[-1]): json.loads(view) for key, view in store.key_value_dir_get(f"{name}/views")
    }
    if not views[0][0]:
        return f"rank 0 cannot write in {folder}, to see whether the ranks share it. Name another folder."
    if apart := [rank for rank, (place, _) in views.items() if place != views[0][0]]:
        return (
            f"{name_all('rank', apart)} cannot see rank 0's {folder}. For quicker restarts, set "
            "JAX_COMPILATION_CACHE_DIR to a folder that all nodes share."
        )
    if unlike := [rank for rank, view in views.items() if view != views[0]]:
        return (
            f"{name_all('rank', unlike)} would not find rank 0's programs in it. Give every rank the same "
            "XLA_FLAGS, hardware, driver and installation paths."
        )
    return None


def _in_every_key() -> list[Any]:
    # A key may cover the paths of a program's source files.
    paths = [jax.__file__, __file__] if jax.config.jax_compilation_cache_include_metadata_in_key else []
    # On CPUs it covers the rank too, and there a rank that compiles waits for no other.
    return [*paths, jax.default_backend() == "cpu" or private_api.compile_cache_key()]


def _local(folder: str) -> Path | None:
    """None for a bucket, which is the same wherever its address is."""
    path = folder.removeprefix("file://")
    return None if "://" in path else Path(path)
