import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import P
from jax.sharding import AxisType

import shunter


class Tied(nnx.Module):
    def __init__(self, **metadata):
        rngs = nnx.Rngs(0)
        self.up = nnx.Linear(4, 16, rngs=rngs)
        self.down = nnx.Linear(16, 4, rngs=rngs, kernel_metadata=metadata)
        self.again = self.up
        self.dropout = nnx.Dropout(0.5, rngs=rngs)


@pytest.fixture
def mesh():
    return shunter.mesh(fsdp=4, tensor=2)


def test_made_shard_by_shard_equals_made_whole(mesh):
    whole = Tied()
    for model in shunter.shard(whole, mesh), shunter.shard(Tied, mesh):
        assert model.again is model.up
        assert jax.tree.structure(nnx.split(model)) == jax.tree.structure(nnx.split(whole))
        assert model.up.kernel.sharding.spec == P(None, "fsdp")
        assert model.down.kernel.sharding.spec == P("fsdp", None)
        assert model.up.bias.sharding.is_fully_replicated
        assert model.dropout.rngs.key.sharding.mesh == mesh
        np.testing.assert_allclose(model.down.kernel[...], whole.down.kernel[...], rtol=1e-6)
    assert len(whole.up.kernel.sharding.device_set) == 1


def test_rules_come_before_nnx_metadata(mesh):
    def make():
        return Tied(out_sharding=("mlp", None), sharding_rules=(("mlp", "tensor"),))

    assert shunter.shard(make, mesh).down.kernel.sharding.spec == P("tensor", None)
    ruled = shunter.shard(make, mesh, rules={"down.kernel": P(None, "tensor"), "*/kernel": P()})
    assert ruled.down.kernel.sharding.spec == P(None, "tensor")
    assert ruled.up.kernel.sharding.is_fully_replicated


def test_linen_rules_metadata_and_logical_names(mesh):
    init = linen.initializers.normal()
    module = linen.Sequential(
        [
            linen.Dense(8, kernel_init=linen.with_partitioning(init, (None, "tensor"))),
            linen.Dense(8, kernel_init=linen.with_logical_partitioning(init, ("mlp", "embed"))),
            linen.Dense(8),
        ]
    )
    with linen.logical_axis_rules([("mlp", "tensor")]):
        variables = shunter.shard(
            lambda: module.init(jax.random.key(0), jnp.ones((1, 8))),
            mesh,
            rules={"layers_2/bias": P("tensor")},
        )
    params = variables["params"]
    assert params["layers_0"]["kernel"].value.sharding.spec == P(None, "tensor")
    assert params["layers_1"]["kernel"].value.sharding.spec == P("tensor", None)
    assert params["layers_2"]["kernel"].sharding.spec == P("fsdp", None)
    assert params["layers_2"]["bias"].sharding.spec == P("tensor")
    with pytest.raises(TypeError, match="Shard its variables"):
        shunter.shard(module, mesh)


def test_any_tree(mesh):
    table = np.arange(40, dtype=np.float32).reshape(10, 4)
    tree = {
        "table": table,
        "odd": np.ones((3, 5)),
        "shape": jax.ShapeDtypeStruct((2**16,), "f4"),
        "name": "a",
    }
    sharded = shunter.shard(tree, mesh)
    np.testing.assert_array_equal(sharded["table"], table)
    assert sharded["table"].sharding.spec == P(None, "fsdp")
    assert sharded["odd"].sharding.is_fully_replicated
    assert sharded["shape"].sharding.spec == P("fsdp")
    assert sharded["name"] == "a"


def test_abstract_model_gains_shardings(mesh):
    assert shunter.shard(nnx.eval_shape(Tied), mesh).up.kernel.get_value().sharding.spec == P(None, "fsdp")


def test_stock_linear_runs_on_explicit_axes():
    mesh = shunter.mesh(fsdp=8, axis_types=AxisType.Explicit)
    layer = shunter.shard(lambda: nnx.Linear(8, 16, rngs=nnx.Rngs(0)), mesh)
    x = np.arange(64, dtype=np.float32).reshape(8, 8)
    with jax.set_mesh(mesh):
        y = jax.jit(lambda layer, x: layer(x))(layer, shunter.shard_batch(x, mesh))
    np.testing.assert_allclose(y, x @ np.asarray(layer.kernel[...]), atol=1e-4)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"weigth": P()}, "'weigth' matches no array.*weight"),
        ({"weight": P("fsdp")}, r"weight \[6, 4\].*6 does not divide into 4"),
        ({"weight": P("model")}, "no axis 'model'"),
        ({"weight": P(None, None, "tensor")}, "too few dimensions"),
    ],
)
def test_bad_rule_is_named(mesh, rules, message):
    with pytest.raises(ValueError, match=message):
        shunter.shard({"weight": np.ones((6, 4))}, mesh, rules=rules)


def test_variables_outside_a_module_stay_tied(mesh):
    def make():
        return dict.fromkeys(("head", "table"), nnx.Param(jnp.ones((8, 2))))

    for tree in shunter.shard(make(), mesh), shunter.shard(make, mesh):
        assert tree["head"] is tree["table"]
        assert tree["head"].sharding.spec == P("fsdp", None)


def test_stock_attention_with_biases_runs_on_explicit_axes():
    explicit = shunter.mesh(fsdp=2, devices=jax.devices()[:2], axis_types=jax.sharding.AxisType.Explicit)
    model = nnx.MultiHeadAttention(4, 32, decode=False, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).standard_normal((4, 8, 32), np.float32)
    expected = model(x)
    with jax.set_mesh(explicit):
        found = nnx.jit(lambda model, x: model(x))(
            shunter.shard(model, explicit), shunter.shard_batch(x, explicit)
        )
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_rule_that_is_a_string_is_refused(mesh):
    with pytest.raises(TypeError, match=r"Write jax.P\('tensor'\)"):
        shunter.shard({"bias": np.ones(4)}, mesh, rules={"bias": "tensor"})
