"""An opaque backend sees its shard on every kind of mesh, and causes no gather."""

import contextlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import shunter
from tests.runtime.kernel.opaque import (
    MESH_TYPES,
    Projection,
    collectives_in,
    in_numpy,
    make_mesh,
    project,
    pulled_back,
    put,
)
from tests.support.numerics import assert_close, normal

X, W = normal(0, (8, 6, 4)), normal(1, (4, 10))
COTANGENT = np.asarray(normal(2, (8, 6, 10)))
# The specs of x and w, and the shards that the backend must see.
LAYOUTS = {
    "rows": (("data",), (), ((2, 6, 4), (4, 10))),
    "two row dimensions": (("data", "tensor"), (), ((2, 3, 4), (4, 10))),
    "two axes on one dimension": ((("data", "tensor"),), (), ((1, 6, 4), (4, 10))),
    "columns": (("data",), (None, "tensor"), ((2, 6, 4), (4, 5))),
    "summed": (("data", None, "tensor"), ("tensor",), ((2, 6, 2), (2, 10))),
}


@pytest.fixture(scope="module")
def expected():
    return jax.jit(pulled_back(project, COTANGENT))(X, W)


def placed(mesh, layout):
    rows, weights, _ = LAYOUTS[layout]
    return put(X, mesh, *rows), put(W, mesh, *weights)


def assert_runs_on_shards(kernel, step, args, shards, expected):
    compiled = step.lower(*args).compile()
    assert set(collectives_in(compiled)) <= {"all-reduce"}
    assert_close(compiled(*args), expected, 1e-5)
    assert kernel.shards() == {shards}


def test_without_the_runtime_this_backend_is_not_given_its_shard():
    kernel = Projection()
    jax.jit(lambda x, w: kernel.run("bare", x, w))(*placed(make_mesh(), "rows"))[0].block_until_ready()
    assert kernel.shards() == {(X.shape, W.shape)}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", MESH_TYPES)
def test_both_passes_see_their_shard(kind, layout, expected):
    kernel, mesh = Projection(), make_mesh(kind)
    with jax.set_mesh(mesh):
        step = jax.jit(pulled_back(kernel.op, COTANGENT))
        assert_runs_on_shards(kernel, step, placed(mesh, layout), LAYOUTS[layout][2], expected)
    assert kernel.passes() == {"fwd", "bwd"}


@pytest.mark.parametrize("layout", ["columns", "summed"])
@pytest.mark.parametrize("implementation", ["numpy", "xla"])
def test_every_kind_of_mesh_gives_the_same_result_sharding(layout, implementation):
    op, wanted = Projection().op, P("data", None, "tensor" if layout == "columns" else None)
    for kind in MESH_TYPES:
        with jax.set_mesh(mesh := make_mesh(kind)):
            out = jax.jit(lambda x, w: op(x, w, implementation=implementation))(*placed(mesh, layout))
        assert out.sharding.is_equivalent_to(jax.NamedSharding(mesh, wanted), 3), kind
        assert_close(out, project(X, W), 1e-5)


@pytest.mark.parametrize("settings", [{"vjp": False}, {"residuals": None}, {}])
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_plain_jit_with_no_mesh_set(kind, settings, expected):
    kernel = Projection(**settings)
    step = jax.jit(lambda x, w, cotangent: pulled_back(kernel.op, cotangent)(x, w))
    mesh = make_mesh(kind)
    args = *placed(mesh, "summed"), put(COTANGENT, mesh, "data")
    assert_runs_on_shards(kernel, step, args, LAYOUTS["summed"][2], expected)


def test_pjit_under_with_mesh(expected):
    kernel, mesh = Projection(), make_mesh()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        from jax.experimental.pjit import pjit

        with mesh:
            step = pjit(pulled_back(kernel.op, COTANGENT), in_shardings=(P("data"), P(None, "tensor")))
            assert_runs_on_shards(
                kernel, step, (np.asarray(X), np.asarray(W)), LAYOUTS["columns"][2], expected
            )


def test_shardings_that_only_jit_is_told(expected):
    kernel, mesh = Projection(), make_mesh()
    shardings = tuple(x.sharding for x in placed(mesh, "columns"))
    step = jax.jit(pulled_back(kernel.op, COTANGENT), in_shardings=shardings)
    assert_runs_on_shards(kernel, step, (np.asarray(X), np.asarray(W)), LAYOUTS["columns"][2], expected)


