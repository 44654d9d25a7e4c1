"""`shunter train`, with a fault planted in one rank. Its first argument has one plant for each restart."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import shunter
from shunter.launch.cli import main as cli

launcher = os.getppid()
sigterm_came = threading.Event()


def planted_fault(deed):
    Path("struck").write_text(str(time.time()))
    match deed:
        case "raise":
            raise RuntimeError("planted")
        case "segfault":
            ctypes.string_at(0)
        case "SIGKILL" | "SIGSTOP":
            os.kill(os.getpid(), signal.Signals[deed])
        case "kill the launcher":
            os.kill(launcher, signal.SIGKILL)
        case "preempt":
            os.kill(launcher, signal.SIGTERM)
        case command:
            subprocess.run(command, check=True)
    # Held here until the effect comes, so that it comes at this moment however loaded the machine is.
    while not sigterm_came.wait(0.05):
        pass


def plant(deed, moment, steps):
    """Strikes while compiling; or after `steps` steps, at once or in the next save."""
    seen, once = set(), threading.Lock()

    def strike():
        if once.acquire(blocking=False):
            planted_fault(deed)

    def progress(step):
        report(step)
        if not seen:
            signal.signal(signal.SIGTERM, lambda *_: sigterm_came.set())
        seen.add(step)
        if moment == "stepping" and len(seen) >= steps:
            strike()

    def on_event(event, arguments):
        if moment == "compiling" and event == "open" and "jit_train_step" in str(arguments[0]):
            strike()  # In the compile cache, which is the one part of compiling that Python sees.
        # By now this rank's arrays are on the disk, and the checkpoint is not committed.
        if (
            moment == "saving"
            and event == "open"
            and len(seen) >= steps
            and ".partial/files" in str(arguments[0])
        ):
            strike()

    report, shunter.progress = shunter.progress, progress
    sys.addaudithook(on_event)


# As under a quota, which shows only when a write fails.
roomy = shutil.disk_usage(".")
shutil.disk_usage = lambda _: roomy
plants, restart = json.loads(sys.argv[1]), int(os.environ["SHUNTER_RESTART"])
if restart < len(plants) and plants[restart].pop("rank") == int(os.environ["SHUNTER_RANK"]):
    plant(**plants[restart])
cli.main(sys.argv[2:])
