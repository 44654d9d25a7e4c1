"""Runs one job under two launchers, in two network namespaces that it makes. Needs no root.

python -m tests.launch.clusters.two_nodes -n 2 $PWD/examples/loop_nnx.py --tensor 2
"""

import sys
import tempfile
from pathlib import Path

from tests.support import namespaces
from tests.support.processes import launch_node


def run(folder, *arguments):
    """Returns the two launchers, ended."""
    with namespaces.two_nodes() as nodes:
        launchers = [
            launch_node(folder, number, namespaces.COORDINATOR, *arguments, prefix=node.prefix)
            for number, node in enumerate(nodes)
        ]
        for launcher in launchers:
            launcher.wait()
    return launchers


if __name__ == "__main__":
    if not namespaces.available():
        sys.exit(f"This {namespaces.NEEDS}.")
    with tempfile.TemporaryDirectory() as scratch:
        launchers = run(Path(scratch), *sys.argv[1:])
        for launcher in launchers:
            print(launcher.out + launcher.err, end="")
    sys.exit(max(launcher.wait() for launcher in launchers))
