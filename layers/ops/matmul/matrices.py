"""What the ops with a matmul share: their checks, their biases, and activations seen as matrices."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from shunter.runtime import options
from shunter.runtime.intercept import interceptors


def wide_einsum(subscripts: str, *operands: jax.Array, dtype: DTypeLike) -> jax.Array:
    """A matmul whose result is wider than its operands. XLA's CPU runtime lacks that for some layouts."""
    if options.hardware().platform == "cpu":
        operands = tuple(x.astype(dtype) for x in operands)
    return jnp.einsum(subscripts, *operands, preferred_element_type=dtype)


def in_compute_dtype(
    dtype: DTypeLike | None, quantize: str | None, x: ArrayLike, *weights: ArrayLike
) -> list[jax.Array]:
    """Casts the operands. Done before the op, so FSDP all-gathers and reduce-scatters the narrower dtype.

    On one device, float32 weights that are to be quantized are left to the kernel that does that.
    """
    if dtype is None:
        dtype = jnp.result_type(x)
        if not jnp.issubdtype(dtype, jnp.inexact):
            dtype = jnp.result_type(x, *weights)
    later = quantize and (jax.sharding.get_abstract_mesh().size or jax.device_count()) == 1
    arrays = map(jnp.asarray, weights)
    return [
        jnp.asarray(x).astype(dtype),
        *(w if later and w.dtype == jnp.float32 else w.astype(dtype) for w in arrays),
    ]


def check_quantize(op: str, quantize: str | None, dtype: DTypeLike) -> None:
    if quantize not in (None, "fp8"):
        raise ValueError(f"{op} got quantize={quantize!r}. Pass 'fp8', or None for no quantization.")
    if quantize and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"{op} cannot quantize {jnp.dtype(dtype).name} to FP8. Pass a real floating dtype=.")
    if quantize and (intercepted := interceptors.reason()):
        # It would be handed the rounded matrices, and add its adapter before they are scaled back.
        raise ValueError(f"{op} cannot quantize to FP8 while {intercepted}. Pass quantize=None.")


def check_bias(op: str, name: str, bias: ArrayLike | None, size: int) -> None:
    if bias is not None and jnp.shape(bias) != (size,):
        raise ValueError(f"{op} got {name} of shape {jnp.shape(bias)}. Pass one of shape {(size,)}.")


def plus_bias(y: jax.Array, bias: ArrayLike | None) -> jax.Array:
    """Adds along the last axis, in the dtype of `y`."""
    if bias is None:
        return y
    bias, sharding = jnp.asarray(bias).astype(y.dtype), jax.typeof(y).sharding
    if any(jax.typeof(bias).sharding.spec) and any(sharding.spec):
        # On Explicit axes, FSDP may split the bias over an axis that already splits the rows.
        bias = jax.reshard(bias, sharding.update(spec=jax.P(sharding.spec[-1])))
    return y + jnp.expand_dims(bias, range(y.ndim - 1))


def as_rows(x: jax.Array, multiple: int = 1) -> jax.Array:
    """Flattens the leading dimensions, and adds rows of zeros up to a multiple."""
    matrix = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    spare = -len(matrix) % multiple
    return jnp.pad(matrix, ((0, spare), (0, 0))) if spare else matrix


def shaped_like(matrix: jax.Array, x: jax.Array) -> jax.Array:
    """Undoes `as_rows`: gives `matrix` the leading dimensions of `x`."""
    return matrix[: math.prod(x.shape[:-1])].reshape(*x.shape[:-1], matrix.shape[1])
