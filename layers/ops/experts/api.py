"""The public `experts`, and its backends."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from shunter.layers.ops.experts import reference, xla
from shunter.layers.ops.experts.parallel import Splits
from shunter.layers.ops.matmul.matrices import check_quantize, in_compute_dtype
from shunter.runtime.kernel import kernel

_RULE = (
    "... in, experts in hidden, experts in hidden, experts hidden out, ... top, ... top, experts, "
    "experts hidden, experts hidden -> ... out"
)

_op = kernel(reference.experts, rule=_RULE, split="experts hidden", name="experts")
# On each shard. Left to itself, XLA would sort the tokens of all devices.
_op.register("xla", reference.experts, vjp=xla.vjp)
_op.register("cutlass", "shunter.layers.ops.experts.cutlass", platform="cuda", capability="9.0")

_fp8 = kernel(reference.in_fp8, rule=_RULE, split="experts hidden", name="experts")
_fp8.register("xla", reference.in_fp8)
_fp8.register("cutlass", "shunter.layers.ops.experts.fp8_cutlass", platform="cuda", capability="9.0")


def experts(
    x: ArrayLike,
    gate: ArrayLike,
    up: ArrayLike,
    down: ArrayLike,
    indices: ArrayLike,
    weights: ArrayLike,
    *,
    gate_bias: ArrayLike | None = None,
    up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    activation: str = "silu",
    quantize: str | None = None,
    dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Sends each token through the gated MLPs that it chose, and adds up their weighted results.

    No token is dropped, however uneven the choices are. Where the mesh axis `expert` splits both the tokens
    and the experts, the tokens travel to their experts by all-to-all.

    Args:
        x: Activations, `[..., in]`. Under a mesh, any axis but the last may be sharded.
        gate: `[experts, in, hidden]`. `experts` and `hidden` may be sharded.
        up: Likewise.
        down: `[experts, hidden, out]`.
        indices: Integers, `[..., top]`: each token's experts. One that is no expert's, such as -1, adds 0.
        weights: `[..., top]`: what each of those results is multiplied by.
        gate_bias: `[experts, hidden]`.
        up_bias: Likewise.
        down_bias: `[experts, out]`.
        activation: `"silu"`, `"gelu"`, `"gelu_exact"`, `"relu"`, or gpt-oss's `"clamped_swiglu"`.
        quantize: `"fp8"` rounds the operands of every matmul, as in `gated_mlp`. The experts share a scale.
        dtype: The dtype to compute in. By default that of `x`. Gradients keep their operands' dtypes.
        implementation: `"cutlass"` or `"xla"`. By default the runtime chooses.

    Returns:
        `[..., out]` in `dtype`.

    Example:
        >>> import jax.numpy as jnp
        >>> x, w = jnp.ones((1, 8)), jnp.ones((4, 8, 8))
        >>> float(experts(x, w, w, w, jnp.array([[3, 0]]), jnp.array([[0.5, 0.25]]), activation="relu")[0, 0])
        384.0
    """
    x, gate, up, down = in_compute_dtype(dtype, quantize, x, gate, up, down)
    check_quantize("experts", quantize, x.dtype)
    indices, weights = jnp.asarray(indices), jnp.asarray(weights)
    if not (down.ndim == 3 and x.ndim and gate.shape == up.shape == (len(down), x.shape[-1], down.shape[1])):
        raise ValueError(
            "experts takes x as [..., in], gate and up as [experts, in, hidden] and down as "
            f"[experts, hidden, out], but got {x.shape}, {gate.shape}, {up.shape} and {down.shape}. "
            "Transpose weights that are stored the other way round."
        )
    is_integer = jnp.issubdtype(indices.dtype, jnp.integer)
    if not (
        is_integer and indices.shape == weights.shape and indices.shape[:-1] == x.shape[:-1] and indices.size
    ):
        raise ValueError(
            f"experts needs integer indices and their weights for each token of x {x.shape}, both as "
            f"[..., top], not {indices.dtype} {indices.shape} and {weights.shape}. "
            "jax.lax.top_k gives the weights first."
        )
    if activation not in reference.ACTIVATIONS:
        raise ValueError(f"experts has no activation {activation!r}. Pass one of {reference.ACTIVATIONS}.")
    biases = []
    for name, bias, kernels in (("gate", gate_bias, gate), ("up", up_bias, up), ("down", down_bias, down)):
        if bias is not None and jnp.shape(bias) != kernels.shape[::2]:
            raise ValueError(f"experts needs {name}_bias to be {kernels.shape[::2]}, not {jnp.shape(bias)}.")
        biases.append(None if bias is None else jnp.asarray(bias).astype(x.dtype))

    def local(x: jax.Array, kernels: Any, biases: Any, indices: jax.Array, weights: jax.Array) -> jax.Array:
        numbers = jnp.arange(len(kernels[0]), dtype=jnp.int32)
        operands = (x, *kernels, indices, weights, numbers, *biases)
        return (_fp8 if quantize else _op)(*operands, activation=activation, implementation=implementation)

    splits = Splits.of(x, gate)
    operands = x, (gate, up, down), biases[:2], indices.astype(jnp.int32), weights
    out = splits.run(local, *operands) if splits.tokens_travel else local(*operands)
    if biases[2] is None:
        return out
    # The last bias stays outside the op, or each shard of `hidden` would add it.
    shares = jnp.where(indices[..., None] == jnp.arange(len(down)), weights[..., None], 0).sum(-2)
    return out + (shares @ biases[2]).astype(out.dtype)
