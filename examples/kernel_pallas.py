"""A Pallas kernel as an op: the squared ReLU, in Mosaic GPU. Without a Hopper GPU it is interpreted."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import shunter

BLOCK = 1024


def squared_relu(x):
    return jnp.square(jnp.maximum(x, 0))


def on_shard(x):
    def body(x_ref, out_ref):
        block = pl.ds(jax.lax.axis_index("block") * BLOCK, BLOCK)
        positive = jnp.maximum(x_ref[block], 0)
        out_ref[block] = positive * positive

    flat = jax.ShapeDtypeStruct((x.size,), x.dtype)
    call = plgpu.kernel(body, out_type=flat, grid=(x.size // BLOCK,), grid_names=("block",))
    return call(x.ravel()).reshape(x.shape)


def supports(x):
    if x.size == 0 or x.size % BLOCK:
        return f"it takes whole blocks of {BLOCK} values, and a shard has {x.size}"
    return None


op = shunter.kernel(squared_relu, rule="... -> ...")
op.register("mosaic_gpu", on_shard, platform="cuda", capability="9.0", supports=supports)


def main():
    x = jax.random.normal(jax.random.key(0), (2, 1024))
    with shunter.options(interpret=True):
        print(shunter.check_backend(op, "mosaic_gpu", x))
        print(shunter.explain(jax.vmap(jax.value_and_grad(lambda row: op(row).sum())), x))


if __name__ == "__main__":
    main()
