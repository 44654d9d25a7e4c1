"""How often effects run, and how to wait for them."""

from typing import Any

import jax
from jax._src import dispatch


def never_recompute(primitive: Any) -> None:
    """Under `jax_remat3`, which repeats effects too, saves the primitive's results."""
    from jax._src.interpreters import remat

    def save(_: Any, *args: Any, **params: Any) -> Any:
        results = primitive.bind(*args, **params)
        if jax.__version_info__ < (0, 12):
            return results, lambda *_: results
        return results, results, lambda saved, *_: saved

    remat.rules[primitive] = save


def take_effect_tokens() -> list[Any]:
    """What `jax.effects_barrier` would wait for. That stops at a failed token, and keeps it for ever."""
    held = dispatch.runtime_tokens
    tokens = [*held.current_tokens.values(), *held.output_runtime_tokens.values()]
    held.clear()
    return tokens


def forget_effect_order() -> None:
    """This thread's next program with ordered effects will not wait for its last."""
    dispatch.runtime_tokens.current_tokens = {}
