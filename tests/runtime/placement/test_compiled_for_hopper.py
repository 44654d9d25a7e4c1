"""A CPU has no streams and one memory, so these read programs that are compiled for an absent H100."""

import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import shunter
from shunter.runtime.hlo.parser import Module
from shunter.runtime.placement.status import placed_instructions, placement_statuses
from tests.runtime.placement.test_on_hopper import ABORTING, awkward
from tests.support.hopper import compile_for_hopper, needs_gpu_compiler

pytestmark = [pytest.mark.slow, needs_gpu_compiler]
MIB = 1 << 20
OLDER_XLA = jax.__version_info__ < (0, 12)


def array(*shape, dtype=jnp.float32, sharding=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def mesh(size, kind=AxisType.Auto):
    return jax.make_mesh((size,), ("rows",), (kind,), devices=jax.devices()[:size])


def honoured(compiled):
    """The places in the program, all of which must have been kept."""
    statuses = placement_statuses(Module(compiled.as_text()), "cuda")
    assert [status for status in statuses if not status.honoured] == []
    return sorted((status.where, "backward" in status.name) for status in statuses)


def gradient(fn):
    return jax.value_and_grad(lambda x, *rest: jnp.sum(jnp.square(fn(x, *rest).astype(jnp.float32))))


@pytest.mark.parametrize(
    ("where", "backward"), [("stream:1", "stream:1"), ("host", "stream:2"), ("device", "host")]
)
def test_loops_sorts_and_slices_and_their_gradients_stay_in_place(where, backward):
    compiled = compile_for_hopper(gradient(shunter.place(where, backward=backward)(awkward)), array(8, 256))
    assert honoured(compiled) == sorted([(where, False), (backward, True)])
    streams = {place.removeprefix("stream:") for place in (where, backward) if ":" in place}
    assert set(re.findall(r'call-start\(.*_xla_stream_annotation="(\d+)"', compiled.as_text())) == streams
    assert ("HostExecute" in compiled.as_text()) == ("host" in (where, backward))


@pytest.mark.parametrize("where", ["host", "stream:1"])
def test_a_result_in_host_memory_has_a_gradient(where):
    first, second = shunter.place(where, outputs="host")(jnp.sin), shunter.place("stream:2")(jnp.tanh)
    compiled = compile_for_hopper(gradient(lambda x: second(first(x))), array(8, 256))
    assert honoured(compiled) == [(where, False), (where, True), ("stream:2", False), ("stream:2", True)]


def test_host_regions_return_flat_results_which_is_all_that_xla_can_run():
    step = jax.value_and_grad(lambda x: jnp.sum(shunter.place("host")(jnp.sort)(x) * x))
    entry = Module(compile_for_hopper(step, array(8, 256)).as_text()).entry.instructions.values()
    results = [
        i.shape if isinstance(i.shape, tuple) else (i.shape,) for i in entry if i.opcode == "custom-call-done"
    ]
    assert results
    assert not any(isinstance(part, tuple) for result in results for part in result)


@pytest.mark.parametrize("given", [None, "SERIALIZE"])
def test_cuda_graphs_keep_streams_apart_unless_the_caller_says_otherwise(given, tmp_path):
    name = "xla_gpu_command_buffer_scheduling_mode"
    options = {"xla_dump_to": str(tmp_path)} | ({name: given} if given else {})
    compile_for_hopper(jax.jit(shunter.place("stream:1")(jnp.sin), compiler_options=options), array(256))
    assert f"{name}: {given or 'CONCURRENT'}" in next(tmp_path.glob("*.config.pbtxt")).read_text()


def test_the_inner_region_wins_even_in_a_loop():
    @shunter.place("stream:1")
    def outer(x):
        inner = shunter.place("host")(lambda y: jnp.tan(shunter.place("device")(jnp.exp)(y)))
        return jax.lax.fori_loop(0, 3, lambda _, y: jnp.sin(inner(y)), jnp.cos(x))

    compiled = compile_for_hopper(outer, array(256))
    assert honoured(compiled) == [("device", False), ("host", False), ("stream:1", False)]


def test_our_kernels_run_on_a_stream_and_take_cpu_backends_on_the_host():
    pytest.importorskip("cutlass", reason="needs the cutlass extra")

    def head(x, table, labels):
        return shunter.ops.linear_cross_entropy(shunter.ops.rms_norm(x), table, labels)

    args = array(65536, 256, dtype=jnp.bfloat16), array(65536, 256), array(65536, dtype=jnp.int32)
    on_stream = compile_for_hopper(gradient(shunter.place("stream:1")(head)), *args)
    assert honoured(on_stream) == [("stream:1", False), ("stream:1", True)]
    assert "CuteDSLRT" in on_stream.as_text()
    assert " while(" in on_stream.as_text()  # The loss's chunks, whose slices are inside the op.
    on_host = compile_for_hopper(shunter.place("host")(head), *args)
    assert honoured(on_host) == [("host", False)]
    assert "CuteDSLRT" not in on_host.as_text()


def test_a_stream_region_may_hold_a_barrier_that_the_rest_of_the_step_uses_too():
    @jax.jit
    def held(x):
        return jnp.cos(jax.lax.optimization_barrier(jnp.sin(x)))

    compiled = compile_for_hopper(lambda x: shunter.place("stream:1")(held)(held(x)), array(256))
    assert honoured(compiled) == [("stream:1", False)]


def test_an_op_that_loops_needs_its_shards_named_on_an_auto_mesh():
    def losses(x, table, labels):
        return shunter.ops.linear_cross_entropy(x, table, labels, reduction="none", implementation="xla")

    rows = NamedSharding(mesh(4), jax.P("rows"))
    args = array(131072, 64, sharding=rows), array(65536, 64), array(131072, dtype=jnp.int32, sharding=rows)
    step = jax.jit(shunter.place("stream:1")(losses), compiler_options={"xla_gpu_enable_triton_gemm": False})
    if OLDER_XLA:
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"Name them with shunter\.options\(axes"):
            compile_for_hopper(step, *args, gpus=4)
    else:
        assert honoured(compile_for_hopper(step, *args, gpus=4)) == [("stream:1", False)]
    with shunter.options(axes={"batch": "rows"}):
        assert honoured(compile_for_hopper(step, *args, gpus=4)) == [("stream:1", False)]


