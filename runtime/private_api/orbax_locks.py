"""Orbax has no option for how TensorStore locks the files that it writes."""


def lock_checkpoints_without_flock() -> None:
    """Has TensorStore lock by creating a file. Its default fails on a file system that has no locks."""
    from orbax.checkpoint._src.serialization import tensorstore_utils

    contexts: list[dict] = [tensorstore_utils._BASE_TS_CONTEXT, tensorstore_utils._DEFAULT_OCDBT_TS_CONTEXT]
    for context in contexts:
        context["file_io_locking"] = {"mode": "lockfile"}
