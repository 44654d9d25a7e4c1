"""run.json: reading it, and the settings that a resumed run takes from it. Needs no JAX."""

import glob
import json
import os
from pathlib import Path
from typing import Any

from shunter.launch.errors import UsageError
from shunter.launch.train.settings import OPTIONS, Settings
from shunter.runtime import storage

FORMAT = 3
NAME = "run.json"


def read(folder: Path) -> dict[str, Any]:
    path = folder / NAME
    try:
        record = json.loads(path.read_bytes())
        if record["format"] > FORMAT:
            raise UsageError(
                f"{folder} has format {record['format']}, and this shunter reads {FORMAT}. Upgrade it."
            )
        return record | {key: {**record[key]} for key in ("model", "corpus", "settings")}
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Name the --out folder of a run.") from None
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError):
        raise _damaged(folder) from None


def _damaged(folder: Path) -> UsageError:
    return UsageError(f"{folder / NAME} is damaged, or is not shunter's. Restore it, or use another folder.")


def write(folder: Path, record: dict[str, Any]) -> None:
    storage.write_json(folder / NAME, record)


def has_steps(folder: Path) -> bool:
    """Whether the run in `folder` has trained. Until it has, another may take its place."""
    metrics = folder / "metrics.jsonl"
    return (
        (metrics.exists() and metrics.stat().st_size > 0)
        or any(folder.glob("checkpoints/[0-9]*"))
        or read(folder).get("known_good", 0) > 0
    )


def of_trained_run(folder: Path) -> dict[str, Any] | None:
    return read(folder) if os.path.exists(folder / NAME) and has_steps(folder) else None


def settings_for(given: dict[str, Any]) -> Settings:
    """What is `given`, then the values of the run in `--out` if there is one, then the defaults."""
    if given.get("text_field") == "":  # The way to drop the run's.
        given = given | {"text_field": None}
    folder = Path(given.get("out") or "").expanduser()
    if not (record := given.get("out") and of_trained_run(folder)):
        return Settings.for_model(**given)
    names = (name for name, option in OPTIONS.items() if option.on_resume != "reset")
    kept = {name: record["settings"][name] for name in names if name in record["settings"]}
    if kept.get("save_every") == 0 and not (folder / "checkpoints").exists():
        return Settings.for_model(**given)  # It cannot be resumed, and not every rank need see its folder.
    try:
        kept["data"] = tuple(_from_here(pattern, record.get("directory")) for pattern in kept["data"])
        kept["eval_data"] = tuple(
            _from_here(each, record.get("directory")) for each in kept.get("eval_data", ())
        )
        kept["lora_targets"] = tuple(kept.get("lora_targets", ()))
        if "steps" in given:
            kept["epochs"] = None
        if os.path.isabs(record["model"]["name"]):
            kept["model"] = record["model"]["name"]
        return Settings.for_model(**kept | given)
    except UsageError as error:
        raise UsageError(
            f"{error} A setting that is left out has the value of the run in {folder}."
        ) from None
    except (KeyError, TypeError):
        raise _damaged(folder) from None


def _from_here(pattern: str, directory: str | None) -> str:
    """A `--data` that was given in `directory`. If nothing is there any more, it may have moved with us."""
    if directory in (None, os.getcwd()) or os.path.isabs(os.path.expanduser(pattern)):
        return pattern
    if os.path.lexists(path := os.path.join(directory, pattern)):
        return path
    there = os.path.join(glob.escape(directory), pattern)
    return there if any(glob.iglob(there, recursive=True)) else pattern
