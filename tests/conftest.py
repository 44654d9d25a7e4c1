"""Test tiers. The quick and slow tiers run on eight CPU devices; `--gpu` runs the GPU's tests alone."""

import os

import pytest


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tier")
    parser.addoption("--gpu", action="store_true", help="run the tests that need a Hopper GPU, and no other")


def pytest_configure(config):
    if config.getoption("--gpu"):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        # Timing each new matmul would take far longer than the tests do.
        os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 " + os.environ.get("XLA_FLAGS", "")
        return
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ.setdefault("CUTE_DSL_ARCH", "sm_90a")

    import jax

    jax.config.update("jax_platforms", "cpu")  # A folder's conftest may have imported JAX already.
    # Set through the config and not the environment, so that child processes do not inherit them.
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_disable_most_optimizations", True)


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
