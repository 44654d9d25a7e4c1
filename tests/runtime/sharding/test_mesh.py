from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import AxisType

import shunter
from shunter.runtime.sharding import mesh as meshes


def test_axes_keep_their_order_and_minus_one_takes_the_rest():
    mesh = shunter.mesh(tensor=2, expert=2, fsdp=-1)
    assert list(mesh.shape.items()) == [
        ("data", 1),
        ("fsdp", 2),
        ("expert", 2),
        ("context", 1),
        ("tensor", 2),
    ]
    assert mesh.are_all_axes_auto
    assert jax.sharding.get_abstract_mesh().empty


def test_an_axis_of_the_users_own_splits_the_batch_in_ops_attention_and_the_model():
    mesh, rows = shunter.mesh(data=2, replica=2, context=2), jax.P(("data", "replica"), "context")
    x = jax.ShapeDtypeStruct((4, 8, 2, 8), jnp.float32, sharding=jax.NamedSharding(mesh, rows))
    tokens = jax.ShapeDtypeStruct((4, 8), jnp.int32, sharding=x.sharding)
    guessed = shunter.kernel(jnp.sin, rule="... -> ...")
    guessed.register("mosaic_tpu", jnp.sin)  # Under an interpreter, the compiler cannot be asked.
    config = shunter.LlamaConfig(
        vocab_size=16, features=8, layers=1, heads=2, kv_heads=2, head_dim=4, hidden_features=8
    )
    model = shunter.swap(shunter.Llama(config, rngs=nnx.Rngs(0)), rules=shunter.Llama.swap_rules())

    def step(x, tokens):
        return guessed(x), shunter.ops.attention(x, x, x), model.loss(tokens, tokens)

    with jax.set_mesh(mesh), shunter.options(interpret=True):
        report = shunter.explain(step, x, tokens)
    assert {"sin", "attention", "linear_cross_entropy"} <= {kernel.op for kernel in report.kernels}
    assert all("[1," in kernel.shard_shapes[0] for kernel in report.kernels)
    assert "all-gather" not in {collective.kind for collective in report.collectives}
    with jax.set_mesh(mesh):  # An axis that a `vmap` has taken is not the model's to use.
        many = jax.vmap(lambda tokens: model.loss(tokens, tokens), spmd_axis_name="replica")
        assert jax.eval_shape(many, jax.ShapeDtypeStruct((2, 4, 8), jnp.int32)).shape == (2,)


def test_defaults_devices_and_axis_types():
    assert shunter.mesh().shape["data"] == 8
    assert list(shunter.mesh(fsdp=-1, devices=jax.devices()[2:4]).devices.flat) == jax.devices()[2:4]
    assert shunter.mesh(axis_types=AxisType.Explicit).are_all_axes_explicit
    assert shunter.mesh(axis_types={"data": AxisType.Explicit}).explicit_axes == ("data",)


def test_tensor_axis_stays_inside_a_node_when_ranks_are_dealt_in_turn():
    devices = [SimpleNamespace(platform="gpu", id=i, process_index=i, slice_index=i % 2) for i in range(8)]
    grid = meshes._arrange(devices, (2, 4))
    assert [[device.id for device in row] for row in grid] == [[0, 2, 4, 6], [1, 3, 5, 7]]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"data": 16}, "data=16 needs 16 devices, and there are 8.*launch -n 16"),
        ({"data": 2, "tensor": 2}, "needs 4 devices, and there are 8.*one axis -1"),
        ({"data": -1, "tensor": 3}, "a multiple of 3"),
        ({"data": -1, "fsdp": -1}, "more than one -1"),
        ({"data": 0}, "data=0 is not a size"),
        ({"data": "8"}, "data='8' is not a size"),
        ({"axis_types": {"batch": AxisType.Explicit}}, "does not fit the axes"),
    ],
)
def test_bad_mesh_is_one_line(sizes, message):
    with pytest.raises(ValueError, match=message) as caught:
        shunter.mesh(**sizes)
    assert "\n" not in str(caught.value)
