"""Attention over a sequence that is split among devices, against `jax.nn` on one device."""

import collections
import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import shunter
from shunter import ops
from tests.support.numerics import assert_close, normal, with_gradients

LENGTH = 16
TOKENS = P(("data", "fsdp"), "context")
AXES = {"batch": ("data", "fsdp"), "length": "context", "heads": "tensor"}


def inputs(rows=2, heads=8, key_heads=4, length=LENGTH, keys=None):
    shapes = [(length, heads), (keys or length, key_heads), (keys or length, key_heads)]
    return [normal(seed, (rows, *shape, 8)) for seed, shape in enumerate(shapes)]


def documents(rows, length=LENGTH):
    """Their ends fall inside the devices' pieces, and differ from row to row."""
    return (np.arange(length) + 2 * np.arange(rows)[:, None]) // 7


def packed(query, key, value, **options):
    return ops.attention(
        query, key, value, is_causal=True, segment_ids=documents(*query.shape[:2]), **options
    )


def stock_packed(query, key, value, **options):
    ids = documents(*query.shape[:2])
    mask = ids[:, None, :, None] == ids[:, None, None, :]
    return jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=True, **options)


def spread(arrays, mesh, spec=TOKENS):
    def put(x):
        heads = "tensor" if x.shape[2] % mesh.shape.get("tensor", x.size + 1) == 0 else None
        return jax.device_put(x, NamedSharding(mesh, P(*spec, heads)))

    return [put(x) for x in arrays]


def compiled_gradient(fn, *arrays):
    return jax.jit(lambda *xs: jax.vjp(fn, *xs)[1](xs[0])).lower(*arrays).compile()


def collectives(compiled):
    kinds = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"
    return collections.Counter(re.findall(rf" ({kinds})(?:-start)?\(", compiled.as_text()))


@pytest.mark.parametrize(
    ("axis_types", "scope"),
    [
        (AxisType.Auto, lambda mesh: [jax.set_mesh(mesh)]),
        (AxisType.Auto, lambda mesh: []),
        (AxisType.Auto, lambda mesh: [jax.set_mesh(mesh), shunter.options(axes=AXES)]),
        (AxisType.Explicit, lambda mesh: [jax.set_mesh(mesh)]),
        ({"context": AxisType.Explicit}, lambda mesh: [jax.set_mesh(mesh)]),
        ({"data": AxisType.Explicit}, lambda mesh: [jax.set_mesh(mesh)]),
    ],
    ids=["auto", "no mesh set", "named axes", "explicit", "explicit context", "explicit data"],
)
def test_every_kind_of_mesh_exchanges_and_gathers_nothing(axis_types, scope):
    mesh = shunter.mesh(data=2, context=2, tensor=2, axis_types=axis_types)
    expected = jax.jit(lambda *xs: jax.vjp(stock_packed, *xs)[1](xs[0]))(*inputs()), stock_packed(*inputs())
    arrays = spread(inputs(), mesh)
    with contextlib.ExitStack() as stack:
        for manager in scope(mesh):
            stack.enter_context(manager)
        gradient = compiled_gradient(packed, *arrays)
        out = packed(*arrays)
    assert_close((gradient(*arrays), out), expected, 1e-5)
    assert out.sharding.is_equivalent_to(arrays[0].sharding, 4)
    assert set(collectives(gradient)) == {"all-to-all"}


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        ({"heads": 8, "key_heads": 2}, {"context": 8}),
        ({"heads": 12, "key_heads": 3}, {"context": 4, "tensor": 2}),
        ({"heads": 8, "key_heads": 1}, {"context": 2, "tensor": 4}),
        ({"heads": 1, "key_heads": 1, "rows": 1}, {"context": 4, "tensor": 2}),
        ({"heads": 3, "key_heads": 3, "rows": 8}, {"context": 4, "data": 2}),
    ],
    ids=["copied keys", "padded heads", "fewer keys than tensor shards", "one head", "split rows"],
)
def test_heads_that_do_not_go_round(shape, sizes):
    mesh, arrays = shunter.mesh(**sizes), inputs(**shape)
    bias = normal(5, (1, shape["heads"], LENGTH, LENGTH))
    expected = with_gradients(lambda q, k, v, bias: stock_packed(q, k, v, bias=bias), *arrays, bias)
    actual = with_gradients(lambda q, k, v, bias: packed(q, k, v, bias=bias), *spread(arrays, mesh), bias)
    assert_close(actual, expected, 1e-5)


OTHER_ARGUMENTS = {
    "bias": np.random.default_rng(0).standard_normal((LENGTH, LENGTH), np.float32),
    "mask": np.random.default_rng(1).random((2, 8, LENGTH, LENGTH)) < 0.8,
    "query_seq_lengths": np.array([5, 14]),
    "key_value_seq_lengths": np.array([9, 16]),
    "local_window_size": (6, 5),
    "soft_cap": 2.0,
    "dropout_rate": 0.25,
}


@functools.cache
def with_everything_on_one_device():
    attend = functools.partial(ops.attention, **OTHER_ARGUMENTS, dropout_rng=jax.random.key(3))
    return attend, with_gradients(functools.partial(attend, segment_ids=documents(2)), *inputs())


