"""A run that is asked to stop saves its step, also when its terminal has gone."""

import contextlib
import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.support.processes import PATIENCE, Program, clean_environment, wait_for, write_script
from tests.support.runs import rows, write_small_model, write_sums

# The trainer's console and watch for signals around a loop that needs no JAX.
LOOP = """
    import logging, pathlib
    from shunter.launch import console
    from shunter.launch.train.preemption import Preemption
    console._SECONDS_BETWEEN_FRAMES = 0
    out = console.Console()
    with Preemption() as preemption, out.bar("training", 10) as show:
        preemption.defer()
        while not (preemption.signal or os.path.exists("finish")):
            show(1)
            out.say("a step")
            logging.warning("a warning")
            with open("steps", "a") as steps:
                steps.write(".")
            time.sleep(0.05)
        out.say("saving")
        pathlib.Path("saved").touch()
    out.say("stopped")
    sys.exit(preemption.signal and 128 + preemption.signal)
"""
LAUNCH = ("-m", "shunter", "launch")


class Terminal:
    """A command that leads a session on a terminal. Closing that sends SIGHUP, and fails later writes."""

    def __init__(self, folder, *command):
        self._screen, terminal = pty.openpty()
        os.set_blocking(self._screen, False)
        self.process = subprocess.Popen(
            # The tests themselves may run under nohup.
            ["env", "--default-signal=HUP", "setsid", "--ctty", *map(str, command)],
            cwd=folder,
            env=clean_environment(TERM="xterm", SHUNTER_CACHE_DIR=str(folder / "cache")),
            stdin=terminal,
            stdout=terminal,
            stderr=terminal,
        )
        os.close(terminal)

    def close_when(self, condition):
        def reached():
            with contextlib.suppress(OSError):
                os.read(self._screen, 2**16)
            assert self.process.poll() is None
            return condition()

        wait_for(reached, "the moment to close the terminal")
        os.close(self._screen)

    def wait(self):
        try:
            return self.process.wait(PATIENCE)
        finally:
            self.process.kill()


def stepping(folder):
    return lambda: (folder / "steps").exists()


@pytest.mark.parametrize(("starter", "status"), [((), 129), (LAUNCH, 143)], ids=["alone", "launched"])
def test_a_closed_terminal_asks_for_a_save(tmp_path, starter, status):
    terminal = Terminal(tmp_path, sys.executable, *starter, write_script(tmp_path, LOOP))
    terminal.close_when(stepping(tmp_path))
    assert terminal.wait() == status
    assert (tmp_path / "saved").exists()


@pytest.mark.parametrize("starter", [(), LAUNCH], ids=["alone", "launched"])
@pytest.mark.parametrize(
    "nohup", [["nohup"], ["sh", "-c", 'trap "" HUP; exec "$@"', "sh"]], ids=["nohup", "trap"]
)
def test_a_run_that_ignores_sighup_outlives_its_terminal(tmp_path, nohup, starter):
    terminal = Terminal(tmp_path, *nohup, sys.executable, *starter, write_script(tmp_path, LOOP))
    terminal.close_when(stepping(tmp_path))
    steps = (tmp_path / "steps").stat().st_size
    wait_for(lambda: (tmp_path / "steps").stat().st_size > steps + 5 or terminal.process.poll(), "more steps")
    (tmp_path / "finish").touch()
    assert terminal.wait() == 0


@pytest.mark.slow
def test_train_saves_when_its_terminal_closes(tmp_path):
    flags = ["--model", write_small_model(tmp_path / "model"), "--data", write_sums(tmp_path / "sums.jsonl")]
    flags += ["--steps", 10**6, "--save-every", 10**6, "--batch", 2, "--seq", 16, "--out", "run"]
    terminal = Terminal(tmp_path, sys.executable, "-m", "shunter", "train", *flags)
    metrics = tmp_path / "run/metrics.jsonl"
    terminal.close_when(lambda: metrics.exists() and metrics.stat().st_size)
    assert terminal.wait() == 128 + signal.SIGHUP
    assert (tmp_path / f"run/checkpoints/{len(rows(tmp_path / 'run')):08}").is_dir()


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU])
@pytest.mark.parametrize("starter", [(), LAUNCH], ids=["alone", "launched"])
def test_a_schedulers_warning_asks_for_a_save(tmp_path, starter, number):
    program = Program(tmp_path, [sys.executable, *starter, write_script(tmp_path, LOOP)])
    program.wait_for_output("a step")
    program.process.send_signal(number)
    assert program.wait() == 128 + (signal.SIGTERM if starter else number)
    assert (tmp_path / "saved").exists()
