"""The chip that the kernels' tiles are sized for, and their matmul."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

LANES = 128
FIRST_PEAK = -1e38  # Where a softmax's running maximum starts: -inf would make its running sum NaN.


@dataclasses.dataclass(frozen=True)
class Chip:
    cores: int  # The TensorCores behind one JAX device.
    vmem_bytes: int  # Of each core, as is the scalar memory.
    smem_bytes: int = 1 << 20

    @property
    def vmem_limit(self) -> int:
        """What a kernel may take. The rest stays XLA's, which prefetches the next op's operands there."""
        return self.vmem_bytes * 3 // 4

    def fitting[T](self, tilings: Iterable[T], footprint: Callable[[T], int]) -> list[T]:
        """The first three distinct tilings whose estimated bytes leave a margin for Mosaic's own spills."""
        return [tiling for tiling in dict.fromkeys(tilings) if footprint(tiling) <= self.vmem_limit * 0.8][:3]

    def too_small(self, what: str) -> str:
        return f"its smallest tile of {what} does not fit this chip's {self.vmem_bytes >> 20} MiB of VMEM"

    def compiler_params(self, *dimension_semantics: Any) -> pltpu.CompilerParams:
        """A chip with two cores divides the leading "parallel" dimensions of the grid between them."""
        return pltpu.CompilerParams(dimension_semantics or None, vmem_limit_bytes=self.vmem_limit)


INTERPRETED = Chip(cores=2, vmem_bytes=64 << 20)  # A v5p, so that the interpreter runs the two-core paths.


def current() -> Chip:
    try:
        info = pltpu.get_tpu_info()
    except ValueError:  # The device is no TPU.
        return INTERPRETED
    return Chip(info.num_cores, info.vmem_capacity_bytes, info.smem_capacity_bytes)


def unsupported(*shapes: jax.ShapeDtypeStruct | None) -> str | None:
    for shape in shapes:
        if shape is not None and shape.dtype not in (jnp.bfloat16, jnp.float32):
            return f"it takes bfloat16 and float32, not {shape.dtype.name}"
        if shape is not None and shape.size == 0:
            return "an operand is empty"
    return None


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def even_block(size: int, most: int, multiple: int = LANES) -> int:
    """The block, of at most `most`, that covers `size` in the fewest steps and with the least padding."""
    return round_up(-(-size // -(-size // most)), multiple)


def padded(x: jax.Array, *multiples: int, mode: str = "constant") -> jax.Array:
    """Extends the last axes, by default with zeros, each to a multiple."""
    multiples = (1,) * (x.ndim - len(multiples)) + multiples
    return jnp.pad(x, [(0, -size % each) for size, each in zip(x.shape, multiples, strict=True)], mode)


def dot(left: jax.Array, right: jax.Array, over: tuple[int, int] = (1, 0)) -> jax.Array:
    """Contracts an axis of each matrix into float32, as `jax.default_matmul_precision` asks."""
    rounds = left.dtype != jnp.float32 or jax.config.jax_default_matmul_precision in (
        None,
        "default",
        "bfloat16",
    )
    precision = jax.lax.Precision.DEFAULT if rounds else jax.lax.Precision.HIGHEST
    return jax.lax.dot_general(left, right, (((over[0],), (over[1],)), ((), ())), precision, jnp.float32)


def cost(flops: int, transcendentals: int, *moved: Any) -> pl.CostEstimate:
    """For XLA's scheduler. `moved` holds arrays or their shapes, once for each time that they cross HBM."""
    nbytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(moved))
    return pl.CostEstimate(flops=flops, transcendentals=transcendentals, bytes_accessed=nbytes)
