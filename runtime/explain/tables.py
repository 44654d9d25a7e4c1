"""A report's tables, for the terminal and the page. Rows that differ only in a layer's number are one."""

import collections
import dataclasses
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from shunter.runtime.explain import rows
from shunter.runtime.explain.rows import readable

if TYPE_CHECKING:
    from shunter.runtime.explain.report import Report

type Row = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    columns: Row
    rows: Sequence[Row]


def hardware(report: "Report") -> str:
    mesh = ", ".join(f"{axis}={size}" for axis, size in report.mesh.items())
    return f"{report.devices} × {report.device}" + (f" ({mesh})" if mesh else "")


def all_clear(report: "Report") -> str:
    """What a report with no warning opens with."""
    if any(kernel.is_ours for kernel in report.kernels):
        return "Nothing needs attention."
    if report.device == "cpu" and any(kernel.rejected for kernel in report.kernels):
        return "Nothing needs attention on a CPU, which runs no kernel of ours. Pass target= to see a GPU's."
    return "No kernel of ours runs in this program. There is no other finding."


def sections(report: "Report") -> list[Section]:
    regions = [(r.name, r.where, "yes" if r.honoured else "no", r.reason) for r in report.regions]
    callbacks = [
        (c.kind, c.function, str(c.count), readable(c.bytes_to_host), readable(c.bytes_to_device), c.note)
        for c in report.callbacks
    ]
    fusions = [
        (row.op, row.source, str(count), "yes" if row.fused else "no", row.reason)
        for row, count in collections.Counter(report.fusions).items()
    ]
    found = [
        Section("Fusions", ("op", "where", "sites", "fused", "why"), fusions),
        Section("Kernels", ("op", "where", "calls", "backend", "shard", "why"), list(_kernels(report))),
        Section("Regions", ("name", "where", "honoured", "why"), regions),
        Section("Callbacks", ("kind", "function", "runs", "to host", "to device", "note"), callbacks),
        Section(
            "Collectives", ("kind", "over", "array", "runs", "in all", "where"), list(_collectives(report))
        ),
        Section("Memory of each device", ("what", "size"), _memory(report.memory)),
    ]
    return [section for section in found if section.rows]


def _kernels(report: "Report") -> Iterator[Row]:
    groups = collections.defaultdict(list)
    for k in report.kernels:
        why = [
            k.reason,
            *(f"{name}: {lost}" for name, lost in k.rejected.items() if _worth_a_line(lost, k.reason)),
            *([textwrap.shorten(f"tiling {k.tiling}", 60, placeholder=" …")] if k.tiling else []),
            *(f"{what}: {'confirmed' if there else 'MISSING'}" for what, there in k.confirmed.items()),
            *k.gathered,
            *k.notes,
        ]
        shapes = dict.fromkeys(shape for shape in k.shard_shapes if shape != "None")
        shards = "\n".join(shapes).replace("float", "f")
        backend = k.implementation + " (fallback)" * k.fallback
        where = _any_layer(k.module) or k.source
        groups[k.op, where, backend, shards, "\n".join(why)].append(k)
    for (op, where, *rest), same in groups.items():
        yield (op, same[0].module or where if len(same) == 1 else where, str(len(same)), *rest)


def _worth_a_line(lost: str, reason: str) -> bool:
    return lost not in reason and not lost.startswith("runs on ")


def _any_layer(path: str) -> str:
    return re.sub(r"(?<=[/_])\d+(?=/|$)", "*", path)


def _collectives(report: "Report") -> Iterator[Row]:
    groups = collections.defaultdict(list)
    for c in report.collectives:
        groups[
            c.kind + f" of {c.moves}" * bool(c.moves), ", ".join(c.axes), c.shape, _any_layer(c.source)
        ].append(c)
    for (*key, source), same in sorted(groups.items(), key=lambda item: -sum(c.bytes for c in item[1])):
        runs = str(sum(c.count for c in same)) + ("" if all(c.exact for c in same) else " (varies)")
        yield (*key, runs, readable(sum(c.bytes for c in same)), source)


def _memory(memory: rows.Memory) -> list[Row]:
    limit = f" of {readable(memory.limit_bytes)}" if memory.limit_bytes else ""
    return [
        ("arguments", readable(memory.argument_bytes)),
        ("results, less donated arguments", readable(memory.result_bytes - memory.donated_bytes)),
        ("temporaries", readable(memory.temporary_bytes)),
        ("on the device", readable(memory.device_bytes) + limit),
        ("on the host", readable(memory.host_bytes)),
    ]
