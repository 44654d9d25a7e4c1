"""`shunter.verify`."""

from typing import Any

from flax import linen, nnx

from shunter.layers.swap.api import module_api
from shunter.layers.verify import linen_layers, nnx_layers
from shunter.layers.verify.report import Verification


def verify[M: nnx.Module | linen.Module](
    model: M, swapped: M, /, *args: Any, tolerance: float | None = None, quiet: bool = False, **kwargs: Any
) -> Verification:
    """Compares a model with its swapped form, layer by layer, in values and gradients, and prints a table.

    Each swapped layer runs in both forms on the inputs that the stock model gives it, and a random
    cotangent is pulled back to its inputs and parameters. Then the whole models are compared in the same
    way. Neither model is changed. Flax's attention dropout is turned off, since a kernel draws other bits.

    Args:
        model: An NNX or a Linen module.
        swapped: What `swap` made of it.
        *args: The model's inputs. For Linen they are the arguments of `apply`, and if the variables are
            left out, they are made from a seed.
        tolerance: The error allowed in an array, in relative norm. By default it fits the dtype.
        quiet: Whether to print nothing.
        **kwargs: More of the model's inputs. `method="name"` calls that method in place of `__call__`.

    Returns:
        A report with `ok`, `first_difference` (a path, or `None`) and `layers`.
    """
    if module_api(model, "verify") is not module_api(swapped, "verify"):
        raise TypeError("One model is NNX and the other is Linen. Pass a model and what `swap` made of it.")
    check_layers: Any = nnx_layers.verify if isinstance(model, nnx.Module) else linen_layers.verify
    report = Verification(tuple(check_layers(model, swapped, args, kwargs, tolerance).values()))
    whole = next(layer for layer in report.layers if not layer.path)
    if report.ok and whole.value is None:
        raise ValueError(
            "The model returned no array, so there is nothing to compare. Name a `method=` that does."
        )
    if not quiet:
        print(report)
    return report
