import dataclasses
import json

import pytest

from benchmarks import report
from benchmarks.__main__ import topics
from benchmarks.harness import Row

MACHINE = {"gpu": "a GPU", "jax": "0", "flops_per_second": 1e12, "bytes_per_second": 1e9}


def test_topics_are_the_modules_with_rows():
    assert {"attention", "step"} <= topics().keys()
    assert not {"harness", "report", "ceilings"} & topics().keys()


@pytest.mark.slow
def test_rows_are_judged_saved_and_drawn(tmp_path, capsys):
    pytest.importorskip("matplotlib", reason="needs the bench extra")
    rows = [
        Row("quick", 2.0, 3.0, "peer", target=1.2, flops=1e9, bytes_moved=1e5),
        Row("large", 7.0, 10.0, "peer", "GiB", target=0.6, at_most=True),
    ]
    report.publish(MACHINE, {"topic": [dataclasses.asdict(row) for row in rows]}, tmp_path)
    saved = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [(row["ratio"], row["met"], row["share_of_ceiling"]) for row in saved] == [
        (1.5, True, 0.5),
        (0.7, False, None),
    ]
    assert capsys.readouterr().out.count("SHORT") == 1
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
