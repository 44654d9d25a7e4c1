"""checkpoint.json: what a checkpoint holds, and each file's checksum, since Orbax has none for the data."""

import json
import os
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from shunter.launch.errors import UsageError
from shunter.runtime import storage

FORMAT = 2
NAME = "checkpoint.json"

_BLOCK = 1 << 24
_THREADS = 4


class Damaged(Exception):
    """Says which file of a checkpoint is not as it was written."""


def _own_checksum(manifest: dict[str, Any]) -> int:
    content = {key: value for key, value in manifest.items() if key != "crc32"}
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def write(folder: Path, **content: Any) -> None:
    manifest = {"format": FORMAT, **content}
    storage.write_json(folder / NAME, manifest | {"crc32": _own_checksum(manifest)})


def read(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / NAME).read_bytes())
    except FileNotFoundError:
        raise Damaged(f"{NAME} is missing") from None
    except ValueError:
        manifest = None
    if not isinstance(manifest, dict) or manifest.get("crc32") != _own_checksum(manifest):
        raise Damaged(f"{NAME} is truncated or altered")
    if manifest["format"] > FORMAT:
        raise UsageError(
            f"{folder} has format {manifest['format']}, and this shunter reads {FORMAT}. Upgrade it."
        )
    return manifest


def _describe(path: Path, sync: bool) -> dict[str, int]:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            checksum = zlib.crc32(block, checksum)
        if sync:
            os.fsync(file.fileno())
        return {"bytes": file.tell(), "crc32": checksum}


def describe(folder: Path, paths: Iterable[Path]) -> dict[str, dict[str, int]]:
    """Returns the entries of `files` for these paths, and makes sure that they are on the disk."""
    paths = sorted(paths)
    with ThreadPoolExecutor(_THREADS) as pool:
        entries = list(pool.map(lambda path: _describe(path, sync=True), paths))
    for parent in {path.parent for path in paths}:
        storage.sync_folder(parent)
    return {path.relative_to(folder).as_posix(): entry for path, entry in zip(paths, entries, strict=True)}


def damage(folder: Path, share: int, shares: int) -> str | None:
    """What is not as it was written, in one share of the files. A failure to read is no damage."""

    def check(item: tuple[str, dict[str, int]]) -> None:
        name, written = item
        try:
            if (size := (folder / name).stat().st_size) != written["bytes"]:
                raise Damaged(f"{name} has {size} bytes, and {written['bytes']} were written")
            if _describe(folder / name, sync=False) != written:
                raise Damaged(f"{name} does not match its checksum")
        except FileNotFoundError:
            raise Damaged(f"{name} is missing") from None

    try:
        by_size = sorted(read(folder)["files"].items(), key=lambda item: item[1]["bytes"])
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(check, by_size[share::shares]))
    except Damaged as error:
        return str(error)
    return None
