"""`./run bench [TOPIC...]`: runs each topic in a process of its own, then prints, saves and charts the rows.

A topic is a module of this folder with `run()`, which yields `harness.Row`s. It needs a GPU unless it lists
other `PLATFORMS`.
"""

import argparse
import ast
import dataclasses
import importlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).parent
_CEILINGS = "ceilings"


def topics() -> dict[str, str]:
    """Each topic's name and summary, read without importing it."""
    trees = {path.stem: ast.parse(path.read_text("utf-8")) for path in sorted(_FOLDER.glob("[a-z]*.py"))}
    return {
        name: (ast.get_docstring(tree) or "").partition("\n")[0]
        for name, tree in trees.items()
        if name != _CEILINGS and any(isinstance(n, ast.FunctionDef) and n.name == "run" for n in tree.body)
    }


def _measure(topic: str, lines: Path) -> None:
    """In the topic's own process. Rows are written as they come, so that a later failure loses none."""
    module = importlib.import_module(f"benchmarks.{topic}")
    wanted = getattr(module, "PLATFORMS", ("gpu",))
    # Asked in another process, so that a topic can still configure JAX, or leave the GPU to its children.
    if (found := json.loads(lines.with_name(_CEILINGS).read_text())["platform"]) not in wanted:
        print(f"{topic}: skipped. It needs a {' or '.join(wanted).upper()}, and JAX found a {found.upper()}.")
        return
    for row in module.run():
        print(f"{topic}: {row.name}: {row.ratio:.3g}×", flush=True)
        with lines.open("a") as file:
            print(json.dumps(dataclasses.asdict(row)), file=file)


def _run_all(names: list[str]) -> tuple[dict[str, Any], dict[str, list[dict[str, Any]]], list[str]]:
    rows, failed = {}, []
    with tempfile.TemporaryDirectory() as scratch:
        machine = Path(scratch, _CEILINGS)
        subprocess.run([sys.executable, "-m", f"benchmarks.{_CEILINGS}", machine], check=True)
        for name in names:
            lines = Path(scratch, f"{name}.jsonl")
            lines.touch()
            start = time.monotonic()
            if subprocess.run([sys.executable, "-m", "benchmarks", name, "--child", lines]).returncode:
                failed.append(name)
            print(f"{name}: took {time.monotonic() - start:.0f} s", flush=True)
            rows[name] = [json.loads(line) for line in lines.read_text().splitlines()]
        return json.loads(machine.read_text()), rows, failed


def main() -> None:
    known = topics()
    parser = argparse.ArgumentParser(
        prog="./run bench",
        epilog="topics:\n" + "\n".join(f"  {name:14}{summary}" for name, summary in known.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("topics", nargs="*", metavar="TOPIC", help="by default, all of them")
    parser.add_argument("--out", type=Path, default=Path("bench-results"), help="for the JSON and the chart")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.topics if name not in known]:
        parser.error(f"there is no topic {unknown[0]!r}. Choose from: {', '.join(known)}")
    if arguments.child:
        return _measure(arguments.topics[0], arguments.child)

    machine, rows, failed = _run_all(arguments.topics or list(known))
    from benchmarks import report

    report.publish(machine, rows, arguments.out)
    if failed:
        sys.exit(f"These topics failed: {', '.join(failed)}. Their errors are above.")


if __name__ == "__main__":
    main()
