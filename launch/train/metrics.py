"""metrics.jsonl and the TensorBoard events."""

import contextlib
import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from shunter.runtime import storage


class MetricsFiles:
    """Appends a row for each step. Rows after `resumed_step`, which will be run again, are dropped first."""

    def __init__(self, folder: Path, resumed_step: int) -> None:
        _cut_back(folder / "metrics.jsonl", resumed_step)
        self._rows = (folder / "metrics.jsonl").open("a")
        (folder / "tensorboard").mkdir(exist_ok=True)
        # TensorBoard reads the files in the order of their names.
        self._event_file = (folder / "tensorboard" / f"events.out.tfevents.{time.time():.6f}").open("wb")
        self._events = RecordWriter(self._event_file)
        self._event(file_version="brain.Event:2")
        # A start makes TensorBoard forget what it has from that step on.
        self._event(
            step=resumed_step + 1, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        )

    def write(self, row: dict[str, Any]) -> None:
        # JSON has no NaN.
        finite = {name: value if math.isfinite(value) else None for name, value in row.items()}
        self._rows.write(json.dumps(finite) + "\n")
        self._rows.flush()
        values = [
            summary_pb2.Summary.Value(tag=name, simple_value=row[name]) for name in row if name != "step"
        ]
        self._event(step=row["step"], summary=summary_pb2.Summary(value=values))

    def sync(self) -> None:
        """Comes before each checkpoint, so that none outlives the rows of its steps."""
        storage.sync(self._rows)

    def close(self) -> None:
        for file in (self._rows, self._event_file):
            with contextlib.suppress(OSError):  # The write that failed has raised already.
                file.close()

    def _event(self, **fields: Any) -> None:
        self._events.write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()


def rows_of(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each row, with the place in the file where it ends."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            # A crash can leave half a line, or zeros, at the end.
            with contextlib.suppress(ValueError, KeyError, TypeError):
                if line.endswith(b"\n") and (row := json.loads(line))["step"] > 0:
                    yield row, file.tell()


def _cut_back(path: Path, step: int) -> None:
    if path.exists():
        os.truncate(path, max((end for row, end in rows_of(path) if row["step"] <= step), default=0))
