"""A wrong rule, a wrong backend and a wrong call each get an error that says what is wrong."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import shunter
from tests.runtime.kernel.opaque import Projection, make_mesh, project, put
from tests.support.numerics import normal

X, W = normal(0, (8, 4)), normal(1, (4, 6))
RULE = "... k, k n -> ... n"


@pytest.mark.parametrize(
    ("rule", "split", "message"),
    [
        ("... k, k n", "", "needs one '->'"),
        ("k k -> k", "", "Dimension 'k' appears twice"),
        ("(a b) -> a", "", r"'\(a' in '\(a b\)' is not a dimension"),
        ("k -> ... k", "", "no operand does"),
        (RULE, "m", "split= of project names dimension 'm'"),
    ],
)
def test_a_malformed_rule(rule, split, message):
    with pytest.raises(ValueError, match=message):
        shunter.kernel(project, rule, split)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("... k, n k -> ... n", "dimension 'k' is 4 in operand 0 and 6 in operand 1"),
        ("... k, k n -> ... k", "dimension 'k' is 4 in operand 0 and 6 in result 0"),
        ("... k, k -> ... k", r"operand 1 has shape \(4, 6\), which does not fit the dimensions 'k'"),
        ("... k -> ... k", r"it describes 1 operand\(s\), and there are 2"),
        ("... k, k n -> ... n, n", r"it describes 2 result\(s\), and there are 1"),
    ],
)
def test_a_rule_that_does_not_fit_the_call_names_the_dimension(rule, message):
    with pytest.raises(ValueError, match=message):
        shunter.kernel(project, rule)(X, W)


@pytest.mark.parametrize(
    ("forward", "error", "message"),
    [
        (
            lambda x, w: project(x, w)[:, :5],
            ValueError,
            r"result 0 the shape \(8, 5\), but dimension 'n' must be 6",
        ),
        (lambda x, w: project(x, w).ravel(), ValueError, r"must have the dimensions \(0 of '...', 'n'\)"),
        (
            lambda x, w: project(x, w).astype(jnp.bfloat16),
            TypeError,
            "the dtype bfloat16, and the op's is float32",
        ),
        (lambda x, w: (project(x, w), x), ValueError, r"and the op returns \(float32\[8,6\]\)"),
    ],
)
def test_a_wrong_result(forward, error, message):
    op = shunter.kernel(project, RULE)
    op.register("wrong", forward)
    with pytest.raises(error, match=message):
        op(X, W)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_backend_that_returns_the_whole_shape_from_a_shard(kind):
    op = shunter.kernel(project, RULE)
    op.register("wrong", lambda x, w: jnp.zeros((8, 6)))
    message = r"dimension 0 of '...' must be 2. A backend sees one shard"
    with jax.set_mesh(mesh := make_mesh(kind)), pytest.raises(Exception, match=message):
        jax.jit(op)(put(X, mesh, "data"), W)


@pytest.mark.parametrize(
    ("bwd", "message"),
    [
        (
            lambda saved, g: (saved[0], saved[1].T),
            r"operand 1 the shape \(6, 4\), but dimension 'k' must be 4",
        ),
        (lambda saved, g: saved[0], "a gradient, or None, for each of the 2 operands"),
    ],
)
def test_a_wrong_gradient(bwd, message):
    op = shunter.kernel(project, RULE)
    op.register("wrong", project, vjp=(lambda x, w: (project(x, w), (x, w)), bwd))
    with pytest.raises((TypeError, ValueError), match=message):
        jax.grad(lambda x: op(x, W).sum())(X)


def test_wrong_arguments():
    op = shunter.kernel(lambda x, **_: x, "... -> ...", name="same")
    with pytest.raises(TypeError, match="'bias' of same is static, so it must be hashable"):
        op(X, bias=W)
    with pytest.raises(TypeError, match="Operand 0 of same is a str"):
        op("text")
    with pytest.raises(ValueError, match="Unknown platform 'nvidia'"):
        op.register("mine", jnp.sin, platform="nvidia")
    op.register("mine", jnp.sin, supports=lambda x: True)
    with pytest.raises(TypeError, match=r"returned True\. Return None if it can serve"):
        op(X)


def test_check_backend_passes_a_right_backend_on_every_split():
    kernel = Projection()
    errors = shunter.check_backend(kernel.op, "numpy", X, W)
    assert list(errors) == ["whole", "split along 0 of '...'", "split along 'k'", "split along 'n'"]
    assert max(errors.values()) < 1e-5
    assert kernel.shards() == {((8, 4), (4, 6)), ((4, 4), (4, 6)), ((8, 2), (2, 6)), ((8, 4), (4, 3))}


@pytest.mark.slow
def test_check_backend_takes_a_built_in_op():
    query = normal(0, (2, 8, 2, 4))
    errors = shunter.check_backend(shunter.ops.attention, "xla", query, query, query, is_causal=True)
    assert list(errors) == ["whole", "split along 'batch'", "split along 'heads'"]


@pytest.mark.parametrize(
    ("forward", "scale", "message"),
    [
        (lambda x: jnp.sin(x) * 1.001, 1.0, "result 0 differs"),
        (lambda x: jnp.sin(x).at[0, 0].set(jnp.nan), 1.0, "result 0 differs from the reference's by inf"),
        (jnp.sin, 1.001, "the gradient of operand 0 differs"),
    ],
)
def test_check_backend_finds_a_wrong_value_or_gradient(forward, scale, message):
    op = shunter.kernel(jnp.sin, "... -> ...")
    op.register("wrong", forward, vjp=(lambda x: (forward(x), x), lambda x, g: (scale * g * jnp.cos(x),)))
    with pytest.raises(AssertionError, match=message):
        shunter.check_backend(op, "wrong", X)


@pytest.mark.parametrize("devices", [1, 8])
def test_check_backend_names_a_dimension_that_must_not_be_split(devices, monkeypatch):
    present = jax.local_devices()[:devices]
    monkeypatch.setattr(jax, "local_devices", lambda **_: present)
    op = shunter.kernel(jax.nn.softmax, "rows classes -> rows classes", split="rows classes")
    op.register("again", jax.nn.softmax)
    with pytest.raises(
        AssertionError, match=r"dimension 'classes' split.*must not let that dimension be split"
    ):
        shunter.check_backend(op, "again", X)


def test_an_array_that_is_no_operand_is_refused_and_not_frozen():
    op, x = shunter.kernel(lambda x, f: f(x), "... -> ...", name="apply"), jnp.ones(4)
    op.register("mine", lambda x, f: f(x))
    with pytest.raises(TypeError, match="closes over a traced array"):
        jax.jit(jax.grad(lambda w: op(x, f=lambda x: x * w).sum()))(2.0)
    with pytest.raises(TypeError, match="holds arrays"):
        op(x, f=nnx.PReLU())


def test_equal_tuples_of_other_types_are_other_calls():
    op = shunter.kernel(lambda x, by: x * jnp.asarray(by), "n -> n", name="scale")
    assert [op(jnp.arange(2), by=by).dtype for by in ((1, 2), (1.0, 2.0))] == [jnp.int32, jnp.float32]


def test_a_result_that_groups_share_cannot_be_split():
    with pytest.raises(ValueError, match=r"has 'h\?', so split= cannot name 'h'"):
        shunter.kernel(lambda q, k: (q, k), "h d, h? d -> h d, h? d", "h")
