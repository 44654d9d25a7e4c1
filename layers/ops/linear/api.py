"""The public `linear`."""

import jax
from jax.typing import ArrayLike, DTypeLike

from shunter.layers.ops.fp8 import reference as fp8
from shunter.layers.ops.linear import reference
from shunter.layers.ops.linear.fp8 import Passes
from shunter.layers.ops.matmul.matrices import check_bias, check_quantize, in_compute_dtype, plus_bias
from shunter.runtime.kernel import kernel as make_op

_RULE = "... in, in out -> ... out"

_plain = make_op(reference.linear, rule=_RULE, split="in out", name="linear")

_passes = Passes(fp8.ARITHMETIC)
_rounded = fp8.straight_through(_passes.result, reference.linear)
_fp8 = make_op(_rounded, rule=_RULE, split="in out", name="linear")
_fp8.register("xla", _rounded, vjp=(_passes.forward, _passes.backward), expects=fp8.EXPECTED)
_fp8.register("cutlass", "shunter.layers.ops.linear.cutlass", platform="cuda", capability="9.0")


def linear(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    quantize: str | None = None,
    dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Computes `x @ kernel + bias`.

    Args:
        x: Activations, `[..., in]`.
        kernel: Weights, `[in, out]`. Under a mesh, any dimension of `x` and `kernel` may be sharded.
        bias: `[out]`, or None.
        quantize: `"fp8"` runs the matmul and those of both gradients in FP8.
        dtype: The dtype to compute in. By default that of `x`. Gradients keep their operands' dtypes.
        implementation: `"xla"`, or with FP8 also `"cutlass"`. By default the fastest that can serve.

    Returns:
        `[..., out]` in `dtype`.

    Example:
        >>> import jax.numpy as jnp
        >>> y = linear(jnp.ones((2, 8), jnp.bfloat16), jnp.ones((8, 4)), quantize="fp8")
        >>> y.shape, y.dtype.name, float(y[0, 0])
        ((2, 4), 'bfloat16', 8.0)
    """
    x, kernel = in_compute_dtype(dtype, quantize, x, kernel)
    if kernel.ndim != 2 or x.shape[-1:] != kernel.shape[:1]:
        raise ValueError(
            f"linear takes x as [..., in] and kernel as [in, out], but got {x.shape} and {kernel.shape}. "
            "Transpose a kernel that is stored as [out, in]."
        )
    check_bias("linear", "bias", bias, kernel.shape[1])
    check_quantize("linear", quantize, x.dtype)

    # The bias stays outside the op, or each shard of a split contraction would add it.
    return plus_bias((_fp8 if quantize else _plain)(x, kernel, implementation=implementation), bias)
