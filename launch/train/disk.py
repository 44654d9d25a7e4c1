"""Whether the disk has room for the checkpoints that a run will save."""

import shutil
from pathlib import Path

import jax

from shunter.launch.errors import UsageError
from shunter.launch.train.memory import shown
from shunter.launch.train.settings import Settings
from shunter.launch.train.state import State


def checkpoint_bytes(state: State) -> int:
    """The arrays, what describes each and its shards, and small files that take a block of the disk each."""
    index = 1024 + 400 * jax.device_count()
    arrays = sum(leaf.size * leaf.dtype.itemsize + index for leaf in jax.tree.leaves(state))
    return arrays + 4096 * (8 + 8 * jax.process_count())


def require_room(folder: Path, settings: Settings, size: int, done: int, existing: int) -> None:
    """`existing` checkpoints are in `folder`, and the oldest goes only once a newer one is whole."""
    saves = -(-settings.steps // settings.save_every) - done // settings.save_every

    def needed(keep: int) -> int:
        return size * max(min(saves, keep + 1 - existing), 1)

    usage = shutil.disk_usage(folder)
    if needed(settings.keep) <= usage.free or not usage.total:  # A mounted bucket may report no size.
        return
    keep = existing + usage.free // size - 1
    fewer = f", give --keep {keep}" if usage.free >= size and keep >= 1 else ""
    raise UsageError(
        f"The disk is too small for this run's checkpoints: they need {shown(needed(settings.keep))} more in "
        f"{folder}, at {shown(size)} each, and it has {shown(usage.free)} free. Make room{fewer}, or give "
        "--out a folder on another disk."
    )
