"""Pins each private name that the project uses."""

import re
from pathlib import Path

import jax
import jax.extend
import numpy as np
import pytest

from shunter.runtime import private_api


def test_every_name_has_a_test():
    tests = "".join(path.read_text("utf-8") for path in Path(__file__).parents[1].rglob("test_*.py"))
    ours = {name for name, x in vars(private_api).items() if "private_api" in getattr(x, "__module__", "")}
    assert {"no_mesh", "side_device"} <= ours
    assert ours - set(re.findall(r"private_api\.(\w+)", tests)) == set()


def test_backends_have_started():
    jax.devices()
    assert private_api.backends_have_started()


def test_on_tpu_machine():
    assert private_api.on_tpu_machine() is False


def test_coordinator_client():
    assert private_api.coordinator_client() is None


def test_bind_cpu_collectives(monkeypatch):
    from jax._src import xla_bridge
    from jax._src.lib import _jax

    factories = {}
    monkeypatch.setattr(
        xla_bridge, "register_backend_factory", lambda name, f, **_: factories.update({name: f})
    )
    private_api.bind_cpu_collectives("127.0.0.1")
    # tests/launch/distributed/test_jobs.py checks, on real ranks, the addresses that gloo then listens on.
    assert list(factories) == ["cpu"]
    assert "hostname" in _jax.make_gloo_tcp_collectives.__doc__


def test_cudnn_attention_with_dropout(monkeypatch):
    import inspect

    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    # Only a GPU can run it, so here the call is only bound to the real signature.
    monkeypatch.setattr(cudnn, "dot_product_attention", inspect.signature(cudnn.dot_product_attention).bind)
    x = jax.ShapeDtypeStruct((1, 8, 1, 16), "bfloat16")
    assert private_api.cudnn_attention_with_dropout(x, x, x, None, 0.1).arguments["dropout_rate"] == 0.1


def test_cudnn_attention_pass():
    def forward(x, lengths, offsets):
        layout = {"lengths": lengths, "offsets": offsets}
        return private_api.cudnn_attention_pass(x, x, x, scale=1.0, causal=True, window=None, **layout)

    x, layout = jax.ShapeDtypeStruct((2, 8, 4, 16), "bfloat16"), (np.zeros((2, n), np.int32) for n in (3, 4))
    assert [y.shape for y in jax.eval_shape(forward, x, *layout)] == [x.shape, (2 * 3, 4, 8)]


def test_pallas_can_be_told_that_a_cpu_is_a_tpu():
    from jax.experimental.pallas import tpu

    info = tpu.get_tpu_info_for_chip(tpu.ChipVersion.TPU_V6E, 1)
    # Pallas keeps its answer for each trace context, so this test takes one of its own.
    with jax.make_user_context()(1), private_api.cpu_described_as_tpu(lambda: info):
        assert tpu.get_tpu_info() is info


def test_effect_tokens():
    from jax.experimental import io_callback

    def run():
        jax.jit(lambda: io_callback(lambda: None, None, ordered=True))()
        return private_api.take_effect_tokens()

    private_api.take_effect_tokens()
    assert len(jax.block_until_ready(run())) == 2  # The effect's token and the device's.
    assert private_api.take_effect_tokens() == []
    jax.jit(lambda: io_callback(lambda: None, None, ordered=True))()
    private_api.forget_effect_order()
    assert len(jax.block_until_ready(private_api.take_effect_tokens())) == 1


def test_side_device():
    assert private_api.side_device().client is not jax.devices("cpu")[0].client


def test_eager_trace_that_maps():
    with jax.extend.core.set_current_trace(private_api.eager_trace_that_maps(lambda x: x * 10)):
        result = jax.jit(lambda x: x + 1)(2)
    assert result == 21


def test_without_host():
    import dataclasses

    from jax.interpreters import mlir

    def lower(ctx, x):
        inner = dataclasses.replace(ctx, module_context=private_api.without_host(ctx.module_context))
        return mlir.lower_fun(lambda x: [jax.pure_callback(abs, x, x)])(inner, x)

    probe = jax.extend.core.Primitive("probe")
    probe.def_abstract_eval(lambda x: x)
    mlir.register_lowering(probe, lower)
    assert "stablehlo.send" in jax.jit(probe.bind).trace(1.0).lower(lowering_platforms=("tpu",)).as_text()


