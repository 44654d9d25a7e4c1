"""Test tiers. The quick and slow tiers run on eight CPU devices; `--gpu` runs the GPU's tests alone."""

import os
import runpy
import sys
from pathlib import Path

import pytest

STARTUP = Path(__file__).parent / "support" / "startup"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tier")
    parser.addoption("--gpu", action="store_true", help="run the tests that need a Hopper GPU, and no other")


def prepend(variable, value, separator=" "):
    if value not in (old := os.environ.get(variable, "")):
        os.environ[variable] = value + separator + old if old else value


def pytest_configure(config):
    if config.getoption("--gpu"):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        # Timing each new matmul would take far longer than the tests do.
        prepend("XLA_FLAGS", "--xla_gpu_autotune_level=0")
        return
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ.setdefault("CUTE_DSL_ARCH", "sm_90a")
    start_and_compile_quickly()

    import jax

    # A folder's conftest may have imported JAX already.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    # Set through the config and not the environment, so that child processes do not inherit it.
    jax.config.update("jax_num_cpu_devices", 8)


def start_and_compile_quickly():
    """For this process and its children. The tests' programs are tiny, so running them costs far less."""
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    # XLA's older code generator for CPUs takes half the time. A version that has lost it ignores the option.
    prepend("XLA_FLAGS", "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters")
    prepend("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")  # Each part sets up LLVM again.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    prepend("PYTHONPATH", str(STARTUP), os.pathsep)
    runpy.run_path(str(STARTUP / "sitecustomize.py"))


@pytest.fixture
def children_optimize(monkeypatch):
    """Child processes compile as they do for users, which pays where they compute for long."""
    for variable in ("JAX_DISABLE_MOST_OPTIMIZATIONS", "XLA_FLAGS"):
        monkeypatch.delenv(variable, raising=False)


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since the tests of real processes mostly wait."""
    return (yield) + 1


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        if config.getoption("--gpu"):
            return item.get_closest_marker("gpu") is not None
        if item.get_closest_marker("gpu"):
            return False
        return config.getoption("--slow") or item.get_closest_marker("slow") is None

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("--gpu") and terminalreporter.stats.get("deselected"):
        terminalreporter.write_line("Deselected tests need --slow, or a Hopper GPU and --gpu.")
