"""Your own Pallas TPU kernel as an op: a softmax with a temperature, in both passes.

Run it on a TPU, or anywhere else in the interpreter: python examples/kernel_tpu.py
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import shunter

ROWS = 128


def softmax(x, *, temperature):
    """The reference: the fallback, and what the kernel must agree with."""
    return jax.nn.softmax(x / temperature)


def by_rows(kernel, *arrays):
    """Calls `kernel` on blocks of whole rows. The arrays are one device's shards."""
    matrices = [array.reshape(-1, array.shape[-1]) for array in arrays]
    rows, columns = matrices[0].shape
    block = pl.BlockSpec((ROWS, columns), lambda step: (step, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((rows, columns), arrays[0].dtype),
        grid=(pl.cdiv(rows, ROWS),),
        in_specs=[block] * len(arrays),
        out_specs=block,
        compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"]),
    )(*matrices).reshape(arrays[0].shape)


def forward(x, *, temperature):
    def kernel(x_ref, out_ref):
        x = x_ref[...] / temperature
        weights = jnp.exp(x - x.max(-1, keepdims=True))
        out_ref[...] = weights / weights.sum(-1, keepdims=True)

    return by_rows(kernel, x)


def forward_and_save(x, *, temperature):
    out = forward(x, temperature=temperature)
    return out, out


def backward(out, cotangent, *, temperature):
    def kernel(out_ref, cotangent_ref, gradient_ref):
        product = out_ref[...] * cotangent_ref[...]
        gradient_ref[...] = (product - out_ref[...] * product.sum(-1, keepdims=True)) / temperature

    return (by_rows(kernel, out, cotangent),)


def supports(x, *, temperature):
    if x.dtype != jnp.float32:
        return f"it takes float32, not {x.dtype}"
    if x.shape[-1] > 4096:
        return f"it keeps {ROWS} rows in VMEM, so takes at most 4096 columns, not {x.shape[-1]}"
    return None


op = shunter.kernel(softmax, rule="... classes -> ... classes")
op.register(
    "mosaic_tpu",
    forward,
    platform="tpu",
    vjp=(forward_and_save, backward),
    residuals="... classes",
    supports=supports,
)


def loss(softmax, x, target):
    return jnp.sum((softmax(x, temperature=0.7) - target) ** 2)


if __name__ == "__main__":
    x, target = jax.random.normal(jax.random.key(0), (2, 4, 50, 256))
    ours, plain = (jax.jit(jax.grad(functools.partial(loss, fn))) for fn in (op, softmax))
    with shunter.options(implementation="mosaic_tpu", interpret=True):  # A TPU ignores `interpret`.
        np.testing.assert_allclose(ours(x, target), plain(x, target), atol=1e-5)
        print(shunter.explain(ours, x, target).summary())
