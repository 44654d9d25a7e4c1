"""The one way in which a function of JAX's is replaced.

`host_memory`, `compiler_options`, `scan_hoisting` and `effects.order_by_device` use it, when their feature is
first used. A patch lasts as long as the process, so each must pass on untouched what is not its own.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax


def patch(owner: Any, name: str, *, reads: tuple[str, ...]) -> Callable[[Callable[..., Any]], None]:
    """Decorates `wrapper(original, *args, **kwargs)`, which then stands in for `owner.name`.

    `reads` are the parameters that the wrapper relies on: the leading positional ones in order, then any that
    are keyword-only. On a JAX that has moved one this raises, where the wrapper might silently do nothing.
    """
    original: Any = getattr(owner, name, None)
    if original is None or not _takes(original, reads):
        raise RuntimeError(
            f"This feature of shunter wraps {owner.__name__}.{name}({', '.join(reads)}), which jax "
            f"{jax.__version__} does not have. Upgrade shunter, or install a jax that it supports: "
            "`pip check` names the range."
        )

    def install(wrapper: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, patched)

    return install


def _takes(function: Callable[..., Any], names: tuple[str, ...]) -> bool:
    parameters = inspect.signature(function).parameters
    by_keyword = {name for name, found in parameters.items() if found.kind is found.KEYWORD_ONLY}
    leading = [name for name in names if name not in by_keyword]
    return list(parameters)[: len(leading)] == leading
