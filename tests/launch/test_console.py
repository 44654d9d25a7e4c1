import os
import pty
import subprocess
import sys

from tests.support.processes import PATIENCE

SCRIPT = """
import sys
from shunter.launch import console
console._SECONDS_BETWEEN_FRAMES = console._SECONDS_BETWEEN_LINES = 0
with console.Console().bar("training", 4) as show:
    show(1, "loss 2.5")
    console.Console().say("a [bold]name[/x] \\udce9")
print("finished", file=sys.__stderr__)
"""


def run(stdout):
    command, environment = [sys.executable, "-c", SCRIPT], os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    ended = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, env=environment, timeout=PATIENCE)
    assert (ended.returncode, ended.stderr) == (0, b"finished\n")
    return ended.stdout


def test_a_log_gets_plain_lines():
    assert run(subprocess.PIPE) == b"training:  25%  loss 2.5\na [bold]name[/x] \\udce9\n"


def test_a_terminal_gets_a_bar_and_names_stay_text():
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as screen, open(terminal, "wb") as terminal:
        run(terminal)
        terminal.write(b"the end")
        terminal.flush()
        shown = b""
        while not shown.endswith(b"the end"):
            shown += screen.read(4096)
    for part in (b"\x1b[", b"25%", b"loss 2.5", b"a [bold]name[/x]"):
        assert part in shown


def test_the_run_goes_on_when_its_reader_has_left():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        run(pipe)
