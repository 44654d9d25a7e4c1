"""A report as one web page, with no script and nothing to fetch."""

import importlib.resources
from typing import TYPE_CHECKING

from shunter.runtime.explain import tables
from shunter.runtime.explain.rows import Span, readable

if TYPE_CHECKING:
    from shunter.runtime.explain.report import Report


def render(report: "Report") -> str:
    import jinja2

    source = importlib.resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["readable"] = readable
    memory = report.memory
    lanes: dict[str, list[Span]] = {"device": [], "host": []}
    for span in report.schedule:
        lanes.setdefault(span.lane, []).append(span)
    order = ("device", "stream", "sparsecore", "collectives", "transfers", "host")
    return environment.from_string(source).render(
        report=report,
        all_clear=tables.all_clear(report),
        hardware=tables.hardware(report),
        sections=[section for section in tables.sections(report) if not section.title.startswith("Memory")],
        lanes=sorted(lanes.items(), key=lambda lane: (order.index(lane[0].partition(":")[0]), lane[0])),
        length=max((span.end for span in report.schedule), default=1),
        parts={
            "arguments": memory.argument_bytes,
            "results": memory.result_bytes - memory.donated_bytes,
            "temporaries": memory.temporary_bytes,
        },
        scale=max(memory.device_bytes, memory.host_bytes, 1),
    )
