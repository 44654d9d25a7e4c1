"""LoRA for any NNX model. It is plain Flax: a layer keeps its class and its kernel, and gains an adapter."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from shunter.layers.ops.fp8 import reference as fp8
from shunter.runtime.intercept import calls
from shunter.runtime.intercept.paths import Globs, joined

type Factors = tuple[jax.Array, jax.Array]  # `a @ b` is added to a kernel.

_LAYERS = nnx.Linear, nnx.LinearGeneral


class Adapter(nnx.Module):
    """Its parameters have the names and shapes of `nnx.LoRA`'s, and start as PEFT's do."""

    def __init__(self, inputs: int, outputs: int, rank: int, scale: float, rngs: nnx.Rngs) -> None:
        bound = inputs**-0.5
        self.lora_a = nnx.LoRAParam(
            jax.random.uniform(rngs.params(), (inputs, rank), jnp.float32, -bound, bound)
        )
        self.lora_b = nnx.LoRAParam(jnp.zeros((rank, outputs), jnp.float32))
        self.scale = scale


def lora[M: nnx.Module](
    model: M,
    rank: int = 16,
    *,
    alpha: float | None = None,
    only: str | Iterable[str] | None = None,
    base_dtype: DTypeLike | None = None,
    rngs: nnx.Rngs,
) -> M:
    """Returns `model` with a LoRA adapter on each `nnx.Linear` and `nnx.LinearGeneral`.

    A layer then adds `alpha / rank * x @ lora_a @ lora_b` to its result. The two are `nnx.LoRAParam`s, in
    float32: differentiate and optimize with respect to that type alone, and the base stays frozen. The
    result shares the base's variables with `model`. `swap` may come before or after.

    Args:
        alpha: By default twice the rank.
        only: Globs over module paths, as for `swap`. By default every such layer.
        base_dtype: What to store the base's matrices as. With `jnp.float8_e4m3fn`, each linear layer's kernel
            is rounded to that with a scale of its own, and the other matrices to bfloat16.

    Raises:
        ValueError: A glob matches no such layer, there is none, or one has an adapter already.

    Example:
        >>> model = lora(nnx.Linear(8, 4, rngs=nnx.Rngs(0)), rank=2, rngs=nnx.Rngs(1))
        >>> [leaf.shape for leaf in jax.tree.leaves(nnx.state(model, nnx.LoRAParam))]
        [(8, 2), (2, 4)]
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"lora takes an NNX module, and got a {type(model).__name__}.")
    if rank < 1 or not (alpha is None or 0 < alpha < math.inf):
        raise ValueError(f"lora needs a rank and an alpha above 0, and got {rank} and {alpha}.")
    model = calls.copied(model)
    layers: dict[Any, Any] = {
        path: module for path, module in nnx.iter_modules(model) if isinstance(module, _LAYERS)
    }
    if not layers:
        raise ValueError("The model has no nnx.Linear or nnx.LinearGeneral, so lora has nothing to adapt.")
    lineages = {path: [path[:depth] for depth in range(len(path) + 1)] for path in layers}
    globs = Globs("*" if only is None else only)
    globs.require_matches(each for lineage in lineages.values() for each in lineage)
    for path, layer in layers.items():
        if not any(map(globs.matches, lineages[path])):
            continue
        if hasattr(layer, "lora") or getattr(layer, "batch_axis", None):
            problem = "has an adapter already" if hasattr(layer, "lora") else "has a batch of kernels"
            raise ValueError(f"{joined(path) or 'The layer'} {problem}. Leave it out with `only`.")
        shape, inputs = layer.kernel.shape, len(_axes(layer))
        scale = (2 * rank if alpha is None else alpha) / rank
        layer.lora = nnx.data(
            Adapter(math.prod(shape[:inputs]), math.prod(shape[inputs:]), rank, scale, rngs)
        )
    if base_dtype is not None:
        _store_base(model, jnp.dtype(base_dtype))
    for layer in layers.values():
        is_changed = _has_adapter(layer) or hasattr(layer, "kernel_scale")
        if is_changed and not calls.has_override(type(layer), _call):
            object.__setattr__(layer, "__class__", calls.overridden(type(layer), _call))
    return model


