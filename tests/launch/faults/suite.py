"""Faults in a real two-rank run of `shunter train`, which must end with the losses of an undisturbed one.

The faults strike one run in turn, so each start both recovers from one fault and suffers the next.
"""

import contextlib
import dataclasses
import json
import os
import random
import re
import shutil
import signal
import time
from pathlib import Path

import psutil

from tests.support import namespaces, runs
from tests.support.processes import is_alive, launch, launch_node, wait_for

VICTIM = Path(__file__).with_name("victim.py")
SAVE_EVERY = 4
STEPS_FOR_EACH_FAULT = 20  # More than any of them lets pass.
STALL_SECONDS = 20


@dataclasses.dataclass(frozen=True)
class Fault:
    deed: str | list[str]
    rank: int
    moment: str = "stepping"

    def __str__(self):
        return f"{self.deed} while {self.moment}, on rank {self.rank}"

    @property
    def diagnosis(self):
        """A pattern for what the launcher has to print last."""
        first = rf"Rank {self.rank} on \S+ failed first: it"
        return {
            "raise": f"{first} exited with status 1.*in planted_fault.*RuntimeError: planted",
            "SIGKILL": f"{first} was killed by SIGKILL",
            "segfault": f"{first} was killed by SIGSEGV.*in planted_fault",
            "SIGSTOP": f"The job stalled.* Rank {self.rank} is behind.*suspended.*in planted_fault",
        }[self.deed]


