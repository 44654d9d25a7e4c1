"""The Linen modules. Each has its Flax twin's class name, from which Linen makes the parameter paths.

The `serve_*` functions take a bound module of either class, and `stock`, its Flax `__call__`.
`swap` calls them too.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.linen import dtypes

from shunter import ops
from shunter.layers.modules import attention, linear, moe, norm
from shunter.layers.ops.gated_mlp.reference import product
from shunter.runtime.intercept import calls as module_calls
from shunter.runtime.intercept import interceptors
from shunter.runtime.records import stock_path

type Call = Callable[..., Any]


@contextlib.contextmanager
def changed(module: linen.Module, **settings: Any) -> Iterator[None]:
    """Changes a bound module's settings for one call. A copy would not share its count of used keys."""
    before = {name: getattr(module, name) for name in settings}
    vars(module).update(settings)
    try:
        yield
    finally:
        vars(module).update(before)


def serve_norm(op: str, module: Any, stock: Call, /, x: Any, *, mask: jax.Array | None = None) -> jax.Array:
    x = jnp.asarray(x)
    uses = {"scale": module.use_scale, "bias": op == "layer_norm" and module.use_bias}
    declared = [jnp.zeros((), module.param_dtype)] if any(uses.values()) else []
    if reason := norm.call_fallback_reason(
        module, x, mask, dtypes.canonicalize_dtype(x, *declared, dtype=module.dtype)
    ):
        with stock_path(op, reason):
            return stock(x, mask=mask)
    shape = [x.shape[axis] for axis in norm.sorted_axes(module.feature_axes, x.ndim)]
    scale, bias = (
        module.param(name, getattr(module, f"{name}_init"), shape, module.param_dtype) if used else None
        for name, used in uses.items()
    )
    return norm.normalize(
        op, module, x, scale, bias, dtypes.canonicalize_dtype(x, scale, bias, dtype=module.dtype)
    )


def serve_dense(module: Any, stock: Call, /, inputs: jax.Array, *, quantize: str | None = None) -> jax.Array:
    with linear.flax_path(module, quantize) or changed(module, **linear.hooks(module, quantize)):
        return stock(inputs)


def serve_attention(module: Any, stock: Call, /, *args: Any, **kwargs: Any) -> jax.Array:
    reason = attention.unknown_function(module)
    fused = attention.fused(module.attention_fn)
    with stock_path("attention", reason) if reason else changed(module, attention_fn=fused):
        return stock(*args, **kwargs)


def _stock(twin: type[linen.Module], module: linen.Module) -> Call:
    """Unlike `super().__call__`, it does not show interceptors and `capture_intermediates` a second call."""
    return functools.partial(inspect.unwrap(twin.__call__), module)


class RMSNorm(linen.RMSNorm):
    """`flax.linen.RMSNorm` on `ops.rms_norm`."""

    @linen.compact
    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        return serve_norm("rms_norm", self, _stock(linen.RMSNorm, self), x, mask=mask)


class LayerNorm(linen.LayerNorm):
    """`flax.linen.LayerNorm` on `ops.layer_norm`."""

    @linen.compact
    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        return serve_norm("layer_norm", self, _stock(linen.LayerNorm, self), x, mask=mask)


class Dense(linen.Dense):
    """`flax.linen.Dense` on `ops.linear`. It also takes `quantize="fp8"`."""

    quantize: str | None = None

    @linen.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        return serve_dense(self, _stock(linen.Dense, self), inputs, quantize=self.quantize)


class DenseGeneral(linen.DenseGeneral):
    """`flax.linen.DenseGeneral` on `ops.linear`. It also takes `quantize="fp8"`."""

    quantize: str | None = None

    @linen.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        return serve_dense(self, _stock(linen.DenseGeneral, self), inputs, quantize=self.quantize)


class MultiHeadDotProductAttention(linen.MultiHeadDotProductAttention):
    """Flax's attention module on `ops.attention`. Dropout has Flax's distribution, and not its bits."""

    @linen.compact
    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:  # type: ignore[override]
        norms = module_calls.intercepting_inside(self, _serve_query_and_key_norms)
        with norms if self.normalize_qk else contextlib.nullcontext():
            return serve_attention(self, _stock(linen.MultiHeadDotProductAttention, self), *args, **kwargs)


