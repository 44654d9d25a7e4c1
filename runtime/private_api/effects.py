"""Effects of our own: where they may appear, how often they run, and in what order."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax

from shunter.runtime.private_api.patching import patch


def allow_effect(kind: type, *, ordered: bool) -> None:
    """Lets equations with this effect be lowered, on any number of devices, under any transformation."""
    from jax._src import effects

    effects.lowerable_effects.add_type(kind)
    effects.control_flow_allowed_effects.add_type(kind)
    effects.remat_allowed_effects.add_type(kind)
    effects.custom_derivatives_allowed_effects.add_type(kind)
    effects.partial_eval_kept_effects.add_type(kind)
    if ordered:
        effects.ordered_effects.add_type(kind)
        effects.shardable_ordered_effects.add_type(kind)


def never_recompute(primitive: Any) -> None:
    """Under `jax_remat3`, which repeats effects too, saves the primitive's results."""
    from jax._src.interpreters import remat

    def save(_: Any, *args: Any, **params: Any) -> Any:
        results = primitive.bind(*args, **params)
        if jax.__version_info__ < (0, 12):
            return results, lambda *_: results
        return results, results, lambda saved, *_: saved

    remat.rules[primitive] = save


def has_mapped_condition(
    axis: Any, dims: Sequence[int | None], *, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, **_: Any
) -> bool:
    """Whether the entries of a `vmap` may leave a `while` at different times, given its operands' `dims`."""
    from jax._src.interpreters.batching import batch_jaxpr

    mapped, start = [dim is not None for dim in dims], len(dims) - len(body_jaxpr.out_avals)
    carry, before = mapped[start:], None
    while carry != before:
        before, after = carry, batch_jaxpr(body_jaxpr, axis, mapped[cond_nconsts:start] + carry, False)[1]
        carry = list(map(operator.or_, before, after))
    return batch_jaxpr(cond_jaxpr, axis, mapped[:cond_nconsts] + carry, False)[1][0]


def order_by_device(effect: Any) -> None:
    """JAX starts no program with an ordered effect until the last has ended, which leaves the device idle.

    A device runs its programs in order anyway. So for `effect`, only a change of devices waits.
    """
    from jax._src.dispatch import RuntimeTokenSet

    @functools.cache
    def ready(devices: tuple[Any, ...]) -> Any:
        return RuntimeTokenSet().get_token_input(effect, list(devices))

    @patch(RuntimeTokenSet, "get_token_input", reads=("self", "eff", "devices"))
    def token_input(after_waiting: Any, self: Any, eff: Any, devices: Any) -> Any:
        last = self.current_tokens.get(eff) if eff is effect else None
        if last is not None and tuple(last._buf.sharding._device_assignment) == tuple(devices):
            return ready(tuple(devices))
        return after_waiting(self, eff, devices)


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