def test_lapack_in_a_host_region_goes_through_a_callback():
    compiled = compile_for_hopper(shunter.place("host")(lambda x: jnp.linalg.eigh(x @ x.T)[0]), array(64, 64))
    assert honoured(compiled) == [("host", False)]
    assert "shunter_call" in compiled.as_text()
    assert "cusolver" not in compiled.as_text()


@pytest.mark.parametrize("name", ABORTING)
def test_what_aborts_compute_on_compiles_in_a_host_region(name):
    compiled = compile_for_hopper(
        gradient(functools.partial(ABORTING[name], shunter.place("host"))), array(8, 8)
    )
    assert honoured(compiled) == [("host", False), ("host", True)]
    assert not re.search("cusolver|cublas|cusparse|triton", compiled.as_text())
    operands = " ".join(re.findall(r"= \(\((.*?)\), .*HostExecute", compiled.as_text()))
    assert set(re.findall(r"\]\{([\d,]+)", operands)) <= {"0", "1,0", "2,1,0", "3,2,1,0"}


@pytest.mark.parametrize("ordered", [True, False])
def test_a_tap_is_cut_out_of_a_host_region(ordered):
    placed = shunter.place("host")(lambda x: jnp.sin(shunter.host.tap(print, x @ x, ordered=ordered)))
    compiled = compile_for_hopper(placed, array(64, 64))
    assert honoured(compiled) == [("host", False)]
    assert "shunter_tap" in compiled.as_text()