@pytest.mark.parametrize("is_set", [True, False])
@pytest.mark.parametrize("kind", MESH_TYPES)
def test_eager_calls_and_gradients(kind, is_set, expected):
    kernel, mesh = Projection(), make_mesh(kind)
    args = placed(mesh, "columns")
    cotangent = put(COTANGENT, mesh, "data", None, "tensor")
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        assert_close(kernel.op(*args), expected[1], 1e-5)
        assert_close(jax.vjp(kernel.op, *args)[1](cotangent), expected[0], 1e-5)
    assert kernel.shards() == {LAYOUTS["columns"][2]}


@pytest.mark.parametrize("kind", MESH_TYPES)
def test_scan_remat_and_vmap_on_a_mesh(kind):
    def model(f):
        def layers(x, ws):
            layer = jax.checkpoint(lambda x, w: (jax.vmap(f, (1, None), 1)(x, w), None))
            return jax.lax.scan(layer, x, ws)[0]

        return jax.jit(pulled_back(layers, COTANGENT[..., :4]))

    kernel, mesh, ws = Projection(), make_mesh(kind), normal(3, (2, 4, 4))
    wanted = model(project)(X, ws)
    with jax.set_mesh(mesh):
        args = put(X, mesh, "data"), put(ws, mesh)
        compiled = model(kernel.op).lower(*args).compile()
    assert set(collectives_in(compiled)) == {"all-reduce"}
    assert_close(compiled(*args), wanted, 1e-5)
    assert all(2 in x and 8 not in x for x, _ in kernel.shards())


@pytest.mark.parametrize("axes", [None, {"batch": "data"}])
@pytest.mark.parametrize("batched_weights", [False, True])
@pytest.mark.parametrize("kind", MESH_TYPES)
def test_vmap_over_a_split_dimension(kind, batched_weights, axes):
    kernel, mesh = Projection(), make_mesh(kind)
    x, w = normal(4, (8, 12, 4)), normal(3, (8, 4, 10)) if batched_weights else W
    cotangent, in_axes = np.asarray(normal(5, (8, 12, 10))), (0, 0 if batched_weights else None)
    wanted = jax.jit(pulled_back(jax.vmap(project, in_axes), cotangent))(x, w)
    args = put(x, mesh, "data"), put(w, mesh, *["data"] * batched_weights)
    with jax.set_mesh(mesh), shunter.options(axes=axes):
        compiled = jax.jit(pulled_back(jax.vmap(kernel.op, in_axes), cotangent)).lower(*args).compile()
    assert_close(compiled(*args), wanted, 1e-5)
    if axes is None or kind != "auto":
        assert set(collectives_in(compiled)) <= {"all-reduce"}
        assert kernel.shards() == {((12, 4) if batched_weights else (2, 12, 4), (4, 10))}


def test_vmap_with_a_named_mesh_axis_and_named_axes(expected):
    kernel, mesh = Projection(), make_mesh()
    step = jax.jit(pulled_back(jax.vmap(kernel.op, (0, None), spmd_axis_name="data"), COTANGENT))
    with jax.set_mesh(mesh), shunter.options(axes={"batch": "data", "n": "tensor"}):
        assert_runs_on_shards(kernel, step, placed(mesh, "columns"), LAYOUTS["columns"][2], expected)


@pytest.mark.parametrize("kind", MESH_TYPES)
def test_the_gradient_of_a_jitted_function_that_holds_a_kernel_and_a_reference(kind):
    def model(f, g):
        return pulled_back(jax.jit(lambda x, w: f(x, w) * g(x, w)), COTANGENT)

    op, mesh = Projection().op, make_mesh(kind)
    wanted = jax.jit(model(project, project))(X, W)
    with jax.set_mesh(mesh):
        assert_close(
            model(op, lambda x, w: op(x, w, implementation="xla"))(*placed(mesh, "rows")), wanted, 1e-5
        )


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("vjp", [True, False])
def test_the_gradient_inside_shard_map_has_no_more_collectives_than_the_reference(vjp, check_vma, expected):
    kernel, mesh = Projection(vjp), make_mesh()

    def step(f):
        specs = {"in_specs": (P("data"), P(None, "tensor")), "out_specs": P("data", None, "tensor")}
        return jax.jit(pulled_back(jax.shard_map(f, mesh=mesh, **specs, check_vma=check_vma), COTANGENT))

    args = placed(mesh, "columns")
    assert_runs_on_shards(kernel, step(kernel.op), args, LAYOUTS["columns"][2], expected)
    ours, plain = (collectives_in(step(f).lower(*args).compile()) for f in (kernel.op, project))
    assert len(ours) <= len(plain)


