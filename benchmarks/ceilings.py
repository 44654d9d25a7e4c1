"""Describes the machine, and measures what its GPU can do at best. The runner calls this first."""

import json
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness import race


def describe() -> dict[str, Any]:
    device = jax.devices()[0]
    machine = {"platform": device.platform, "gpu": device.device_kind, "jax": version("jax")}
    if device.platform == "cpu":
        return machine
    square = jax.random.normal(jax.random.key(0), (8192, 8192), jnp.bfloat16)
    large = jax.random.normal(jax.random.key(1), (1 << 28,))
    multiply, negate = jax.jit(jnp.matmul), jax.jit(jnp.negative)
    times = race({"matmul": lambda: multiply(square, square), "copy": lambda: negate(large)})
    return machine | {
        "flops_per_second": 2 * 8192**3 / times["matmul"] * 1e3,
        "bytes_per_second": 2 * large.nbytes / times["copy"] * 1e3,
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(describe()))
