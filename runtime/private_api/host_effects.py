"""The effects of taps and host calls, which JAX is told to accept under any transformation."""

from jax._src import effects
from jax.extend import core


class _Effect(core.Effect):
    def __repr__(self) -> str:
        return type(self).__name__


class OrderedHost(_Effect):
    pass


class Host(_Effect):
    pass


ORDERED, UNORDERED = OrderedHost(), Host()

effects.lowerable_effects.add_type(_Effect)
effects.control_flow_allowed_effects.add_type(_Effect)
effects.remat_allowed_effects.add_type(_Effect)
effects.custom_derivatives_allowed_effects.add_type(_Effect)
effects.partial_eval_kept_effects.add_type(_Effect)
effects.ordered_effects.add_type(OrderedHost)
effects.shardable_ordered_effects.add_type(OrderedHost)


def effects_of(effect: core.Effect | None) -> core.Effects:
    # After one call, a `Compiled` with ordered effects alone takes a fast path that drops their token.
    return core.no_effects if effect is None else frozenset([effect, UNORDERED])