def test_no_mesh():
    with jax.set_mesh(jax.make_mesh((2,), ("a",))), private_api.no_mesh():
        assert jax.sharding.get_abstract_mesh().empty
        assert len(jax.numpy.zeros(2).devices()) == 1


def test_cache_by_trace_context():
    fresh = private_api.cache_by_trace_context(lambda key: object())
    with jax.default_matmul_precision("highest"):
        inside = fresh(1)
    assert fresh(1) is fresh(1) is not inside


def test_varying_axes_unchecked():
    def body(x):
        with private_api.varying_axes_unchecked():
            found.append(jax.typeof(jax.lax.axis_index("x")).manual_axis_type.varying)
        found.append(jax.typeof(jax.lax.axis_index("x")).manual_axis_type.varying)
        return x

    found, mesh = [], jax.make_mesh((2,), ("x",))
    jax.eval_shape(jax.shard_map(body, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()), 1.0)
    assert found == [set(), {"x"}]


@pytest.mark.parametrize("way", ["lower_with_devices", "with_stand_in_devices", None])
def test_devices_while_lowering(way):
    def lower(ctx, x):
        ctx = private_api.with_stand_in_devices(ctx) if way == "with_stand_in_devices" else ctx
        found.append(ctx.module_context.axis_context.device_assignment)
        return [x]

    found, primitive = [], jax.extend.core.Primitive("probe")
    primitive.def_abstract_eval(lambda x: x)
    jax.interpreters.mlir.register_lowering(primitive, lower)
    if way == "lower_with_devices":
        private_api.lower_with_devices(primitive)
    jax.jit(lambda x: primitive.bind(x)).lower(1.0)
    assert found == [way and (jax.devices()[0],)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_legacy_mesh_and_concrete_mesh():
    mesh = jax.sharding.Mesh(jax.devices(), ("x",))
    with mesh:
        assert private_api.legacy_mesh() == mesh and private_api.concrete_mesh().empty
    with jax.set_mesh(mesh):
        assert private_api.concrete_mesh() == mesh and private_api.legacy_mesh().empty


def test_is_eager():
    assert private_api.is_eager()
    assert not jax.jit(lambda: private_api.is_eager())()


def test_pallas_is_interpreting():
    from jax.experimental.pallas import tpu

    with tpu.force_tpu_interpret_mode():
        assert private_api.pallas_is_interpreting()
    assert not private_api.pallas_is_interpreting()


def test_partition_spec_of():
    from jax._src.sharding_impls import GSPMDSharding

    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("x", "y"))
    chosen = GSPMDSharding(jax.devices(), jax.NamedSharding(mesh, jax.P("y"))._to_xla_hlo_sharding(1))
    assert private_api.partition_spec_of(chosen, mesh) == jax.P("y")
    assert private_api.partition_spec_of(chosen, jax.sharding.Mesh(jax.devices(), ("all",))) is None


def test_compile_cache_key(monkeypatch):
    before = private_api.compile_cache_key()
    assert private_api.compile_cache_key() == before
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=1")
    assert private_api.compile_cache_key() != before


def test_metadata_in_cache_key():
    with private_api.metadata_in_cache_key():
        assert jax.config.jax_compilation_cache_include_metadata_in_key


@pytest.mark.parametrize("graph", [True, False])
def test_jax_stage_of(graph):
    from flax import nnx

    traced = nnx.jit(lambda x: x, graph=graph).trace(1.0)
    assert isinstance(private_api.jax_stage_of(traced), jax.stages.Traced)
    assert isinstance(private_api.jax_stage_of(traced.lower()), jax.stages.Lowered)


def test_devices_and_shardings_of_and_compile_for_devices():
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("x",)), jax.P("x"))
    lowered = jax.jit(lambda x: x.sum(), in_shardings=rows).lower(np.ones(6, np.float32))
    count, shardings = private_api.devices_and_shardings_of(lowered)
    assert count == 2 and rows in shardings
    program = private_api.compile_for_devices(lowered, tuple(jax.devices()[2:4]))
    assert "all-reduce" in program.as_text() and program.memory_analysis().argument_size_in_bytes == 12
    assert private_api.split_parameters(program) == [True]


def test_split_parameters():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    whole, rows = (jax.device_put(np.ones(2), jax.NamedSharding(mesh, jax.P(axis))) for axis in (None, "x"))
    compiled = jax.jit(lambda unused, a, b: a + b).lower(rows, whole, rows).compile()
    assert private_api.split_parameters(compiled) == [False, True]


