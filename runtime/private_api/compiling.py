"""Compiles a program in order to read it, perhaps for devices that are absent."""

import contextlib
import importlib.util
import os
from typing import Any

import jax
from jax._src import config, custom_partitioning, stages, xla_bridge
from jax._src.interpreters import pxla
from jax._src.lib import xla_client


def metadata_in_cache_key() -> contextlib.AbstractContextManager[Any]:
    """In this block, the persistent compile cache tells apart programs that differ only in their names."""
    return config.compilation_cache_include_metadata_in_key(True)


def load_cuda_compiler() -> None:
    """Registers the CUDA plugin as a compiler alone, if it has declined to start for want of a GPU."""
    from unittest import mock

    jax.devices()
    if "cuda" in xla_bridge._topology_factories:
        return
    version = 13 if importlib.util.find_spec("jax_cuda13_plugin") else 12
    with mock.patch.dict(os.environ, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1"):
        importlib.import_module(f"jax_plugins.xla_cuda{version}").initialize()
    xla_client.register_custom_call_partitioner(
        custom_partitioning._CUSTOM_PARTITIONING_CALL_NAME,
        custom_partitioning._custom_partitioning_propagate_user_sharding,
        custom_partitioning._custom_partitioning_partition,
        custom_partitioning._custom_partitioning_infer_sharding_from_operands,
        can_side_effecting_have_replicated_sharding=True,
        c_api=xla_bridge._backend_factories.pop("cuda").c_api,
    )


def devices_and_shardings_of(lowered: jax.stages.Lowered) -> tuple[int, list[Any]]:
    """How many devices a program is for, and every sharding that it names."""
    found = lowered._lowering.compile_args  # type: ignore[attr-defined]
    return found["num_devices"], [
        *found["in_shardings"],
        *found["out_shardings"],
        *found["intermediate_shardings"],
    ]


def compile_for_devices(lowered: jax.stages.Lowered, devices: tuple[Any, ...]) -> Any:
    """Compiles for other devices than the program names. The result has `as_text` and `memory_analysis`."""
    program: Any = lowered._lowering
    found = program.compile_args
    executable = pxla._cached_compilation(  # type: ignore[call-arg]
        program.stablehlo(),
        program._name,
        found["tuple_args"],
        *pxla.get_prop_to_input_output(
            found["in_shardings"], found["out_shardings"], len(found["ordered_effects"])
        ),
        tuple(found["host_callbacks"]),
        devices[0].client,
        pxla._create_device_list(devices),
        program._compiler_options_kvs,
        None,
    )

    class Unloaded(stages.Executable):
        def xla_extension_executable(self) -> Any:
            return executable

    return Unloaded()


def split_parameters(executable: Any) -> list[bool]:
    """Whether each parameter of a compiled program differs among its devices. Empty for one device."""
    shardings = executable.runtime_executable().get_parameter_shardings() or ()
    return [not xla_client.HloSharding.from_proto(sharding).is_replicated() for sharding in shardings]


def hlo_module_from(serialized: bytes) -> Any:
    """XLA's own module, whose schedule can be changed."""
    from jaxlib import _hlo  # type: ignore[attr-defined]

    return _hlo.HloModule.from_serialized_hlo_module_proto(serialized)