@pytest.mark.parametrize("kind", MESH_TYPES)
def test_inside_a_shard_map_over_some_of_the_axes(kind, expected):
    kernel, mesh = Projection(), make_mesh(kind)
    mapped = jax.shard_map(kernel.op, in_specs=(P("data"), P()), out_specs=P("data"), axis_names={"data"})
    with jax.set_mesh(mesh), shunter.options(axes={"n": "tensor"}):
        step = jax.jit(pulled_back(mapped, COTANGENT))
        assert_runs_on_shards(kernel, step, placed(mesh, "columns"), LAYOUTS["columns"][2], expected)


@pytest.mark.parametrize("kind", MESH_TYPES)
def test_fsdp_gathers_the_weight_and_not_the_rows(kind, expected):
    kernel, mesh = Projection(), make_mesh(kind)
    args = put(X, mesh, "data"), put(W, mesh, "data")
    with jax.set_mesh(mesh):
        step = jax.jit(pulled_back(kernel.op, COTANGENT))
        assert_close(step(*args), expected, 1e-5)
        report = shunter.explain(step, *args)
    assert kernel.shards() == {((2, 6, 4), (4, 10))}
    assert {c.shape for c in report.collectives if c.kind == "all-gather"} == {"f32[4,10]"}
    assert not report.warnings


@pytest.mark.parametrize("kind", MESH_TYPES)
def test_a_dimension_outside_split_is_gathered_and_reported(kind, expected):
    kernel, mesh = Projection(split=""), make_mesh(kind)
    with jax.set_mesh(mesh):
        step, args = jax.jit(pulled_back(kernel.op, COTANGENT)), placed(mesh, "summed")
        assert_close(step(*args), expected, 1e-5)
        problems = [finding.problem for finding in shunter.explain(step, *args).warnings]
    assert kernel.shards() == {((2, 6, 4), (4, 10))}
    assert any("dimension 'k' of operand 0 is gathered over tensor" in problem for problem in problems)


