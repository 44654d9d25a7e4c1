"""`shunter doctor`, on this machine and on stand-ins for a driver."""

import functools
import os
import shutil
import sys
import textwrap
from pathlib import Path

import jax.numpy as jnp
import pytest

import shunter
from shunter.launch.doctor import findings, gpus, installation, trials
from shunter.runtime.private_api import patches
from tests.support.processes import Program

# Two older GPUs that cannot reach each other, on a host that will not pin memory.
DRIVER = """
import enum, os, time, types
Status = enum.IntEnum("Status", ["CUDA_ERROR_OUT_OF_MEMORY", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"])
CUdevice_attribute = types.SimpleNamespace(
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR=8, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR=0
)
cuDriverGetVersion = lambda: (0, 12040)
cuInit = cuCtxSetCurrent = lambda _: (0,)
cuDeviceGetCount = lambda: (0, 2)
cuDeviceGet = cuDevicePrimaryCtxRetain = lambda gpu: (0, gpu)
cuDeviceGetAttribute = lambda value, gpu: (0, value)
cuDeviceGetName = lambda size, gpu: (0, b"A100\\0   ")
cuDeviceTotalMem = lambda gpu: (0, 40 * 2**30)
cuDeviceCanAccessPeer = lambda one, other: (0, 0)
cuMemFreeHost = None
cuMemHostAlloc = lambda size, flags: (Status.CUDA_ERROR_OUT_OF_MEMORY, None)
"""


@pytest.fixture
def with_driver(tmp_path, monkeypatch):
    def check(changes=""):
        (tmp_path / "cuda/bindings").mkdir(parents=True)
        (tmp_path / "cuda/__init__.py").touch()
        (tmp_path / "cuda/bindings/driver.py").write_text(DRIVER + textwrap.dedent(changes))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        return {f.topic: f for f in findings.apart("gpus:check", topic="driver", fix=gpus.REINSTALL)}

    return check


def test_gpus_links_and_pinned_memory(with_driver):
    found = with_driver()
    assert found["driver"].text == "for CUDA 12.4"
    assert "driver 580" in found["driver"].fix
    assert found["GPU 1"].text == "A100, 40.0 GiB, capability 8.0"
    assert found["peer access"].text == "none between GPUs 0-1"
    assert [topic for topic, finding in found.items() if finding.problem] == ["pinned memory"]


@pytest.mark.parametrize(
    ("fault", "text", "fix"),
    [
        ("(Status.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,)", "DRIVER_MISMATCH", "kernel module differ"),
        ("os.kill(os.getpid(), 11)", "crashed (Segmentation fault", "Install the NVIDIA driver"),
        ("{}['planted']", "KeyError: 'planted'", "Install the NVIDIA driver"),
        ("time.sleep(1000)", "hung for 2 s", "Install the NVIDIA driver"),
    ],
)
def test_broken_driver(with_driver, monkeypatch, fault, text, fix):
    if "sleep" in fault:
        monkeypatch.setattr(findings, "_SILENCE_SECONDS", 2)
    driver = with_driver(f"cuInit = lambda _: {fault}")["driver"]
    assert driver.problem
    assert text in driver.text
    assert fix in driver.fix


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="needs a machine with no NVIDIA driver")
def test_gpu_with_no_driver(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "_PCI_DEVICES", tmp_path)
    assert [finding.problem for finding in gpus.check()] == [False]
    (tmp_path / "0000:1b:00.0").mkdir()
    (tmp_path / "0000:1b:00.0/vendor").write_text("0x10de\n")
    (tmp_path / "0000:1b:00.0/class").write_text("0x030200\n")
    assert [finding.problem for finding in gpus.check()] == [True]


def test_plugin_of_another_version(tmp_path, monkeypatch):
    (tmp_path / "jax_cuda13_plugin-0.1.dist-info").mkdir()
    (tmp_path / "jax_cuda13_plugin-0.1.dist-info/METADATA").write_text(
        "Name: jax_cuda13_plugin\nVersion: 0.1\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    (problem,) = [finding for finding in installation.versions() if finding.problem]
    assert "pip install jax-cuda13-plugin==" in problem.fix


def test_backend_that_is_wrong_or_fails_is_a_problem(monkeypatch):
    def op(x, implementation, change):
        return x if implementation == "xla" else change(x)

    changes = {"right": jnp.copy, "halved": lambda x: x / 2, "nan": lambda x: x * jnp.nan, "raises": jnp.dot}
    planted = {name: (functools.partial(op, change=change), [(4,)]) for name, change in changes.items()}
    monkeypatch.setattr(trials, "_TRIALS", planted)
    *problems, summary = trials.backend("mine", "the fix")
    assert [(f.text.split()[0], f.problem) for f in problems] == [(name, True) for name in list(changes)[1:]]
    assert summary.text == "right values and gradients for right"


def test_patch_that_has_no_effect_or_fails_is_a_problem(monkeypatch):
    checks = {"good": lambda: True, "idle": lambda: False, "broken": lambda: {}["planted"]}
    table = [patches.Patch(name, "it would rain", list, works) for name, works in checks.items()]
    monkeypatch.setattr(patches, "TABLE", table)
    monkeypatch.setattr(patches.installing, "installed", {})
    assert [(f.text, f.problem) for f in trials.self_checks("the fix")] == [
        ("without it, it would rain", False),
        ("it has no effect", True),
        ("KeyError: 'planted'", True),
    ]


def test_jax_that_cannot_start_is_reported(tmp_path):
    doctor = Program(tmp_path, [sys.executable, "-m", "shunter", "doctor"], JAX_PLATFORMS="absent")
    assert doctor.wait() == 1
    assert "FAIL  devices" in doctor.out
    assert "Traceback" not in doctor.out + doctor.err


def healthy(folder):
    out = Program(folder, [sys.executable, "-m", "shunter", "doctor"]).succeeds().out
    assert out.endswith("No problems found.\n")
    assert all(f"ok    {patch.name}" in out for patch in patches.TABLE)
    return {line.split()[1]: line for line in out.splitlines() if "right values and gradients" in line}


@pytest.mark.slow
def test_on_the_cpu(tmp_path):
    assert all(trial in line for line in [healthy(tmp_path)["xla"]] for trial in trials._TRIALS)


@pytest.mark.gpu
def test_on_hopper(tmp_path):
    assert set(healthy(tmp_path)) == {"xla", "cudnn", "mosaic_gpu", "cutlass"}


def test_sources_with_no_native_library_say_what_to_do(tmp_path):
    (tmp_path / "shunter").mkdir()
    shutil.copy(shunter.__file__, tmp_path / "shunter")
    (tmp_path / "shunter/runtime").symlink_to(Path(shunter.__file__).with_name("runtime"))
    program = Program(tmp_path, [sys.executable, "-S", "-c", "from shunter import _native"])
    assert program.wait() == 1
    assert "has no native library" in program.err
