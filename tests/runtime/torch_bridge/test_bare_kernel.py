"""Which programs are launched without XLA."""

import jax
import jax.numpy as jnp
import pytest

from shunter.runtime.torch_bridge import bare_kernel

SHAPE = jax.ShapeDtypeStruct((128,), jnp.float32)


def kernel(x, y):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def body(x, y, total, difference):
        total[...], difference[...] = x[...] + y[...], x[...] - y[...]

    return plgpu.kernel(body, out_type=(SHAPE, SHAPE))(x, y)


def find(fn):
    return bare_kernel.find(
        jax.jit(fn, keep_unused=True).trace(SHAPE, SHAPE, SHAPE).lower(lowering_platforms=("cuda",))
    )


def test_operands_and_results_in_any_order():
    found = find(lambda a, b, c: kernel(c, a)[::-1])
    assert (found.operands, found.results) == ((2, 0), (1, 0))


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b, c: a + b,
        lambda a, b, c: kernel(a + c, b),
        lambda a, b, c: kernel(a, b)[0],
        lambda a, b, c: (kernel(a, b)[0], c),
        lambda a, b, c: kernel(a, b)[:1] * 2,
    ],
    ids=["no kernel", "more work", "a result unused", "an argument returned", "a result twice"],
)
def test_anything_else_goes_through_xla(fn):
    assert find(fn) is None