@pytest.mark.parametrize("kind", MESH_TYPES)
@pytest.mark.parametrize("takes", ["only shards", "only whole arrays"])
def test_supports_is_asked_about_the_shard(kind, takes, expected):
    rows = 2 if takes == "only shards" else 8
    kernel, mesh = (
        Projection(supports=lambda x, w: None if x.shape[0] == rows else "not those rows"),
        make_mesh(kind),
    )
    with jax.set_mesh(mesh):
        step, args = jax.jit(pulled_back(kernel.op, COTANGENT)), placed(mesh, "rows")
        assert_close(step(*args), expected, 1e-5)
        (row,) = shunter.explain(step, *args).kernels
    assert kernel.shards() == ({((2, 6, 4), (4, 10))} if takes == "only shards" else set())
    assert row.implementation == ("numpy" if takes == "only shards" else "xla")
    assert row.shard_shapes[0] == "float32[2,6,4]"


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("groups", [1, 2, 8])
def test_entries_that_groups_share_when_there_are_more_shards_than_entries(kind, groups):
    def reference(x, scale):
        return jnp.sin(x) * jnp.repeat(scale, x.shape[1] // scale.shape[0], total_repeat_length=x.shape[1])

    seen = set()

    def numpy(x, scale):
        seen.add((x.shape, scale.shape))
        return np.sin(x) * np.repeat(scale, x.shape[1] // scale.shape[0])

    op = shunter.kernel(reference, rule="rows heads, heads? -> rows heads", split="rows heads")
    op.register("numpy", lambda x, scale: in_numpy(numpy, x, x, scale))
    x, scale, cotangent = normal(0, (6, 16)), normal(1, (groups,)), np.asarray(normal(2, (6, 16)))
    wanted = jax.jit(pulled_back(reference, cotangent))(x, scale)
    with jax.set_mesh(mesh := make_mesh(kind, (2, 4))):
        args = put(x, mesh, "data", "tensor"), put(scale, mesh, *["tensor"] * (groups == 8))
        assert_close(jax.jit(pulled_back(op, cotangent))(*args), wanted, 1e-5)
    assert seen == {((3, 4), (max(groups // 4, 1),))}


def test_sizes_that_no_split_fits_are_right_and_both_are_named():
    q, kv = normal(0, (2, 8, 12, 8)), normal(1, (2, 8, 3, 8))
    wanted = jax.nn.dot_product_attention(q, kv, kv)
    op = shunter.kernel(
        jax.nn.dot_product_attention,
        rule="b t h d, b t h? d, b t h? d -> b t h d",
        split="b h",
        name="attend",
    )
    op.register("again", jax.nn.dot_product_attention)
    with jax.set_mesh(mesh := make_mesh("explicit", (2, 4))):
        args = put(q, mesh, "data", None, "tensor"), *[put(kv, mesh, "data")] * 2
        assert_close(op(*args), wanted, 1e-5)
        assert "4 shards do not fit its sizes 12 and 3" in shunter.explain(op, *args).warnings[0].problem


def test_named_axes_need_no_callback_into_python_so_the_program_can_be_cached(expected):
    kernel, mesh = Projection(), make_mesh()
    step, args = jax.jit(pulled_back(kernel.op, COTANGENT)), placed(mesh, "columns")
    with jax.set_mesh(mesh):
        assert "CustomSPMDPartitioning" in step.lower(*args).as_text()
        with shunter.options(axes={"batch": "data", "n": "tensor"}):
            assert "CustomSPMDPartitioning" not in step.lower(*args).as_text()
            assert_runs_on_shards(kernel, step, args, LAYOUTS["columns"][2], expected)
        with (
            shunter.options(axes={"batch": "rows"}),
            pytest.raises(ValueError, match="splits 'batch' over 'rows'"),
        ):
            step.lower(*args)


@pytest.mark.parametrize("on_mesh", [False, True])
def test_the_persistent_cache_serves_a_program_that_is_traced_again(on_mesh, tmp_path):
    from jax.experimental.compilation_cache import compilation_cache

    def compile_afresh():
        op = shunter.kernel(project, rule="... k, k n -> ... n", split="k n")
        op.register("again", project)
        args = placed(make_mesh(), "rows") if on_mesh else (X, W)
        with shunter.options(axes={"batch": "data"} if on_mesh else None):
            compiled = jax.jit(pulled_back(op, COTANGENT)).lower(*args).compile()
        return shunter.explain(compiled).summary(), sorted(tmp_path.glob("jit_loss*"))

    settings = {"jax_compilation_cache_dir": str(tmp_path), "jax_persistent_cache_min_compile_time_secs": 0}
    before = {name: getattr(jax.config, name) for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        first, second = compile_afresh(), compile_afresh()
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
    assert first == second
    assert first[0] == "project=again" and len(first[1]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_any_mesh_and_any_splits_give_the_values_of_the_reference(seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    sizes, names = pick((2, 2, 2), (3, 2, 1), (1, 2, 4), (2, 3, 1), (1, 1, 1)), ("a", "b", "c")
    types = [pick(*MESH_TYPES["mixed"]) for _ in names] if seed % 2 else [pick(*MESH_TYPES["mixed"])] * 3
    mesh = jax.make_mesh(sizes, names, tuple(types), devices=jax.devices()[: np.prod(sizes)])

    def scattered(array):
        spec = [()] * array.ndim
        for axis in random.permutation(names).tolist():
            at = random.integers(array.ndim + 1)
            if at < array.ndim and array.shape[at] % np.prod([mesh.shape[a] for a in (*spec[at], axis)]) == 0:
                spec[at] += (axis,)
        return put(array, mesh, *(axes or None for axes in spec))

    rows, k, n = pick((), (12,), (1, 8), (6, 4)), pick(1, 6, 8), pick(3, 24)
    x, w, cotangent = normal(0, (*rows, k)), normal(1, (k, n)), np.asarray(normal(2, (*rows, n)))
    kernel = Projection(pick(True, True, False), pick("... k, k n", None), pick("", "k", "n", "k n"))
    expected, args = jax.jit(pulled_back(project, cotangent))(x, w), (scattered(x), scattered(w))
    op = pick(kernel.op, jax.checkpoint(kernel.op), jax.vmap(kernel.op, (0, None)) if rows else kernel.op)
    with jax.set_mesh(mesh), shunter.options(axes=pick(None, None, {"batch": "a", "k": "a", "n": "c"})):
        assert_close(jax.jit(pulled_back(op, cotangent))(*args), expected, 1e-5)
    assert kernel.seen


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_scan_keeps_the_shard_of_each_layers_weight_and_not_what_it_gathered(kind):
    op, mesh = Projection().op, make_mesh(kind, (8, 1))

    def loss(ws, x):
        return jax.lax.scan(lambda x, w: (op(x, jnp.sin(w)), None), x, ws)[0].sum()

    ws, x = (
        put(np.ones((32, 64, 64), np.float32), mesh, None, "data"),
        put(np.ones((8, 64), np.float32), mesh, "data"),
    )
    with jax.set_mesh(mesh), shunter.options(axes={"batch": "data"}):
        compiled = jax.jit(jax.grad(loss)).lower(ws, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < ws.nbytes / 2
