"""Serves Flax's linear layers with `ops.linear`, through the `dot_general` hook that they all have."""

import contextlib
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from flax.linen import dtypes as linen_dtypes
from flax.nnx.nn import dtypes as nnx_dtypes

from shunter import ops
from shunter.layers.modules import fallback_reasons
from shunter.runtime.intercept import interceptors
from shunter.runtime.records import stock_path


def check_quantize(quantize: str | None) -> None:
    if quantize not in (None, "fp8"):
        raise ValueError(f"quantize is {quantize!r}. Choose 'fp8', or None.")


def has_own_matmul(module: Any) -> bool:
    return module.dot_general not in (None, jax.lax.dot_general) or bool(
        getattr(module, "dot_general_cls", None)
    )


def fallback_reason(module: Any) -> str | None:
    """Why no call of this module can use a kernel, if its settings alone say so."""
    if has_own_matmul(module):
        return "it has a dot_general of its own"
    if module.promote_dtype not in (nnx_dtypes.promote_dtype, linen_dtypes.promote_dtype):
        return "it has a promote_dtype of its own"
    if getattr(module, "preferred_element_type", None) is not None:
        return "no kernel takes a preferred_element_type"
    return fallback_reasons.of_precision(module.precision)


def flax_path(module: Any, quantize: str | None) -> contextlib.AbstractContextManager[None] | None:
    """The block to run Flax's own code in, if this call has to."""
    if intercepted := interceptors.reason():
        # Without FP8 the op is XLA's matmul too, so nothing is lost.
        return stock_path("linear", intercepted) if quantize else contextlib.nullcontext()
    return stock_path("linear", reason) if (reason := fallback_reason(module)) else None


def hooks(module: nnx.Module | linen.Module, quantize: str | None) -> dict[str, Any]:
    """The settings under which Flax's own `__call__` reaches `ops.linear`."""
    check_quantize(quantize)
    return {
        "dot_general": functools.partial(_dot_general, quantize=quantize),
        "promote_dtype": _promote if isinstance(module, linen.Module) else _promote_tuple,
    }


def _promote(x: jax.Array, kernel: jax.Array, bias: jax.Array | None, *, dtype: Any) -> tuple[Any, ...]:
    """Leaves the kernel for the op to cast, which then need not round its gradient."""
    dtype = linen_dtypes.canonicalize_dtype(x, kernel, bias, dtype=dtype)
    return jnp.asarray(x, dtype), jnp.asarray(kernel), None if bias is None else jnp.asarray(bias, dtype)


def _promote_tuple(operands: tuple[Any, ...], *, dtype: Any) -> tuple[Any, ...]:
    return _promote(*operands, dtype=dtype)


def _dot_general(
    x: jax.Array,
    kernel: jax.Array,
    numbers: Any,
    *,
    precision: Any,
    quantize: str | None,
    out_sharding: Any = None,
) -> jax.Array:
    if reason := _call_fallback_reason(x, kernel, numbers, out_sharding):
        with stock_path("linear", reason):
            return jax.lax.dot_general(
                x, kernel.astype(x.dtype), numbers, precision, out_sharding=out_sharding
            )
    summed = numbers[0][0]
    kept, outputs = x.ndim - len(summed), kernel.shape[len(summed) :]
    rows = jnp.moveaxis(x, summed, range(kept, x.ndim))
    rows = rows.reshape(*rows.shape[:kept], -1)
    if len(summed) > 1 and len(outputs) > 1:  # On an Explicit mesh, a reshape merges only one group of axes.
        kernel = kernel.reshape(-1, *outputs)
    y = ops.linear(rows, kernel.reshape(-1, math.prod(outputs)), quantize=quantize)
    y = y.reshape(*rows.shape[:-1], *outputs)
    return y if out_sharding is None else jax.reshard(y, out_sharding)


def _call_fallback_reason(x: jax.Array, kernel: jax.Array, numbers: Any, out_sharding: Any) -> str | None:
    (summed, _), (batched, _) = numbers
    if batched:
        return "no kernel takes a batch of weights"
    if out_sharding is not None and getattr(out_sharding, "spec", out_sharding).unreduced:
        return "no kernel leaves its result unreduced"
    if (
        not x.size
        or not kernel.size
        or tuple(x.shape[axis] for axis in summed) != kernel.shape[: len(summed)]
    ):
        return f"no kernel takes an input of shape {x.shape} with weights of shape {kernel.shape}"
    minor = [axis for axis in range(1, kernel.ndim) if axis != len(summed)]
    return (
        fallback_reasons.of_dtype(x.dtype)
        or fallback_reasons.of_dtype(kernel.dtype)
        or fallback_reasons.of_merging(x, summed[1:])
        or fallback_reasons.of_merging(kernel, minor)
    )
