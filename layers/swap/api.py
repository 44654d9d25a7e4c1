"""`shunter.swap`."""

from collections.abc import Iterable, Mapping

from flax import linen, nnx

from shunter.layers.modules.linear import check_quantize
from shunter.layers.swap import linen_calls, nnx_graph
from shunter.layers.swap.plan import Plan, Rule
from shunter.runtime.intercept.paths import Globs


def swap[M: nnx.Module | linen.Module](
    model: M,
    *,
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] | None = None,
    rules: Mapping[type, Rule] | None = None,
    quantize: str | None = None,
) -> M:
    """Returns the model with its attention, norms and linear layers on fused kernels.

    The result has the same parameters at the same paths, and `model` keeps its classes. An NNX result shares
    its variables and `Rngs` with `model`, and has another tree structure: swap before `tx.init`.

    Args:
        model: An NNX or a Linen module.
        only: Globs over module paths, such as `"layers/*/attention"`. Only the modules that match, and
            those inside them, are swapped.
        skip: Globs for the modules to leave as they are, with those inside them.
        rules: `{Class: fn}`. `fn(module, *args, **kwargs)` takes the place of the class's `__call__`.
            In Linen it does so in `apply`, and `init` runs the class's own.
        quantize: `"fp8"` runs the swapped linear layers in FP8. A rule that has a keyword-only `quantize`
            is given it too.

    Raises:
        ValueError: A glob matches nothing. A Linen model raises this when it is first run. So does
            any model whose rule leaves a parameter unused.

    Example:
        >>> model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.RMSNorm(4, rngs=nnx.Rngs(0)))
        >>> isinstance(swap(model).layers[1], shunter.nnx.RMSNorm)
        True
    """
    api = module_api(model, "swap")
    check_quantize(quantize)
    for cls, rule in (rules or {}).items():
        if not (isinstance(cls, type) and issubclass(cls, nnx.Module | linen.Module) and callable(rule)):
            raise TypeError(
                f"`rules` maps a module's class to a function, as in {{MyNorm: my_rule}}, and has "
                f"{cls!r}: {rule!r}."
            )
    plan = Plan(
        only=None if only is None else Globs(only),
        skip=None if skip is None else Globs(skip),
        rules=frozenset((cls, rule) for cls, rule in (rules or {}).items() if issubclass(cls, api)),
        quantize=quantize,
    )
    if isinstance(model, nnx.Module):
        return nnx_graph.swap(model, plan)
    return linen_calls.swap(model, plan)  # type: ignore[type-var]


def module_api(model: object, function: str) -> type:
    """Returns `nnx.Module` or `linen.Module`, whichever `model` is."""
    for api in (nnx.Module, linen.Module):
        if isinstance(model, api):
            return api
    if isinstance(model, type):
        found, fix = f"the class {model.__name__}", "Build the module first."
    elif isinstance(getattr(model, "module", None), linen.Module):
        found, fix = f"a {type(model).__name__}", "Pass its `.module`."
    else:
        found, fix = (
            f"a {type(model).__name__}",
            "Pass the module itself, and not its variables or a function.",
        )
    raise TypeError(f"{function} takes a Flax NNX or Linen module, and was given {found}. {fix}")