def _store_base(model: nnx.Module, dtype: jnp.dtype) -> None:
    if dtype not in (jnp.float32, jnp.bfloat16, jnp.float16, fp8.VALUES):
        raise ValueError(f"base_dtype is {dtype.name}. Choose bfloat16, float16, float32 or float8_e4m3fn.")
    made: dict[int, tuple[Any, nnx.Variable, Any]] = {}  # So that what is tied stays tied.
    holders = [
        (module, name, held) for _, module in nnx.iter_modules(model) for name, held in vars(module).items()
    ]
    # A kernel that another kind of layer shares cannot have a scale.
    unscaled = {
        id(held) for module, name, held in holders if name != "kernel" or not isinstance(module, _LAYERS)
    }
    for module, name, held in holders:
        if type(held) is not nnx.Param or held.ndim < 2 or name == "bias" or hasattr(module, "kernel_scale"):
            continue
        if id(held) not in made:
            if dtype == fp8.VALUES and id(held) not in unscaled:
                values, scale = fp8.quantize(held[...], dtype, through=jnp.bfloat16)[0]
                made[id(held)] = held, held.copy(value=values), nnx.Variable(scale)
            else:
                values = held[...].astype(jnp.bfloat16 if dtype == fp8.VALUES else dtype)
                made[id(held)] = held, held.copy(value=values), None
        _, stored, kernel_scale = made[id(held)]
        setattr(module, name, stored)
        if kernel_scale is not None:
            module.kernel_scale = kernel_scale  # type: ignore[attr-defined]


def _has_adapter(layer: Any) -> bool:
    return isinstance(getattr(layer, "lora", None), Adapter)


def kernel_of(layer: Any) -> jax.Array:
    """The layer's kernel, however it is stored. An FP8 scale is a power of two, so this rounds nothing."""
    if not hasattr(layer, "kernel_scale"):
        return layer.kernel[...]
    return layer.kernel[...].astype(jnp.bfloat16) * layer.kernel_scale[...].astype(jnp.bfloat16)


def factors_of(layer: Any) -> Factors | None:
    if not _has_adapter(layer):
        return None
    return layer.lora.lora_a[...], layer.lora.lora_b[...] * layer.lora.scale


def factors_side_by_side(layers: Sequence[Any]) -> Factors | None:
    """Those of one layer that has these layers' kernels side by side."""
    found = [factors_of(layer) for layer in layers]
    if not (firsts := [factors[0] for factors in found if factors]):
        return None
    seconds = (
        factors[1] if factors else jnp.zeros((0, layer.out_features), jnp.float32)
        for factors, layer in zip(found, layers, strict=True)
    )
    return jnp.concatenate(firsts, 1), jax.scipy.linalg.block_diag(*seconds)


def plus_adapter(y: jax.Array, x: jax.Array, factors: Factors | None) -> jax.Array:
    """`y + x @ a @ b`, in the dtype of `y`."""
    if factors is None:
        return y
    x, a, b = (array.astype(y.dtype) for array in (x, *factors))
    return y + (x @ a @ b).reshape(y.shape)


def _axes(layer: Any) -> tuple[int, ...]:
    return layer.axis if isinstance(layer, nnx.LinearGeneral) else (-1,)


def _call(inner: Callable[..., jax.Array], layer: Any, inputs: Any, *args: Any, **kwargs: Any) -> jax.Array:
    base = layer
    if hasattr(layer, "kernel_scale"):
        vars(base := copy.copy(layer)).update(kernel=kernel_of(layer))
    y, x = inner(base, inputs, *args, **kwargs), jnp.asarray(inputs)
    axes = sorted(axis % x.ndim for axis in _axes(layer))
    kept = x.ndim - len(axes)
    x = jnp.moveaxis(x, axes, range(kept, x.ndim))
    return plus_adapter(y, x.reshape(*x.shape[:kept], math.prod(x.shape[kept:])), factors_of(layer))
