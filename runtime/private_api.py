"""Every use of a private JAX or Flax name. Each has a test, so that an upgrade fails there first."""

import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import os
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax


def backends_have_started() -> bool:
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def on_tpu_machine() -> bool:
    """Whether JAX found libtpu, and TPU chips on the PCI bus. Contacts nothing."""
    from jax._src import cloud_tpu_init

    return cloud_tpu_init.running_in_cloud_tpu_vm


def coordinator_client() -> Any:
    """The job's key-value store, or None outside a job."""
    from jax._src import distributed

    return distributed.global_state.client


def bind_cpu_collectives(host: str) -> None:
    """Makes gloo listen on `host`. Call it after joining a job and before a backend starts."""
    from jax._src import xla_bridge
    from jax._src.lib import _jax

    def make_client() -> Any:
        gloo = _jax.make_gloo_tcp_collectives(distributed_client=coordinator_client(), hostname=host)
        return xla_bridge.make_cpu_client(gloo)

    if jax.config.jax_cpu_collectives_implementation == "gloo":
        xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def call_linen_lifted(transform: Any, fn: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `fn(module, *args, **kwargs)` as `transform(pure, variables, args, kwargs)`.

    `pure(variables, *args, **kwargs)` returns `fn`'s result and the Linen module's mutable variables.
    """
    from flax.core import lift
    from flax.linen import transforms

    def on_scopes(core_fn: Any, scopes: Any, /, *args: Any, **kwargs: Any) -> Any:
        def packed(make_scopes: Any, repack: Any, *variables: Any) -> Any:
            def pure(variables: Any, /, *args: Any, **kwargs: Any) -> Any:
                scopes = make_scopes(*variables)
                return core_fn(scopes, *args, **kwargs), repack(scopes)

            return transform(pure, variables, args, kwargs)

        return lift.pack(packed, (True,), (True,), (True,))(scopes)

    return transforms.decorator_lift_transform(lambda core_fn: functools.partial(on_scopes, core_fn), fn)(
        module, *args, **kwargs
    )


def cache_by_trace_context[F: Callable[..., Any]](function: F) -> F:
    """Caches by the arguments and by every setting that `jax.jit` keys on. `jax.clear_caches` empties it."""
    from jax._src import util

    return util.cache()(function)


def varying_axes_unchecked() -> contextlib.AbstractContextManager[Any]:
    """Traces the block as `shard_map(check_vma=False)` would."""
    from jax._src import config

    return config._check_vma(False)


def lower_with_devices(primitive: Any) -> None:
    """Has the lowering of `primitive` told which devices the program is for."""
    from jax._src import dispatch

    dispatch.prim_requires_devices_during_lowering.add(primitive)


def legacy_mesh() -> jax.sharding.Mesh:
    """The mesh of `with mesh:`, which may be empty."""
    from jax._src import mesh

    return mesh.thread_resources.env.physical_mesh


def is_eager() -> bool:
    from jax._src import core

    return core.trace_state_clean()


def pallas_is_interpreting() -> bool:
    from jax._src import config

    return config.pallas_tpu_interpret_mode_context_manager.value is not None


def partition_spec_of(sharding: Any, mesh: jax.sharding.Mesh) -> jax.sharding.PartitionSpec | None:
    """A sharding that the compiler chose, in the axes of `mesh`. None if they cannot express it."""
    from jax._src import sharding_impls

    try:
        return sharding_impls.parse_flatten_op_sharding(sharding._hlo_sharding, mesh)[0]
    except (AssertionError, KeyError, NotImplementedError, StopIteration, ValueError):
        return None


def cudnn_attention_with_dropout(query: Any, key: Any, value: Any, lengths: Any, rate: float) -> jax.Array:
    """cuDNN on padded rows, as a benchmark's peer. `jax.nn` has no dropout, and this one has a fixed seed."""
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    settings = {"scale": query.shape[-1] ** -0.5, "mask_type": MaskType.PADDING, "dropout_rate": rate}
    return dot_product_attention(query, key, value, q_seqlen=lengths, kv_seqlen=lengths, **settings)  # type: ignore[arg-type]


def concrete_mesh() -> jax.sharding.Mesh:
    """The mesh of `jax.set_mesh`, which may be empty."""
    from jax._src import mesh

    return mesh.get_concrete_mesh()


def metadata_in_cache_key() -> contextlib.AbstractContextManager[Any]:
    """In this block, the persistent compile cache tells apart programs that differ only in their names."""
    from jax._src import config

    return config.compilation_cache_include_metadata_in_key(True)


def jax_stage_of(stage: Any) -> Any:
    """The `jax.stages` object inside one of `nnx.jit`'s. Anything else comes back as it is."""
    return (
        stage._inner_obj
        if type(stage).__module__.startswith("flax.") and hasattr(stage, "_inner_obj")
        else stage
    )


def load_cuda_compiler() -> None:
    """Registers the CUDA plugin as a compiler alone, if it has declined to start for want of a card."""
    from unittest import mock

    from jax._src import custom_partitioning, xla_bridge
    from jax._src.lib import xla_client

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
    from jax._src import stages
    from jax._src.interpreters import pxla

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


def allow_effect(kind: type, *, ordered: bool) -> None:
    """Lets equations with this effect be lowered, on any number of devices, under any transformation."""
    from jax._src import effects

    effects.lowerable_effects.add_type(kind)
    effects.control_flow_allowed_effects.add_type(kind)
    effects.remat_allowed_effects.add_type(kind)
    effects.custom_derivatives_allowed_effects.add_type(kind)
    effects.partial_eval_kept_effects.add_type(kind)
    if ordered:
        effects.ordered_effects.add_type(kind)
        effects.shardable_ordered_effects.add_type(kind)


def order_by_device(effect: Any) -> None:
    """JAX starts no program with an ordered effect until the last has ended, which leaves the device idle.

    A device runs its programs in order anyway. So for `effect`, only a change of devices waits.
    """
    from jax._src.dispatch import RuntimeTokenSet

    after_waiting = RuntimeTokenSet.get_token_input

    @functools.cache
    def ready(devices: tuple[Any, ...]) -> Any:
        return after_waiting(RuntimeTokenSet(), effect, list(devices))

    def token_input(self: Any, eff: Any, devices: Any) -> Any:
        last = self.current_tokens.get(eff) if eff is effect else None
        if last is not None and last._buf.sharding._device_assignment == tuple(devices):
            return ready(tuple(devices))
        return after_waiting(self, eff, devices)

    RuntimeTokenSet.get_token_input = token_input  # type: ignore[method-assign]


def take_effect_tokens() -> list[Any]:
    """What `jax.effects_barrier` would wait for. That stops at a failed token, and keeps it for ever."""
    from jax._src.dispatch import runtime_tokens

    tokens = [*runtime_tokens.current_tokens.values(), *runtime_tokens.output_runtime_tokens.values()]
    runtime_tokens.clear()
    return tokens


def forget_effect_order() -> None:
    """This thread's next program with ordered effects will not wait for its last."""
    from jax._src.dispatch import runtime_tokens

    runtime_tokens.current_tokens = {}


def is_hoisting_from_scan() -> bool:
    """Whether the partial evaluation under way is the one that lifts what is constant out of a loop."""
    names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return any(
        caller == "_scan_known_hoisting"
        or (caller, callee) == ("_scan_partial_eval_custom", "partial_eval_jaxpr_nounits")
        for callee, caller in itertools.pairwise(names)
    )


def eager_trace_that_maps(convert: Any) -> Any:
    """For `set_current_trace`: runs each primitive at once, on `convert(operand)` for each operand."""
    from jax._src import core

    class Mapping(core.EvalTrace):
        def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
            with core.set_current_trace(core.eval_trace):
                return core.eval_trace.process_primitive(primitive, [convert(x) for x in args], params)

    return Mapping()


def without_host(module_context: Any) -> Any:
    """Lets JAX's callbacks be lowered for an absent TPU, in a program that will be read and never run."""
    client = types.SimpleNamespace(
        platform=module_context.platforms[0], make_python_callback_from_host_send_and_recv=lambda *_: None
    )
    return module_context.replace(backend=client, host_callbacks=[])


def never_recompute(primitive: Any) -> None:
    """Under `jax_remat3`, which repeats effects too, saves the primitive's results."""
    from jax._src.interpreters import remat

    def save(_: Any, *args: Any, **params: Any) -> Any:
        results = primitive.bind(*args, **params)
        return results, lambda *_: results

    remat.rules[primitive] = save


def mosaic_launcher(module: bytes) -> Any:
    """Loads a Mosaic GPU kernel. `launch(pointers, torch_device)` runs it on torch's default stream."""
    from jax.experimental.mosaic.gpu import core

    return core._compile_as_torch_gpu_kernel(module)[0]


def separate_cpu_device() -> Any:
    """The device of a new CPU client, which runs its programs at once and waits for no other client."""
    from jax._src.lib import xla_client

    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.devices()[0]


@contextlib.contextmanager
def no_mesh() -> Any:
    from jax._src import mesh, sharding_impls

    with (
        sharding_impls._internal_use_concrete_mesh(mesh.empty_concrete_mesh),
        mesh.use_abstract_mesh(mesh.empty_abstract_mesh),
    ):
        yield


def without_refs(jaxpr: Any) -> Any:
    """Turns the refs that `jaxpr` makes with `jax.new_ref` into arrays, as `jax.jit` does to lower it."""
    from jax._src import core
    from jax._src.interpreters import pxla

    has_refs = core.internal_mutable_array_effect in jaxpr.effects
    return pxla._discharge_internal_refs(jaxpr) if has_refs else jaxpr


@functools.cache
def allow_ordered_effects_with_host_memory() -> None:
    """JAX forgets the tokens when it lists the memory of a program's results, and so fails to lower it."""
    from jax._src.interpreters import mlir

    lower = mlir.lower_jaxpr_to_fun

    @functools.wraps(lower)
    def counting_tokens(ctx: Any, name: str, jaxpr: Any, effects: Any, **options: Any) -> Any:
        kinds = options.get("propagated_out_mem_kinds")
        if effects and kinds is not None and len(kinds) == len(jaxpr.out_avals):
            options["propagated_out_mem_kinds"] = (None,) * len(effects) + tuple(kinds)
        return lower(ctx, name, jaxpr, effects, **options)

    mlir.lower_jaxpr_to_fun = counting_tokens


@functools.cache
def donate_within_each_memory() -> None:
    """Without `out_shardings`, JAX reuses a donated host buffer for a result on the device, and aborts."""
    from jax._src import core
    from jax._src.interpreters import mlir

    set_up, lower = mlir._set_up_aliases, mlir.lower_jaxpr_to_fun

    def kinds(given: Any, avals: Any) -> list[str]:
        spaces = (getattr(aval, "memory_space", core.MemorySpace.Device) for aval in avals)
        return [kind or core.mem_space_to_kind(space) for kind, space in zip(given, spaces, strict=True)]

    def by_memory(
        aliases: Any, ins: Any, outs: Any, donated: Any, in_kinds: Any, out_kinds: Any, *rest: Any
    ) -> Any:
        if in_kinds is not None and out_kinds is not None:
            in_kinds, out_kinds = kinds(in_kinds, ins), kinds(out_kinds, outs)
        return set_up(aliases, ins, outs, donated, in_kinds, out_kinds, *rest)

    def in_order(ctx: Any, name: str, jaxpr: Any, effects: Any, **options: Any) -> Any:
        # On a mesh XLA pairs the buffers, in their order. For a CPU it does not know their memories.
        donors = options.get("xla_donated_args")
        if donors and options.get("arg_memory_kinds") is not None and "cpu" in ctx.platforms:
            given = [aval for aval, gives in zip(options["in_avals"], donors, strict=True) if gives]
            for size in {aval.size for aval in given}:
                ins, outs = (
                    [a.memory_space for a in avals if a.size == size] for avals in (given, jaxpr.out_avals)
                )
                if ins != outs[: len(ins)]:
                    options["xla_donated_args"] = None
        return lower(ctx, name, jaxpr, effects, **options)

    mlir._set_up_aliases, mlir.lower_jaxpr_to_fun = by_memory, in_order  # type: ignore[assignment]


def vmapped_mesh_axes(axis_data: Any = None) -> tuple[str, ...]:
    """The mesh axes that split the dimension of one `vmap`, given to its rule, or of all that are open."""
    from jax._src import core

    if axis_data is not None:
        return tuple(axis_data._ema or axis_data.spmd_name or ())
    names = core.get_axis_env()
    return tuple(sorted(names.spmd_axis_names | names.explicit_mesh_axis_names, key=str))  # type: ignore[arg-type]


def with_stand_in_devices(ctx: Any) -> Any:
    """A lowering context that `custom_partitioning` accepts. It needs devices only to count them.

    Asking for the real ones would keep a program from being lowered for an abstract mesh, or for one whose
    axes change type.
    """
    context = ctx.module_context.axis_context
    if getattr(context, "device_assignment", ()) is not None or not hasattr(context, "num_devices"):
        return ctx
    mesh = jax.sharding.get_abstract_mesh()
    context = dataclasses.replace(
        context,
        device_assignment=(jax.local_devices()[0],) * context.num_devices,
        abstract_mesh=mesh if mesh.size == context.num_devices > 1 else None,
    )
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=context))


