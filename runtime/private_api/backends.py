"""Backends, and the job that they belong to."""

import functools
from typing import Any

import jax
import numpy as np
from jax._src import cloud_tpu_init, compilation_cache, compiler, distributed, xla_bridge
from jax._src.interpreters import mlir
from jax._src.lib import _jax, xla_client
from jax.extend.mlir import ir


def backends_have_started() -> bool:
    return xla_bridge.backends_are_initialized()


def on_tpu_machine() -> bool:
    """Whether JAX found libtpu, and TPU chips on the PCI bus. Contacts nothing."""
    return cloud_tpu_init.running_in_cloud_tpu_vm


def coordinator_client() -> Any:
    """The job's key-value store, or None outside a job."""
    return distributed.global_state.client


def compile_cache_key() -> str:
    """The persistent cache's key of an empty program, which covers the flags, the driver and the hardware."""
    devices, options = jax.devices(), compiler.get_compile_options(num_replicas=1, num_partitions=1)
    with mlir.make_ir_context():
        empty = ir.Module.parse("module @empty {}")
        return compilation_cache.get_cache_key(empty, np.array(devices), options, devices[0].client)


def bind_cpu_collectives(host: str) -> None:
    """Makes gloo listen on `host`. Call it after joining a job and before a backend starts."""

    def make_client() -> Any:
        gloo = _jax.make_gloo_tcp_collectives(distributed_client=coordinator_client(), hostname=host)
        return xla_bridge.make_cpu_client(gloo)

    if jax.config.jax_cpu_collectives_implementation == "gloo":
        xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


@functools.cache
def side_device() -> Any:
    """The device of a second CPU client, which runs its programs at once and waits for no other client."""
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.devices()[0]