def test_an_all_gather_on_one_stream_overlaps_a_matmul_on_another():
    @jax.shard_map(mesh=mesh(4), in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    def step(x, w):
        gathered = shunter.place("stream:1")(lambda w: jax.lax.all_gather(w, "rows", tiled=True))(w)
        return shunter.place("stream:2")(lambda x: x.T @ x)(x) @ gathered

    x = array(1024, 1024, sharding=NamedSharding(mesh(4), jax.P("rows")))
    compiled = compile_for_hopper(step, x, x, gpus=4)
    assert honoured(compiled) == [("stream:1", False), ("stream:2", False)]
    entry = Module(compiled.as_text()).entry.instructions.values()
    assert [i.opcode for i in entry if i.opcode.startswith("call-")] == ["call-start"] * 2 + ["call-done"] * 2


@pytest.mark.parametrize("manual", [False, True])
def test_a_stream_region_holds_collectives_beside_its_other_work(manual):
    @shunter.place("stream:1")
    def region(x):
        return jax.lax.pmean(jnp.tanh(x).mean(), "rows") if manual else jnp.tanh(x).mean(), jnp.sort(x)

    mapped = jax.shard_map(region, mesh=mesh(4), in_specs=jax.P("rows"), out_specs=(jax.P(), jax.P("rows")))
    x = array(8, 64, 64, sharding=NamedSharding(mesh(4), jax.P("rows")))
    compiled = compile_for_hopper(mapped if manual else region, x, gpus=4)
    places = [
        place
        for i, place, _ in placed_instructions(Module(compiled.as_text()))
        if i.opcode in ("all-reduce", "all-reduce-start")
    ]
    assert places == ["stream:1"]


def test_a_sharded_host_region_gathers_nothing():
    x = array(1024, 256, sharding=NamedSharding(mesh(4), jax.P("rows")))
    compiled = compile_for_hopper(shunter.place("host")(jnp.sort), x, gpus=4)
    assert honoured(compiled) == [("host", False)]
    assert "all-gather" not in compiled.as_text()


def test_a_dropped_region_is_reported_with_its_cause_and_raises_under_strict():
    options = {"xla_gpu_experimental_stream_annotation": False}
    step = jax.jit(shunter.place("stream:1")(jnp.tanh), compiler_options=options)
    (region,) = shunter.explain(step, array(256), target="h100").regions
    assert not region.honoured
    assert "xla_gpu_experimental_stream_annotation" in region.reason
    with shunter.options(strict=True), pytest.raises(shunter.FallbackError, match="main stream"):
        shunter.explain(step, array(256), target="h100")


def layers(wrap, scan, x, kernels):
    layer = wrap(lambda x, weights: jnp.tanh(jnp.tanh(x @ weights["kernel"]) @ weights["kernel"].T))
    if scan:
        return jax.lax.scan(lambda x, kernel: (layer(x, {"kernel": kernel}), None), x, kernels)[0]
    return functools.reduce(lambda x, kernel: layer(x, {"kernel": kernel}), kernels, x)


@pytest.mark.parametrize("scan", [False, True])
def test_offloaded_activations_leave_the_gpu(scan):
    def compiled(offload):
        network = functools.partial(layers, functools.partial(shunter.remat, offload=offload), scan)
        step = jax.jit(gradient(network), compiler_options={"xla_gpu_enable_triton_gemm": False})
        return compile_for_hopper(step, array(32768, 2048), array(12, 2048, 2048))

    offloaded, kept = compiled(True), compiled(False).memory_analysis()
    assert honoured(offloaded) == [("host memory", False)]
    assert offloaded.memory_analysis().host_temp_size_in_bytes >= 10 * 256 * MIB
    assert offloaded.memory_analysis().temp_size_in_bytes <= kept.temp_size_in_bytes - 5 * 256 * MIB
    on_gpu = placement_statuses(Module(offloaded.as_text().replace("S(5)", "")), "cuda")
    assert [status.honoured for status in on_gpu] == ([False] if OLDER_XLA else [])


def compiled_update(tx, params, gpus=None, gradients_of=lambda params, given: given):
    def step(state, params, given):
        updates, state = tx.update(gradients_of(params, given), state, params)
        return optax.apply_updates(params, updates), state

    def on_host(leaf):
        sharding = params[0].sharding.with_memory_kind("pinned_host") if leaf.ndim else None
        return array(*leaf.shape, dtype=leaf.dtype, sharding=sharding)

    state = jax.tree.map(on_host, jax.eval_shape(tx.init, params))
    return compile_for_hopper(jax.jit(step, donate_argnums=(0, 1)), state, params, params, gpus=gpus)


def test_offloaded_state_streams_in_place_through_little_memory_and_both_ways_at_once():
    params = [array(4096, 8192, sharding=NamedSharding(mesh(1), jax.P()))] * 12
    compiled = compiled_update(shunter.offload(optax.adamw(1e-3)), params)
    sizes = compiled.memory_analysis()
    assert honoured(compiled) == [("host memory", False)]
    assert sizes.host_argument_size_in_bytes == sizes.host_alias_size_in_bytes == 24 * 128 * MIB
    assert sizes.host_temp_size_in_bytes == 0
    assert sizes.temp_size_in_bytes <= 1024 * MIB
    entry = Module(compiled.as_text()).entry.instructions.values()
    transfers = "".join(i.opcode[5] for i in entry if i.opcode in ("call-start", "call-done"))
    assert transfers.count("ssdd") >= 44  # Of 48 pieces each way; the first and last travel alone.


@pytest.mark.parametrize("first_layer", [0, -1])
def test_with_no_global_norm_the_backward_pass_runs_beside_the_optimizers_transfers(first_layer):
    def loss(params, given):
        x = given[0]
        for weights in params[:: 1 + 2 * first_layer]:
            x = jnp.tanh(x @ weights)
        return x.sum()

    params = [array(4096, 4096, sharding=NamedSharding(mesh(1), jax.P()))] * 12
    compiled = compiled_update(shunter.offload(optax.adamw(1e-3)), params, gradients_of=jax.grad(loss))
    marks = {"copy-start": "(", "copy-done": ")", "custom-call": "M"}
    schedule = "".join(
        marks.get(i.opcode, "") for i in Module(compiled.as_text()).entry.instructions.values()
    )
    # Of the pass's 23 matmuls. Two transfers are in flight once the first new moment exists.
    assert sum(map(len, re.findall(r"\(\((M+)\)\)", schedule))) >= 16, schedule


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("native", [False, True])
def test_each_gpu_keeps_its_own_shard_of_the_state_on_the_host(native, kind):
    tx = shunter.host_adamw(1e-3, master_weights=True) if native else shunter.offload(optax.adamw(1e-3))
    sharding = NamedSharding(mesh(4, kind), jax.P("rows"))
    params = [array(16384, 8192, dtype=jnp.bfloat16 if native else jnp.float32, sharding=sharding)] * 2
    compiled = compiled_update(tx, params, gpus=4)
    sizes, text = compiled.memory_analysis(), compiled.as_text()
    assert sizes.host_alias_size_in_bytes == 2 * (3 if native else 2) * 128 * MIB
    assert text.count('custom_call_target="shunter_adamw"') == 2 * native
    assert not re.search("all-gather|HostExecute", text)
