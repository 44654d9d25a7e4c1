"""The rows of a run as a table, a JSON file and a chart."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from benchmarks.harness import Row


def share_of_ceiling(row: Row, machine: dict[str, Any]) -> float | None:
    """The least time that the row's work could take on this GPU, over the time that it took."""
    work = {"flops_per_second": row.flops, "bytes_per_second": row.bytes_moved}
    floors = [amount / machine[rate] for rate, amount in work.items() if amount and rate in machine]
    return max(floors) / (row.ours / 1e3) if floors else None


def publish(machine: dict[str, Any], by_topic: dict[str, list[dict[str, Any]]], folder: Path) -> None:
    rows = [(topic, Row(**fields)) for topic, found in by_topic.items() for fields in found]
    if not rows:
        return
    Console(markup=False, width=None if Console().is_terminal else 200).print(_table(machine, rows))
    records = [
        {"topic": topic, **dataclasses.asdict(row), "ratio": row.ratio, "met": row.met}
        | {"share_of_ceiling": share_of_ceiling(row, machine)}
        for topic, row in rows
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps({"machine": machine, "rows": records}, indent=1) + "\n")
    _chart([row for _, row in rows], machine["gpu"], folder / "results.png")
    print(f"Wrote results.json and results.png in {folder}.")


def _table(machine: dict[str, Any], rows: list[tuple[str, Row]]) -> Table:
    title = f"{machine['gpu']}, jax {machine['jax']}"
    if "flops_per_second" in machine:
        title += f": ceilings {machine['flops_per_second'] / 1e12:.0f} TFLOP/s in bf16"
        title += f" and {machine['bytes_per_second'] / 1e12:.2f} TB/s"
    table = Table("", "ours", "peer", "ratio", "target", "of ceiling", "note", title=title)
    for _, row in rows:
        share = share_of_ceiling(row, machine)
        target = f"{'≤' if row.at_most else '≥'} {row.target}: {'met' if row.met else 'SHORT'}"
        table.add_row(
            row.name,
            f"{row.ours:.4g} {row.unit}",
            f"{row.peer:.4g}, {row.peer_name}",
            f"{row.ratio:.3g}×",
            "" if row.target is None else target,
            "" if share is None else f"{share:.0%}",
            row.note,
        )
    return table


def _chart(rows: list[Row], device_kind: str, path: Path) -> None:
    from matplotlib.figure import Figure

    def gain(row: Row, ratio: float) -> float:
        return 1 / ratio if row.at_most else ratio

    figure = Figure(figsize=(11, 1.2 + 0.28 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    gains = [gain(row, row.ratio) for row in rows]
    colours = ["tab:orange" if row.met is False else "tab:blue" for row in rows]
    bars = axes.barh(places, [value - 1 for value in gains], left=1, color=colours)
    axes.bar_label(bars, [f" {value:.3g}× " for value in gains], fontsize=8)
    for place, row in enumerate(rows):
        if row.target is not None:
            axes.plot(gain(row, row.target), place, "k|", markersize=12)
    axes.set_yticks(places, [f"{row.name} / {row.peer_name}" for row in rows], fontsize=8)
    axes.set(xscale="log", xlim=(min(*gains, 1) / 1.5, max(*gains, 1) * 1.5), ylim=(len(rows) - 0.4, -0.6))
    axes.set(xlabel="times better than the peer; a tick marks the target", title=device_kind)
    figure.savefig(path, dpi=130)
