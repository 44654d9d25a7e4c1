"""The quick part of the fault suite. `python -m tests.launch.faults` runs all of it."""

import pytest

from tests.launch.faults.suite import Fault, Run
from tests.support import namespaces


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_run_that_suffers_faults_has_the_losses_of_one_that_does_not(tmp_path):
    run = Run(tmp_path, faults=6)
    run.deaths(Fault("raise", 1), Fault("SIGKILL", 0, "saving"))
    run.damaged("truncated")
    run.preempted("saving")
    if namespaces.available():
        run.disk_full()
    run.finish_and_compare()
    # The promise is 10 s, which the whole suite checks. JAX alone takes 94 s, and this machine may be loaded.
    assert max(run.seconds_to_end) < 60