def test_masks_and_dropout_do_not_depend_on_the_split():
    attend, expected = with_everything_on_one_device()
    arrays = spread(inputs(), shunter.mesh(context=4, tensor=2))
    assert_close(with_gradients(functools.partial(attend, segment_ids=documents(2)), *arrays), expected, 1e-5)


@pytest.mark.parametrize(
    ("sizes", "axis_types"),
    [
        ({"data": 2, "tensor": 4}, AxisType.Auto),
        ({"context": 4, "tensor": 2}, AxisType.Explicit),
        ({"data": 2, "context": 2, "tensor": 2}, {"context": AxisType.Explicit}),
    ],
)
def test_sinks_and_the_logsumexp_do_not_depend_on_the_split(sizes, axis_types):
    def attend(query, key, value, sinks):
        return packed(query, key, value, sinks=sinks, return_residual=True)

    expected, mesh = (
        with_gradients(attend, *inputs(), normal(4, 8)),
        shunter.mesh(**sizes, axis_types=axis_types),
    )
    arrays = spread(inputs(), mesh, P(*(axis if axis in sizes else None for axis in ("data", "context"))))

    def both_passes(cotangents, *args):
        results, pull_back = jax.vjp(attend, *args)
        return results, pull_back(jax.tree.map(lambda like, x: 0 * like + x, results, cotangents))

    cotangents = tuple(
        normal(99 + i, x.shape, jnp.bfloat16).astype(x.dtype) for i, x in enumerate(expected[0])
    )
    with jax.set_mesh(mesh):
        assert_close(jax.jit(both_passes)(jax.device_get(cotangents), *arrays, normal(4, 8)), expected, 1e-5)


def test_inside_the_callers_shard_map():
    attend, expected = with_everything_on_one_device()

    @jax.shard_map(mesh=shunter.mesh(seq=8), in_specs=P(None, "seq"), out_specs=P(None, "seq"))
    def on_pieces(ids, *pieces):
        return attend(*pieces, segment_ids=ids, context_axis="seq")

    assert_close(with_gradients(functools.partial(on_pieces, documents(2)), *inputs()), expected, 1e-5)
    with pytest.raises(ValueError, match="in no shard_map over that axis"):
        ops.attention(*inputs(), context_axis="seq")


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(("axis", "named"), [("context", None), ("seq", {"length": "seq"})])
def test_pieces_never_attend_to_themselves_alone_unasked(axis, named, check_vma):
    def on_pieces(**options):
        specs = {"in_specs": P(None, axis), "out_specs": P(None, axis), "check_vma": check_vma}
        attend = functools.partial(ops.attention, **options)
        return jax.jit(jax.shard_map(attend, mesh=shunter.mesh(**{axis: 8}), **specs))(*inputs())

    with shunter.options(axes=named), pytest.raises(ValueError, match=f"context_axis='{axis}'"):
        on_pieces()
    alone = jax.nn.dot_product_attention(*inputs(), mask=np.kron(np.eye(8), np.ones((2, 2))) > 0)
    assert_close(on_pieces(context_axis=()), alone, 1e-5)
    with shunter.options(axes={"length": None}):
        assert_close(on_pieces(), alone, 1e-5)


def test_pieces_of_the_queries_may_attend_to_whole_keys_if_positions_do_not_matter():
    def attend(**options):
        specs = {"in_specs": (P(None, "context"), P(), P()), "out_specs": P(None, "context")}
        on_pieces = functools.partial(ops.attention, **options)
        return jax.jit(jax.shard_map(on_pieces, mesh=shunter.mesh(context=8), **specs))(*inputs())

    assert_close(attend(), jax.nn.dot_product_attention(*inputs()), 1e-5)
    with pytest.raises(ValueError, match="cannot tell whether it has a whole one"):
        attend(is_causal=True)


@pytest.mark.parametrize(("length", "keys"), [(16, 5), (5, 16)])
def test_length_that_does_not_divide(length, keys):
    arrays = inputs(length=length, keys=keys)
    expected = with_gradients(jax.nn.dot_product_attention, *arrays)
    with jax.set_mesh(shunter.mesh(context=8)):
        assert_close(with_gradients(ops.attention, *inputs(length=length, keys=keys)), expected, 1e-5)


def test_axis_of_any_name_under_scan_remat_and_vmap():
    def stacked(attend, *arrays):
        def layer(query, _):
            return jax.checkpoint(jax.vmap(lambda q: attend(q, *arrays[1:])))(query), None

        return jax.lax.scan(layer, jnp.stack([arrays[0], -arrays[0]]), length=2)[0]

    expected = with_gradients(functools.partial(stacked, stock_packed), *inputs())
    arrays = spread(inputs(), shunter.mesh(seq=8), P(None, "seq"))
    with shunter.options(axes={"length": "seq"}):
        assert_close(with_gradients(functools.partial(stacked, packed), *arrays), expected, 1e-5)
        assert set(collectives(compiled_gradient(packed, *arrays))) == {"all-to-all"}


def test_memory_falls_with_the_number_of_devices():
    def bytes_on_each(devices):
        sharding = NamedSharding(shunter.mesh(context=devices, devices=jax.devices()[:devices]), TOKENS)
        array = jax.ShapeDtypeStruct((1, 4096, 8, 64), jnp.float32, sharding=sharding)
        return compiled_gradient(packed, array, array, array).memory_analysis().temp_size_in_bytes

    assert bytes_on_each(8) < 0.3 * bytes_on_each(2)
