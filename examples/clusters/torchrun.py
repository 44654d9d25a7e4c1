"""torchrun, with the same arguments, but ranks that are asked to stop get as long as they need to save.

    python examples/clusters/torchrun.py --nproc-per-node 8 -m shunter train --out runs/first

torchrun itself passes SIGTERM on and kills the ranks 30 s later. Here it does that only for SIGQUIT, Ctrl-\\.
"""

import contextlib
import signal
import sys

import psutil
from torch.distributed import run
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError


def ask_the_ranks_to_stop(number, _):
    if not (ranks := psutil.Process().children()):
        sys.exit(128 + number)
    for rank in ranks:
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.terminate()


for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
    if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
        signal.signal(number, ask_the_ranks_to_stop)
try:
    run.main(["--signals-to-handle=SIGQUIT", *sys.argv[1:]])
except ChildFailedError as error:
    if error.get_first_failure()[1].exitcode != 128 + signal.SIGTERM:
        raise
    sys.exit(128 + signal.SIGTERM)