def test_load_cuda_compiler():
    # explain/test_targets.py runs `private_api.load_cuda_compiler`, where the plugin has declined to start.
    from jax._src import custom_partitioning, xla_bridge

    assert isinstance(xla_bridge._topology_factories, dict) and hasattr(
        xla_bridge._backend_factories["cpu"], "c_api"
    )
    assert custom_partitioning._CUSTOM_PARTITIONING_CALL_NAME == "CustomSPMDPartitioning"


def test_depths():
    def fn(x):
        deep = jax.lax.sin(jax.lax.cos(x))
        assert private_api.depths([jax.lax.add(deep, x), deep, jax.lax.exp(x), x, 1.0]) == [3, 2, 1, 0, 0]

    jax.jit(fn).trace(1.0)


def test_without_refs():
    jaxpr = jax.make_jaxpr(lambda x: jax.freeze(jax.new_ref(x)))(1.0)
    assert jaxpr.effects and not private_api.without_refs(jaxpr).effects


def test_vmapped_mesh_axes():
    def rule(axis, args, dims):
        found.append(private_api.vmapped_mesh_axes(axis))
        return args[0], dims[0]

    def body(x):
        found.append(private_api.vmapped_mesh_axes())
        return primitive.bind(x)

    found, primitive = [], jax.extend.core.Primitive("probe")
    jax.interpreters.batching.fancy_primitive_batchers[primitive] = rule
    jax.vmap(body, spmd_axis_name="x")(np.ones(2))
    with jax.set_mesh(jax.make_mesh((2,), ("y",))):
        jax.vmap(body)(jax.device_put(np.ones(2), jax.P("y")))
    assert found == [("x",), ("x",), ("y",), ("y",)]


def test_never_recompute():
    probe = jax.extend.core.Primitive("probe")
    probe.def_abstract_eval(lambda x: x)
    private_api.never_recompute(probe)
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        jaxpr = jax.make_jaxpr(jax.grad(jax.checkpoint(lambda x, y: x * probe.bind(y))))(1.0, 2.0)
    finally:
        jax.config.update("jax_remat3", before)
    assert str(jaxpr).count("= probe") == 1


def test_without_named_axes():
    jaxpr = jax.make_jaxpr(lambda x: jax.lax.psum(x, "x"), axis_env=[("x", 2)])(1.0)
    assert jaxpr.effects and not private_api.without_named_axes(jaxpr).effects


def test_mosaic_launcher():
    import inspect

    from jax.experimental.mosaic.gpu import core

    # Only a GPU can run `private_api.mosaic_launcher`. The bridge orders its work around this stream.
    source = inspect.getsource(core._compile_as_torch_gpu_kernel)
    assert "def launch(arg_ptrs, device)" in source
    assert "torch.cuda.default_stream(device)" in source


def test_hlo_module_from():
    [module] = jax.jit(lambda x: x + 1).lower(1.0).compile().runtime_executable().hlo_modules()
    program = private_api.hlo_module_from(module.as_serialized_hlo_module_proto())
    assert program.schedule().sequence(program.make_nonfusion_computations()[0])


def test_later_interceptors():
    from flax import linen

    def first(next_fun, args, kwargs, context):
        return private_api.later_interceptors(next_fun, context)

    with linen.intercept_methods(first):
        assert linen.Dropout(0.0).apply({}, 1.0) == []
        with linen.intercept_methods(min), linen.intercept_methods(max):
            assert linen.Dropout(0.0).apply({}, 1.0) == [min, max]


def test_linen_interceptors():
    from flax import linen

    assert private_api.linen_interceptors() == []
    with linen.intercept_methods(min):
        assert private_api.linen_interceptors() == [min]


def test_share_identity():
    from flax import linen

    first, second = linen.LayerNorm(), linen.LayerNorm()
    private_api.share_identity(second, first)
    variables = jax.eval_shape(linen.Sequential([first, second]).init, jax.random.key(0), jax.numpy.ones(2))
    assert list(variables["params"]) == ["layers_0"]


def test_call_linen_lifted():
    from flax import linen

    class Doubled(linen.Module):
        @linen.compact
        def __call__(self, x):
            def doubling(pure, variables, args, kwargs):
                return pure(variables, 2 * args[0], **kwargs)

            return private_api.call_linen_lifted(
                doubling, lambda m, x: x + m.param("w", lambda _: 1.0), self, x
            )

    assert Doubled().init_with_output(jax.random.key(0), 3.0) == (7.0, {"params": {"w": 1.0}})
