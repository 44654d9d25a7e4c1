"""How often effects run, and how to wait for them."""

from typing import Any

import jax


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
    from jax._src.dispatch import runtime_tokens

    tokens = [*runtime_tokens.current_tokens.values(), *runtime_tokens.output_runtime_tokens.values()]
    runtime_tokens.clear()
    return tokens


def forget_effect_order() -> None:
    """This thread's next program with ordered effects will not wait for its last."""
    from jax._src.dispatch import runtime_tokens

    runtime_tokens.current_tokens = {}