@contextlib.contextmanager
def cpu_described_as_tpu(describe: Callable[[], Any]) -> Iterator[None]:
    """Gives Pallas `describe()` for its `TpuInfo` where the mesh's devices are CPUs."""
    from jax._src import tpu_info

    tpu_info.registry["cpu"] = describe
    try:
        yield
    finally:
        del tpu_info.registry["cpu"]


def hlo_module_from(serialized: bytes) -> Any:
    """XLA's own module, whose schedule can be changed."""
    from jaxlib import _hlo  # type: ignore[attr-defined]

    return _hlo.HloModule.from_serialized_hlo_module_proto(serialized)


def default_compiler_option(ctx: Any, name: str, value: str) -> None:
    """From a lowering rule: compiles the program with an XLA option, unless its caller sets that option."""
    from jax._src.lib.mlir import ir

    _read_default_options()
    ctx.module_context.module.operation.attributes[f"shunter.{name}"] = ir.StringAttr.get(value)


@functools.cache
def _read_default_options() -> None:
    from jax._src import compiler

    compile_module = compiler.compile_or_get_cached

    @functools.wraps(compile_module)
    def with_defaults(backend: Any, module: Any, devices: Any, options: Any, *rest: Any, **more: Any) -> Any:
        attributes, given = module.operation.attributes, dict(options.env_option_overrides)
        marked = [name for name in attributes if name.startswith("shunter.xla_")]
        if marked:
            defaults = {name.removeprefix("shunter."): attributes[name].value for name in marked}
            options.env_option_overrides = list((defaults | given).items())
        return compile_module(backend, module, devices, options, *rest, **more)

    compiler.compile_or_get_cached = with_defaults  # type: ignore[assignment]


def without_named_axes(jaxpr: Any) -> Any:
    """Drops the effects by which JAX notes the mesh axes that collectives use."""
    from jax._src import core

    return jaxpr.replace(
        effects=frozenset(e for e in jaxpr.effects if not isinstance(e, core.NamedAxisEffect))
    )