class MultiHeadAttention(MultiHeadDotProductAttention, linen.MultiHeadAttention):
    """As in Flax, `MultiHeadDotProductAttention` under a shorter name."""


def _serve_query_and_key_norms(call: Call, args: Any, kwargs: Any, context: Any, path: Any) -> Any:
    if type(context.module) is linen.LayerNorm and context.method_name == "__call__":
        return serve_norm("layer_norm", context.module, call, *args, **kwargs)
    return call(*args, **kwargs)


class _Kernel(linen.Module):
    """Holds a `kernel` where a `Dense` of the same name would."""

    @linen.compact
    def read(self, init: linen.initializers.Initializer, shape: tuple[int, int], dtype: Any) -> jax.Array:
        return self.param("kernel", init, shape, dtype)


class GatedMLP(linen.Module):
    """`(activation(x @ gate) * (x @ up)) @ down`, on `ops.gated_mlp`.

    Its parameters are those of three `Dense` layers with no bias, named `gate`, `up` and `down`.

    Attributes:
        out_features: By default, the input's.
        activation: A name that `ops.gated_mlp` takes.
        dtype: The dtype to compute in. By default it is promoted from the input's and the parameters'.
        down_kernel_init: For `down`, in place of `kernel_init`.
    """

    hidden_features: int
    out_features: int | None = None
    activation: str = "silu"
    dtype: Any = None
    param_dtype: Any = jnp.float32
    kernel_init: linen.initializers.Initializer = linen.initializers.lecun_normal()
    down_kernel_init: linen.initializers.Initializer | None = None
    quantize: str | None = None

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        features, hidden = jnp.shape(x)[-1], self.hidden_features
        layers = (
            ("gate", self.kernel_init, (features, hidden)),
            ("up", self.kernel_init, (features, hidden)),
            ("down", self.down_kernel_init or self.kernel_init, (hidden, self.out_features or features)),
        )
        if reason := interceptors.reason() or module_calls.watched_by_another():
            dense = functools.partial(
                Dense, use_bias=False, dtype=self.dtype, param_dtype=self.param_dtype, quantize=self.quantize
            )
            gate, up, down = (dense(shape[1], kernel_init=init, name=name) for name, init, shape in layers)
            with stock_path("gated_mlp", reason):
                return down(product(gate(x), up(x), self.activation))
        kernels = [_Kernel(name=name).read(init, shape, self.param_dtype) for name, init, shape in layers]
        x = jnp.asarray(x, dtypes.canonicalize_dtype(x, *kernels, dtype=self.dtype))
        return ops.gated_mlp(x, *kernels, activation=self.activation, quantize=self.quantize)


class MoE(linen.Module):
    """`shunter.nnx.MoE` for Linen. It takes `features` from its input."""

    hidden: int
    experts: int
    top: int
    scoring: str = "softmax"
    renormalize: bool = True
    shared_hidden: int = 0
    activation: str = "silu"
    dtype: Any = None
    param_dtype: Any = jnp.float32
    quantize: str | None = None

    @linen.compact
    def __call__(self, x: jax.Array, mask: jax.Array | None = None, *, return_losses: bool = False) -> Any:
        moe.check(self.experts, self.top, self.scoring, self.activation, self.shared_hidden)
        shapes = moe.kernel_shapes(jnp.shape(x)[-1], self.hidden, self.experts)
        kernels = [self.param(name, moe.initial, shape, self.param_dtype) for name, shape in shapes.items()]
        settings: dict[str, Any] = {
            "activation": self.activation,
            "dtype": self.dtype,
            "param_dtype": self.param_dtype,
            "quantize": self.quantize,
        }
        shared = GatedMLP(self.shared_hidden, **settings, name="shared") if self.shared_hidden else None
        return moe.mixture(self, x, mask, kernels, shared, return_losses)
