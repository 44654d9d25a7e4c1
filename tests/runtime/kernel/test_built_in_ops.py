"""On eight devices, each op's backend sees only its shard, forward and backward, and nothing is gathered."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shunter
from shunter import ops
from shunter.runtime.kernel import op as op_module
from shunter.runtime.kernel.backend import Backend
from tests.runtime.kernel.opaque import collectives_in, in_numpy, make_mesh, put
from tests.support.numerics import assert_close, normal

ROWS, HEADS = ("data",), ("data", None, "tensor")
COLUMNS, FIRST = (None, "tensor"), ("tensor",)
LABELS = jnp.arange(32).reshape(8, 4) % 12

# Each operand's shape and spec, then the shards of the first operands.
CASES = {
    "attention": (
        functools.partial(ops.attention, is_causal=True),
        [((8, 4, 4, 8), HEADS), ((8, 4, 2, 8), HEADS), ((8, 4, 2, 8), HEADS)],
        [(2, 4, 2, 8), (2, 4, 1, 8), (2, 4, 1, 8)],
    ),
    "attention with more shards than key heads": (
        ops.attention,
        [((8, 4, 4, 8), HEADS), ((8, 4, 1, 8), ROWS), ((8, 4, 1, 8), ROWS)],
        [(2, 4, 2, 8), (2, 4, 1, 8), (2, 4, 1, 8)],
    ),
    "rms_norm": (
        lambda x, scale, residual: ops.rms_norm(x, scale, residual=residual)[0],
        [((8, 4, 16), ("data", "tensor")), ((16,), ()), ((8, 4, 16), ("data", "tensor"))],
        [(2, 2, 16), (16,), (2, 2, 16)],
    ),
    "layer_norm": (
        lambda x, scale, bias, residual: ops.layer_norm(x, scale, bias, residual=residual)[0],
        [((8, 4, 16), ROWS), ((16,), ()), ((16,), ()), ((8, 4, 16), ROWS)],
        [(2, 4, 16), (16,), (16,), (2, 4, 16)],
    ),
    "linear": (ops.linear, [((8, 4, 16), ROWS), ((16, 6), COLUMNS)], [(2, 4, 16), (16, 3)]),
    "gated_mlp": (
        lambda x, gate, up, down, bias: ops.gated_mlp(x, gate, up, down, up_bias=bias),
        [((8, 4, 16), ROWS), ((16, 6), COLUMNS), ((16, 6), COLUMNS), ((6, 16), FIRST), ((6,), FIRST)],
        [(2, 4, 16), (16, 3), (16, 3), (3, 16), (3,)],
    ),
    "linear_cross_entropy": (
        lambda hidden, table: ops.linear_cross_entropy(hidden, table, LABELS),
        [((8, 4, 16), ROWS), ((12, 16), FIRST)],
        [(2, 4, 16), (6, 16)],
    ),
    "linear_cross_entropy of each token": (
        lambda hidden, table: ops.linear_cross_entropy(hidden, table, LABELS, reduction="none"),
        [((8, 4, 16), ROWS), ((12, 16), FIRST)],
        [(2, 4, 16), (6, 16)],
    ),
}


def spy_on(backend, seen):
    """The backend, with its floats sent through NumPy, where XLA cannot see and their shapes are noted."""
    code = backend.code

    def watched(name, tree):
        leaves, structure = jax.tree.flatten(tree)
        floats = {i: x for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.floating)}

        def note(*arrays):
            seen[name] = [array.shape for array in arrays]
            return list(map(np.copy, arrays))

        returned = in_numpy(note, list(floats.values()), *floats.values())
        return structure.unflatten(
            (dict(enumerate(leaves)) | dict(zip(floats, returned, strict=True))).values()
        )

    def plain_bwd(operands, cotangents, **static):
        gradients = jax.vjp(functools.partial(code.forward, **static), *operands)[1](cotangents)
        return [None if g is None or g.dtype == jax.dtypes.float0 else g for g in gradients]

    fwd, bwd = code.vjp or (
        lambda *operands, **static: (code.forward(*operands, **static), operands),
        plain_bwd,
    )
    vjp = (
        lambda *operands, **static: fwd(*watched("fwd", operands), **static),
        lambda *args, **static: watched("bwd", tuple(bwd(*args, **static))),
    )
    given = {field.name: getattr(code, field.name) for field in dataclasses.fields(code)} | {"vjp": vjp}
    return Backend("spy", given.pop("forward"), given, priority=9)


@pytest.mark.parametrize(
    "route", ["auto", *(pytest.param(route, marks=pytest.mark.slow) for route in ("explicit", "named axes"))]
)
@pytest.mark.parametrize("name", CASES)
def test_each_backend_sees_only_its_shard(name, route, monkeypatch):
    fn, operands, shards = CASES[name]
    arrays = [normal(seed, shape, scale=0.5) for seed, (shape, _) in enumerate(operands)]
    cotangent = np.asarray(normal(9, jax.eval_shape(fn, *arrays).shape))

    def step():
        return jax.jit(jax.value_and_grad(lambda arrays: (fn(*arrays) * cotangent).sum()))

    expected, seen = step()(arrays), {}
    spies, request = functools.cache(lambda backend: spy_on(backend, seen)), op_module._request

    def with_a_spy(rule, backends, *rest):
        plain = [b for b in backends if b.name == "xla" and (b.code.vjp or b.is_reference)][-1]
        return request(rule, (*backends, spies(plain)), *rest)

    monkeypatch.setattr(op_module, "_request", with_a_spy)
    mesh = make_mesh("explicit" if route == "explicit" else "auto")
    axes = {"batch": "data"} | dict.fromkeys(["heads", "hidden", "vocab", "out"], "tensor")
    axes |= {"length": "tensor"} if name == "rms_norm" else {}
    placed = [put(array, mesh, *spec) for array, (_, spec) in zip(arrays, operands, strict=True)]
    with jax.set_mesh(mesh), shunter.options(axes=axes if route == "named axes" else None):
        compiled = step().lower(placed).compile()
    assert set(collectives_in(compiled)) == {"all-reduce"}
    assert_close(compiled(placed), expected, 2e-5)
    assert seen["fwd"][: len(shards)] == seen["bwd"][: len(shards)] == shards


@pytest.mark.slow
@pytest.mark.parametrize("inside", ["jit", "vmap over an axis"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_backend_with_its_own_collectives_and_a_weight_that_fsdp_splits(reduction, inside):
    def loss(hidden, table, labels):
        fn = functools.partial(ops.linear_cross_entropy, reduction=reduction)
        return ((fn if inside == "jit" else jax.vmap(fn, (0, None, 0)))(hidden, table, labels) ** 2).sum()

    step, hidden, table = (
        jax.jit(jax.value_and_grad(loss, (0, 1))),
        normal(0, (8, 4, 16)),
        normal(1, (12, 16)),
    )
    expected = step(hidden, table, LABELS)
    with jax.set_mesh(mesh := make_mesh("explicit")):
        spec = ("tensor", "data") if inside == "jit" else ("tensor",)
        args = put(hidden, mesh, "data"), put(table, mesh, *spec), put(LABELS, mesh, "data")
        compiled = step.lower(*args).compile()
    assert_close(compiled(*args), expected, 2e-5)
    assert {c.shape for c in shunter.explain(compiled).collectives if c.kind == "all-gather"} <= {"f32[6,16]"}