class Run:
    """One run folder, and the things that can befall it. Each method checks what its fault must print."""

    def __init__(self, folder, faults, seed=0, say=print):
        self._folder, self._out, self._say = folder, folder / "run", say
        self._steps = STEPS_FOR_EACH_FAULT * (faults + 1)
        self._random = random.Random(seed)
        self._starts = 0
        self._inputs = ("--model", runs.write_small_model(folder / "model"))
        self._inputs += ("--data", runs.write_sums(folder / "sums.jsonl"))
        self._expected = []  # What the next start has to print, of the fault before it.
        self.seconds_to_end = []  # From each death of a rank to the end of its launcher.

    def deaths(self, *faults):
        """Each fault but the last is followed by a restart, under one launcher."""
        stall = ("--stall", STALL_SECONDS) * any(fault.deed == "SIGSTOP" for fault in faults)
        launcher = self._launch(faults, "--restarts", len(faults) - 1, *stall)
        assert self._wait(launcher) != 0
        if faults[-1].deed != "SIGSTOP":
            self.seconds_to_end.append(time.time() - float((self._folder / "struck").read_text()))
        attempts = re.split(r"shunter: Restart \d+ of \d+\.\n", launcher.err)
        assert len(attempts) == len(faults), launcher.err
        for fault, output in zip(faults, attempts, strict=True):
            last = output[output.rindex("\nshunter: ") :]
            assert re.search(fault.diagnosis, last, re.DOTALL) and "[rank" not in last, output
            self._say(f"{fault}: {last.strip().splitlines()[0]}")
        if faults[-1].moment == "saving":
            assert list(self._out.glob("checkpoints/*.partial"))

    def launcher_killed(self):
        assert self._wait(self._launch([Fault("kill the launcher", 1)])) == -signal.SIGKILL
        self._say("the launcher killed: no rank is left")

    def preempted(self, moment):
        before = self._saved()
        launcher = self._launch([Fault("preempt", 0, moment)], "--restarts", 1)
        assert self._wait(launcher) == 128 + signal.SIGTERM, launcher.err
        assert launcher.err.endswith("shunter: The job stopped as asked.\n"), launcher.err
        if moment == "compiling":
            assert "stopped by SIGTERM before the first step" in launcher.err
            assert self._saved() == before
        else:
            assert self._saved()[-1] == len(self._losses(self._out))
            assert f"stopped by SIGTERM after step {self._saved()[-1]}, which is saved" in launcher.out
        self._say(f"SIGTERM while {moment}: stopped as asked, with the steps {self._saved()} saved")

    def damaged(self, how):
        """Spoils the largest file of the newest checkpoint. The next start has to notice."""
        *_, earlier, newest = self._saved()
        files = (path for path in self._out.glob(f"checkpoints/{newest:08}/**/*") if path.is_file())
        path = max(files, key=lambda path: path.stat().st_size)
        data = bytearray(path.read_bytes())
        place = self._random.randrange(len(data))
        data[place] ^= 1
        path.write_bytes(data[:place] if how == "truncated" else data)
        self._expected = [f"{newest:08} is damaged", f"kept as {newest:08}.damaged", f"from step {earlier}\n"]
        self._say(f"checkpoint {newest} {how} at byte {place} of a file")

    def disk_full(self):
        """Moves the checkpoints to a disk with room for half of another."""
        checkpoints, saved = self._out / "checkpoints", self._saved()
        for leftover in checkpoints.glob("*.partial"):
            shutil.rmtree(leftover)
        size = _size(checkpoints) + _size(checkpoints / f"{saved[-1]:08}") // 2
        with contextlib.closing(namespaces.Machine()) as machine:
            machine.run("mount", "-t", "tmpfs", "-o", f"size={size}", "small", checkpoints)
            shutil.copytree(checkpoints, machine.view(checkpoints), dirs_exist_ok=True)
            launcher = self._launch([], prefix=machine.prefix)
            assert self._wait(launcher) != 0
            shutil.copytree(machine.view(checkpoints), self._folder / "rescued")
        shutil.rmtree(checkpoints)
        (self._folder / "rescued").rename(checkpoints)
        last = launcher.err.splitlines()[-1]
        assert "No space left on device. Earlier checkpoints are whole" in last, launcher.err
        assert self._saved() == saved
        self._expected = [f"resuming from step {saved[-1]}\n"]
        self._say(f"a full disk: {last}")

    def node_cut_off(self):
        """Two nodes of one rank. Once the cable is back they restart together, and an exception ends them."""
        cable = [*namespaces.IP, "link", "set", namespaces.CABLE]
        ending = Fault("raise", 1)
        program = self._program([Fault([*cable, "down"], 1), ending])
        with namespaces.two_nodes() as nodes:
            launchers = [
                launch_node(
                    self._folder, number, namespaces.COORDINATOR, "--restarts", 1, *program,
                    prefix=node.prefix, **self._environment(),
                )
                for number, node in enumerate(nodes)
            ]  # fmt: skip
            for launcher, other in zip(launchers, (1, 0), strict=True):
                launcher.wait_for_output(f"Lost node {other} (rank {other}): nothing has come from it")
            nodes[1].run(*cable, "up")
            launchers[1].wait()
            self._wait(launchers[0])
        for launcher in launchers:
            assert re.search(f"Restart 1 of 1.*{ending.diagnosis}\n$", launcher.err, re.DOTALL), launcher.err
        self._say("a node cut off: each launcher named the other, and they restarted together")

    def killed_at_random(self, kills):
        """SIGKILL from outside, to a rank or the launcher, with nothing planted in the program."""
        launcher, starting_seconds = None, 0.0
        for kill in range(1, kills + 1):
            if launcher is None:
                launcher, restarts = self._launch(None, "--restarts", kills), 0
            began, firsts = time.monotonic(), launcher.out.count("first step after")
            pids = [launcher.rank_pid(0), launcher.rank_pid(1), launcher.process.pid]
            if starting_seconds and self._random.random() < 0.25:
                moment, deadline = "starting", began + self._random.uniform(0, starting_seconds)
                while time.monotonic() < deadline and launcher.out.count("first step after") == firsts:
                    time.sleep(0.01)
            else:
                launcher.wait_for_output("first step after", times=firsts + 1)
                starting_seconds, goal = time.monotonic() - began, self._rows() + self._random.randrange(12)
                wait_for(lambda: self._rows() >= goal, f"step {goal}")  # noqa: B023
                time.sleep(self._random.uniform(0, 0.1))
                moment = "saving" if list(self._out.glob("checkpoints/*.partial")) else "stepping"
            target = self._random.choices(range(3), weights=(2, 2, 1))[0]
            os.kill(pids[target], signal.SIGKILL)
            struck = time.monotonic()
            if target == 2:
                self._wait(launcher)
                launcher = None
            else:
                restarts += 1
                launcher.wait_for_output(f"shunter: Restart {restarts} of")
                assert re.findall(r"Rank (\d) on \S+ failed first", launcher.err)[-1] == str(target)
                assert not any(map(is_alive, pids[:2]))
            self.seconds_to_end.append(time.monotonic() - struck)
            whom = ("rank 0", "rank 1", "the launcher")[target]
            self._say(f"kill {kill}: {whom} while {moment}, at step {self._rows()}")
        if launcher is not None:
            launcher.process.kill()
            self._wait(launcher)

    def finish_and_compare(self):
        """Ends the run, and compares it with one that nothing disturbed."""
        saved = self._saved()[-1]
        launcher = self._launch(None, train=("--save-every", self._steps))
        assert self._wait(launcher) == 0, launcher.err
        assert "resuming from step" in launcher.out
        self._launch(None, train=("--save-every", 0, "--out", "undisturbed")).succeeds()
        losses = self._losses(self._out)
        assert [step for step, _ in losses] == list(range(1, self._steps + 1))
        assert losses == self._losses(self._folder / "undisturbed")
        self._say(f"resumed at step {saved}: all {self._steps} losses are bit-equal to an undisturbed run's")

    def _program(self, faults, train=()):
        options = ("--steps", self._steps, "--batch", 4, "--seq", 16, "--eval-every", 0, "--out", self._out)
        options = ("train", *self._inputs, *options, "--save-every", SAVE_EVERY, *train)
        if faults is None:
            return ("-m", "shunter", *options)
        # Past a second save, so that each start commits one.
        steps = [self._random.randint(2 * SAVE_EVERY + 1, 3 * SAVE_EVERY) for _ in faults]
        plants = [{**dataclasses.asdict(fault), "steps": n} for fault, n in zip(faults, steps, strict=True)]
        return (VICTIM, json.dumps(plants), *options)

    def _environment(self):
        cache = str(self._folder / "cache")
        return {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "SHUNTER_CACHE_DIR": cache}

    def _launch(self, faults, *options, train=(), prefix=()):
        self._starts += 1
        arguments = ("-n", 2, "--logs", "logs", *options, *self._program(faults, train))
        return launch(
            self._folder, *arguments, name=f"start{self._starts}", prefix=prefix, **self._environment()
        )

    def _wait(self, launcher):
        status = launcher.wait()
        wait_for(lambda: not self._processes(), "every rank to end", seconds=60)
        output = launcher.out + launcher.err
        if "before the first step" not in output:
            assert all(text in output for text in self._expected), (self._expected, output)
            assert self._expected or "is damaged" not in output, output
            self._expected = []
        return status

    def _processes(self):
        return [p for p in psutil.process_iter(["cmdline"]) if str(self._out) in (p.info["cmdline"] or ())]

    def _saved(self):
        return sorted(int(path.name) for path in self._out.glob("checkpoints/" + "[0-9]" * 8))

    def _rows(self):
        return (self._out / "metrics.jsonl").read_bytes().count(b"\n")

    @staticmethod
    def _losses(out):
        rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        return [(row["step"], row["loss"]) for row in rows]


def _size(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.glob("**/*") if path.is_file())
