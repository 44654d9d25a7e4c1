"""Orbax has no option for how TensorStore locks the files that it writes."""

from collections.abc import Iterator

from shunter.runtime.private_api.patches.installing import Change

_LOCKING = {"mode": "lockfile"}


def lock_by_creating_a_file() -> Iterator[Change]:
    from orbax.checkpoint._src.serialization import tensorstore_utils

    for name in ("_BASE_TS_CONTEXT", "_DEFAULT_OCDBT_TS_CONTEXT"):
        yield tensorstore_utils, name, lambda context: context | {"file_io_locking": _LOCKING}


def locks_are_files() -> bool:
    from orbax.checkpoint.type_handlers import get_ts_context

    contexts = (get_ts_context(use_ocdbt=ocdbt) for ocdbt in (True, False))
    return all(context["file_io_locking"].to_json() == _LOCKING for context in contexts)
