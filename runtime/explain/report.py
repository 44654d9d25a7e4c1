"""What `shunter.explain` returns."""

import dataclasses
import html
import importlib.resources
import io
import json
import os
import shutil
from pathlib import Path
from typing import Any

from shunter.runtime import records
from shunter.runtime.explain import rows, tables
from shunter.runtime.placement.status import PlacementStatus


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Prints as tables. Sizes are for one device."""

    name: str
    device: str
    devices: int
    mesh: dict[str, int]
    warnings: list[rows.Finding]
    fusions: list[records.Fusion]
    kernels: list[rows.Kernel]
    regions: list[PlacementStatus]
    callbacks: list[rows.Callback]
    collectives: list[rows.Collective]
    memory: rows.Memory
    schedule: list[rows.Span]

    def summary(self) -> str:
        """One line that says which backends serve each op."""
        served: dict[str, dict[str, None]] = {}
        for kernel in self.kernels:
            served.setdefault(kernel.op, {})[kernel.implementation] = None
        return ", ".join(f"{op}={'+'.join(names)}" for op, names in sorted(served.items())) or "none"

    def to_dict(self) -> dict[str, Any]:
        """The report as plain lists and dicts, ready for JSON."""
        return json.loads(json.dumps(dataclasses.asdict(self)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a web page, as one file that needs no network."""
        Path(path).write_text(self._page(), encoding="utf-8")

    def _page(self) -> str:
        """One web page, with no script and nothing to fetch."""
        import jinja2

        source = importlib.resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
        environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
        environment.filters["readable"] = rows.readable
        memory = self.memory
        lanes: dict[str, list[rows.Span]] = {"device": [], "host": []}
        for span in self.schedule:
            lanes.setdefault(span.lane, []).append(span)
        order = ("device", "stream", "sparsecore", "collectives", "transfers", "host")
        return environment.from_string(source).render(
            report=self,
            all_clear=tables.all_clear(self),
            hardware=tables.hardware(self),
            sections=[section for section in tables.sections(self) if not section.title.startswith("Memory")],
            lanes=sorted(lanes.items(), key=lambda lane: (order.index(lane[0].partition(":")[0]), lane[0])),
            length=max((span.end for span in self.schedule), default=1),
            parts={
                "arguments": memory.argument_bytes,
                "results": memory.result_bytes - memory.donated_bytes,
                "temporaries": memory.temporary_bytes,
            },
            scale=max(memory.device_bytes, memory.host_bytes, 1),
        )

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and the notebook's apart.
        return (
            f'<iframe sandbox title="shunter.explain" srcdoc="{html.escape(self._page())}" '
            'style="width:100%;height:48rem;border:0;resize:vertical"></iframe>'
        )

    def __repr__(self) -> str:
        from rich import box
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        text = io.StringIO()
        width = max(shutil.get_terminal_size((120, 0)).columns, 80)
        console = Console(file=text, width=width, color_system=None, force_jupyter=False)
        console.print(Text(f"{self.name} on {tables.hardware(self)}\n"))
        for finding in self.warnings:
            console.print(Text(f"! {finding.problem}\n  Fix: {finding.fix}"), soft_wrap=True)
        console.print("" if self.warnings else Text(f"{tables.all_clear(self)}\n"), soft_wrap=True)
        for section in tables.sections(self):
            table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
            for column in section.columns:
                table.add_column(column, overflow="fold")
            for row in section.rows:
                table.add_row(*map(Text, row))
            console.print(section.title, table, "", sep="\n")
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).rstrip()
