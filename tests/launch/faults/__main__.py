"""The whole fault suite, or kills at random moments: python -m tests.launch.faults [--kills 50]."""

import argparse
import functools
import shutil
import sys
import tempfile
from pathlib import Path

import jax

from tests.launch.faults.suite import Fault, Run
from tests.support import namespaces

LONGEST_END_SECONDS = 10
FAULTS = 18


def every_fault(run):
    run.preempted("saving")
    run.disk_full()
    run.preempted("compiling")
    run.damaged("truncated")
    run.preempted("stepping")
    run.launcher_killed()
    run.node_cut_off()
    for rank in (0, 1):
        run.deaths(Fault("SIGSTOP", rank), Fault("segfault", rank))
        run.deaths(Fault("raise", rank))
        run.deaths(Fault("SIGKILL", rank))
        run.deaths(Fault("SIGKILL", rank, "saving"))
    run.damaged("changed in one bit")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, help="this many SIGKILLs, in place of one fault of each kind")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not options.kills and not namespaces.available():
        sys.exit(f"The whole suite {namespaces.NEEDS}.")
    jax.config.update("jax_platforms", "cpu")
    folder = Path(tempfile.mkdtemp(prefix="shunter-faults-"))
    print(f"Working in {folder}, which is kept if a check fails.", flush=True)
    run = Run(folder, options.kills or FAULTS, options.seed, functools.partial(print, flush=True))
    if options.kills:
        run.killed_at_random(options.kills)
    else:
        every_fault(run)
    run.finish_and_compare()
    print(f"After a death, the job ended within {max(run.seconds_to_end):.1f} s.")
    assert max(run.seconds_to_end) <= LONGEST_END_SECONDS
    shutil.rmtree(folder)


main()
