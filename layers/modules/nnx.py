"""The NNX modules. Each is its Flax twin with another `__call__`, so it is built just as the twin is."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes

from shunter import ops
from shunter.layers.modules import attention, linear, lora, moe, norm
from shunter.layers.ops.gated_mlp.reference import product
from shunter.runtime.intercept import interceptors
from shunter.runtime.intercept.calls import original_class
from shunter.runtime.records import stock_path


class SwappedClass(type(nnx.Module)):  # type: ignore[misc]
    def __repr__(cls) -> str:
        # JAX quotes this when a swapped model meets an optimizer state that was made for the stock one.
        return f"<class '{cls.__module__}.{cls.__qualname__}' (call shunter.swap before tx.init)>"


def _with_settings[M: nnx.Module](module: M, **settings: Any) -> M:
    """A view of the module that shares its variables, and differs in some settings."""
    view = copy.copy(module)
    vars(view).update(settings)
    return view


def _normalize(op: str, twin: Any, module: Any, x: Any, bias: nnx.Param | None, mask: Any) -> jax.Array:
    x = jnp.asarray(x)
    parameters: list[Any] = [None if vector is None else vector[...] for vector in (module.scale, bias)]
    if module.promote_dtype is dtypes.promote_dtype:
        # The kernel casts as it loads, which saves a pass over `x`.
        operands, dtype = (x, *parameters), dtypes.canonicalize_dtype(x, *parameters, dtype=module.dtype)
    else:
        given = (x, *parameters) if op == "layer_norm" else (x, parameters[0])
        operands = (*module.promote_dtype(given, dtype=module.dtype), None)[:3]
        dtype = dtypes.canonicalize_dtype(*operands, dtype=module.dtype)
    if reason := norm.call_fallback_reason(module, x, mask, dtype):
        with stock_path(op, reason):
            return twin.__call__(module, x, mask=mask)
    return norm.normalize(op, module, operands[0], operands[1], operands[2], dtype)


def _project(twin: Any, module: Any, inputs: jax.Array, out_sharding: Any) -> jax.Array:
    if flax_path := linear.flax_path(module, module.quantize):
        with flax_path:
            return twin.__call__(module, inputs, out_sharding)
    return twin.__call__(
        _with_settings(module, **linear.hooks(module, module.quantize)), inputs, out_sharding
    )


class RMSNorm(nnx.RMSNorm, metaclass=SwappedClass):
    """`flax.nnx.RMSNorm` on `ops.rms_norm`."""

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        return _normalize("rms_norm", nnx.RMSNorm, self, x, None, mask)


class LayerNorm(nnx.LayerNorm, metaclass=SwappedClass):
    """`flax.nnx.LayerNorm` on `ops.layer_norm`."""

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        return _normalize("layer_norm", nnx.LayerNorm, self, x, self.bias, mask)


class _Quantizable(nnx.Module):
    quantize: str | None = None

    def __init__(self, *args: Any, quantize: str | None = None, **kwargs: Any) -> None:
        linear.check_quantize(quantize)
        super().__init__(*args, **kwargs)
        if quantize is not None:  # Otherwise it is left off, as it is on a layer that `swap` made.
            self.quantize = quantize


class Linear(_Quantizable, nnx.Linear, metaclass=SwappedClass):
    """`flax.nnx.Linear` on `ops.linear`. It also takes `quantize="fp8"`."""

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        return _project(nnx.Linear, self, inputs, out_sharding)


class LinearGeneral(_Quantizable, nnx.LinearGeneral, metaclass=SwappedClass):
    """`flax.nnx.LinearGeneral` on `ops.linear`. It also takes `quantize="fp8"`."""

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        return _project(nnx.LinearGeneral, self, inputs, out_sharding)


class LoRALinear(nnx.LoRALinear, Linear, metaclass=SwappedClass):
    """`flax.nnx.LoRALinear`, whose base runs as our `Linear` does. The adapter is never quantized."""


class MultiHeadAttention(nnx.MultiHeadAttention, metaclass=SwappedClass):
    """`flax.nnx.MultiHeadAttention` on `ops.attention`. Dropout has Flax's distribution, and not its bits."""

    @functools.wraps(nnx.MultiHeadAttention.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for part in vars(self).values():
            if type(part) in (nnx.LinearGeneral, nnx.LayerNorm):
                object.__setattr__(part, "__class__", TWINS[type(part)])

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:  # type: ignore[override]
        decodes = self.decode if kwargs.get("decode") is None else kwargs["decode"]
        if decodes:  # The cache's mask is the causal one. Flax's other one would leave only the first key.
            kwargs["is_causal"] = False
        rotates_one = decodes and attention.is_rotary(self.attention_fn)
        # An interceptor keeps its state on the running module, and would lose it on a view.
        if reason := attention.unknown_function(self) or (None if rotates_one else attention.intercepted()):
            with stock_path("attention", reason):
                return nnx.MultiHeadAttention.__call__(self, *args, **kwargs)
        fused = attention.fused(self.attention_fn)

        def attend(*operands: jax.Array, module: nnx.Module | None, **options: Any) -> jax.Array:
            if rotates_one:
                options["cache_index"] = self.cache_index[...] - 1  # type: ignore[index]
            # Weights are to be sown on this module, and not on the view of it.
            return fused(*operands, module=None if module is None else self, **options)  # type: ignore[misc]

        return nnx.MultiHeadAttention.__call__(_with_settings(self, attention_fn=attend), *args, **kwargs)


class GatedMLP(nnx.Module):
    """`(activation(x @ gate) * (x @ up)) @ down`, on `ops.gated_mlp`.

    Its parameters are those of three `Linear` layers with no bias, named `gate`, `up` and `down`. If one
    is replaced by another kind, such as a `LoRALinear`, the three are called in turn, with no fusion. The
    adapters of `shunter.lora` are fused.

    Args:
        out_features: By default, `in_features`.
        activation: A name that `ops.gated_mlp` takes.
        dtype: The dtype to compute in. By default it is promoted from the input's and the parameters'.
        down_kernel_init: For `down`, in place of `kernel_init`. Likewise `down_kernel_metadata`.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: str = "silu",
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        kernel_init: nnx.Initializer = nnx.initializers.lecun_normal(),  # noqa: B008
        down_kernel_init: nnx.Initializer | None = None,
        kernel_metadata: Mapping[str, Any] | None = None,
        down_kernel_metadata: Mapping[str, Any] | None = None,
        quantize: str | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        linear.check_quantize(quantize)
        layer = functools.partial(
            Linear, use_bias=False, dtype=dtype, param_dtype=param_dtype, quantize=quantize, rngs=rngs
        )
        metadata = kernel_metadata or {}
        self.gate = layer(in_features, hidden_features, kernel_init=kernel_init, kernel_metadata=metadata)
        self.up = layer(in_features, hidden_features, kernel_init=kernel_init, kernel_metadata=metadata)
        self.down = layer(
            hidden_features,
            out_features or in_features,
            kernel_init=down_kernel_init or kernel_init,
            kernel_metadata=down_kernel_metadata or metadata,
        )
        self.activation = activation
        self.dtype = dtype
        self.quantize = quantize

    def __call__(self, x: jax.Array) -> jax.Array:
        if reason := interceptors.reason() or mlp_fallback_reason(self):
            with stock_path("gated_mlp", reason):
                return self.down(product(self.gate(x), self.up(x), self.activation))
        layers = self.gate, self.up, self.down
        kernels, adapters = list(map(lora.kernel_of, layers)), list(map(lora.factors_of, layers))
        x = jnp.asarray(x, dtypes.canonicalize_dtype(x, *kernels, dtype=self.dtype))
        return ops.gated_mlp(
            x, *kernels, adapters=adapters, activation=self.activation, quantize=self.quantize
        )


class MoE(nnx.Module):
    """A router that sends each token to its `top` experts, which are gated MLPs. No token is dropped.

    Call it as `layer(x, mask=None, return_losses=False)`, with `x` as `[..., length, features]`. `mask` is
    false at padding. `return_losses` also returns the router's `balance`, `z` and `busiest`.

    Args:
        scoring: `"softmax"` over the experts, or a `"sigmoid"` for each.
        renormalize: Whether a token's `top` weights are scaled to add up to 1.
        shared_hidden: The hidden features of a gated MLP, `shared`, that every token also goes through.
        dtype: The dtype of the experts. The router always works in float32.
        quantize: `"fp8"` runs the experts' matmuls in FP8.
    """

    def __init__(
        self,
        features: int,
        hidden: int,
        experts: int,
        top: int,
        *,
        scoring: str = "softmax",
        renormalize: bool = True,
        shared_hidden: int = 0,
        activation: str = "silu",
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        quantize: str | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        moe.check(experts, top, scoring, activation, shared_hidden)
        for name, shape in moe.kernel_shapes(features, hidden, experts).items():
            setattr(self, name, nnx.Param(moe.initial(rngs.params(), shape, param_dtype)))
        settings: dict[str, Any] = {"activation": activation, "dtype": dtype, "param_dtype": param_dtype}
        settings["quantize"] = self.quantize = quantize
        self.shared = GatedMLP(features, shared_hidden, **settings, rngs=rngs) if shared_hidden else None
        self.top, self.scoring, self.renormalize = top, scoring, renormalize
        self.activation, self.dtype = activation, dtype

    def __call__(self, x: jax.Array, mask: jax.Array | None = None, *, return_losses: bool = False) -> Any:
        kernels = [getattr(self, name)[...] for name in moe.KERNELS]
        return moe.mixture(self, x, mask, kernels, self.shared, return_losses)


def mlp_fallback_reason(mlp: Any) -> str | None:
    if reason := parts_fallback_reason(mlp, "gate", "up", "down"):
        return reason
    return (
        None
        if getattr(mlp.gate, "quantize", None) == mlp.quantize
        else "its layers are not quantized as it is"
    )


def parts_fallback_reason(module: Any, *names: str) -> str | None:
    """Why one op that reads just the kernels of these parts would not do what calling them does."""
    first = getattr(module, names[0])
    for name in names:
        layer = getattr(module, name)
        if (
            original_class(type(layer)) not in (Linear, nnx.Linear)
            or layer.use_bias
            or linear.fallback_reason(layer)
        ):
            return f"its {name} is not a plain Linear with no bias"
        if getattr(layer, "quantize", None) != getattr(first, "quantize", None):
            return f"its {name} is not quantized as its {names[0]} is"
    return None


TWINS: dict[type, type] = {
    nnx.RMSNorm: RMSNorm,
    nnx.LayerNorm: LayerNorm,
    nnx.Linear: Linear,
    nnx.LinearGeneral: LinearGeneral,
    nnx.LoRALinear: LoRALinear,
    nnx.MultiHeadAttention: MultiHeadAttention,
}
