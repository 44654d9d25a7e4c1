"""Every use of a private JAX or Flax name. Each has a test, so that an upgrade fails there first.

Importing this changes nothing in JAX. `patches` holds every change.
"""

from shunter.runtime.private_api.backends import (
    backends_have_started,
    bind_cpu_collectives,
    compile_cache_key,
    coordinator_client,
    on_tpu_machine,
    side_device,
)
from shunter.runtime.private_api.compiling import (
    compile_for_devices,
    devices_and_shardings_of,
    hlo_module_from,
    load_cuda_compiler,
    metadata_in_cache_key,
    split_parameters,
)
from shunter.runtime.private_api.effects import forget_effect_order, never_recompute, take_effect_tokens
from shunter.runtime.private_api.flax_transforms import (
    call_linen_lifted,
    jax_stage_of,
    later_interceptors,
    linen_interceptors,
    share_identity,
)
from shunter.runtime.private_api.kernels import (
    cpu_described_as_tpu,
    cudnn_attention_with_dropout,
    mosaic_launcher,
    pallas_is_interpreting,
)
from shunter.runtime.private_api.lowering import lower_with_devices, with_stand_in_devices, without_host
from shunter.runtime.private_api.meshes import (
    concrete_mesh,
    legacy_mesh,
    no_mesh,
    partition_spec_of,
    varying_axes_unchecked,
    vmapped_mesh_axes,
)
from shunter.runtime.private_api.tracing import (
    cache_by_trace_context,
    eager_trace_that_maps,
    is_eager,
    without_named_axes,
    without_refs,
)

__all__ = [
    "backends_have_started",
    "bind_cpu_collectives",
    "cache_by_trace_context",
    "call_linen_lifted",
    "compile_cache_key",
    "compile_for_devices",
    "concrete_mesh",
    "coordinator_client",
    "cpu_described_as_tpu",
    "cudnn_attention_with_dropout",
    "devices_and_shardings_of",
    "eager_trace_that_maps",
    "forget_effect_order",
    "hlo_module_from",
    "is_eager",
    "jax_stage_of",
    "later_interceptors",
    "legacy_mesh",
    "linen_interceptors",
    "load_cuda_compiler",
    "lower_with_devices",
    "metadata_in_cache_key",
    "mosaic_launcher",
    "never_recompute",
    "no_mesh",
    "on_tpu_machine",
    "pallas_is_interpreting",
    "partition_spec_of",
    "share_identity",
    "side_device",
    "split_parameters",
    "take_effect_tokens",
    "varying_axes_unchecked",
    "vmapped_mesh_axes",
    "with_stand_in_devices",
    "without_host",
    "without_named_axes",
    "without_refs",
]
