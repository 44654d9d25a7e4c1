"""The folder of a run: its lock, and run.json, against which a resumed run is checked."""

import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from shunter.launch import storage
from shunter.launch.data.corpus import Corpus
from shunter.launch.errors import UsageError
from shunter.launch.train.model_source import ModelSource
from shunter.launch.train.settings import Settings, flag

FORMAT = 1

_LOCK_SECONDS = 2.0  # A job that was just killed may still hold the lock.
_OWN_NAMES = ("checkpoints", "metrics.jsonl", "tensorboard", "tokenizer")
_DECIDE_THE_ROWS = ("batch", "seq", "seed", "pack")
_CHANGE_THE_LOSSES = ("steps", "lr", "warmup", "weight_decay", "clip", "precision")
_TOKENIZER_FILES = (
    "tokenizer.*", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "merges.txt", "chat_template.jinja", "generation_config.json",
)  # fmt: skip


@contextlib.contextmanager
def naming_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or str(error)
        problem = (
            cause if str(folder.absolute()) in cause else f"Cannot write the run folder {folder}: {cause}"
        )
        raise UsageError(f"{problem}. Mend that, and run the same command to carry on.") from None


def default() -> Path:
    """A folder for a run that was given no `--out`. It is new, unless the launcher has restarted the run."""
    if name := os.environ.get("SHUNTER_LAUNCH"):
        return Path("runs", name)
    stem = time.strftime("%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        folder = Path("runs", stem + f"-{number}" * (number > 1))
        with naming_errors(folder), contextlib.suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system drops the lock when the process ends, however it ends."""
    lock = filelock.FileLock(folder / "lock")
    with naming_errors(folder):
        if folder.is_file():
            raise UsageError(f"--out {folder} is a file. Name a folder.")
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=_LOCK_SECONDS)
        except filelock.Timeout:
            raise UsageError(
                f"{folder} is in use by another job. Stop that one, or give another --out."
            ) from None
    try:
        yield
    finally:
        lock.release()


def read(folder: Path) -> dict[str, Any]:
    path = folder / "run.json"
    try:
        record = json.loads(path.read_bytes())
        if record["format"] > FORMAT:
            raise UsageError(
                f"{folder} has format {record['format']}, and this shunter reads {FORMAT}. Upgrade it."
            )
        return {key: record[key] for key in ("format", "model", "corpus", "settings")}
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Name the --out folder of a run.") from None
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError):
        raise UsageError(
            f"{path} is damaged, or is not shunter's. Restore it, or use another folder."
        ) from None


def begin(
    folder: Path, settings: Settings, source: ModelSource, corpus: Corpus, tokenizer: Path | None
) -> list[str]:
    """Records the run, unless the folder holds a different one. Returns notes on what has changed."""
    record = {
        "format": FORMAT,
        "model": {"name": source.name, "config": dataclasses.asdict(source.config)},
        "corpus": {"tokens": corpus.tokens.size, "documents": corpus.starts.size, "sha256": corpus.digest},
        "settings": dataclasses.asdict(settings),
    }
    record, notes = json.loads(json.dumps(record)), []
    with naming_errors(folder):
        if not (folder / "run.json").exists():
            if taken := [name for name in _OWN_NAMES if (folder / name).exists()]:
                raise UsageError(
                    f"{folder} holds {taken[0]} but no run.json, so it is no run. Give another --out."
                )
        elif has_steps(folder):
            notes = _compare(folder, read(folder), record)
            storage.write_json(folder / "run.json", record)
            return notes
        else:
            read(folder)  # Nothing was trained, so anything may change, if the folder is ours.
        storage.write_json(folder / "run.json", record)
        shutil.rmtree(folder / "tokenizer", ignore_errors=True)
        if tokenizer is not None:
            (folder / "tokenizer").mkdir()
            for file in itertools.chain.from_iterable(map(tokenizer.glob, _TOKENIZER_FILES)):
                shutil.copyfile(file, folder / "tokenizer" / file.name)
    return notes


def has_steps(folder: Path) -> bool:
    metrics = folder / "metrics.jsonl"
    return (metrics.exists() and metrics.stat().st_size > 0) or any(folder.glob("checkpoints/*"))


def _changes(old: dict[str, Any], new: dict[str, Any], names: Any) -> dict[str, str]:
    return {
        name: f"was {old[name]} and is now {new[name]}"
        for name in names
        if old.get(name, new[name]) != new[name]
    }


def _compare(folder: Path, old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    config = new["model"]["config"]
    renamed = [f"the model {change}" for change in _changes(old["model"], new["model"], ["name"]).values()]
    # The weights come from the run's checkpoint, so the model's folder may move, as to another machine.
    moved = os.path.isabs(old["model"]["name"]) and not os.path.exists(old["model"]["name"])
    refused = [] if moved else list(renamed)
    refused += [
        f"its {name} {change}" for name, change in _changes(old["model"]["config"], config, config).items()
    ]
    if not refused and old["corpus"]["sha256"] != new["corpus"]["sha256"]:
        was, now = (
            f"{run['corpus']['tokens']:,} tokens in {run['corpus']['documents']:,} documents of "
            f"{', '.join(run['settings']['data'][:3]) or 'the default text'}"
            for run in (old, new)
        )
        refused.append(
            f"the corpus was {was} and is now {now if now != was else 'as long, with other tokens'}"
        )
    rows = _changes(old["settings"], new["settings"], _DECIDE_THE_ROWS)
    if refused := refused + [f"{flag(name)} {change}" for name, change in rows.items()]:
        raise UsageError(
            f"{folder} holds another run: {'; '.join(refused[:4])}. Put that back, or give another --out."
        )
    changed = _changes(old["settings"], new["settings"], _CHANGE_THE_LOSSES)
    return renamed + [f"{flag(name)} {change}" for name, change in changed.items()]
