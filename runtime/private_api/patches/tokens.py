"""The tokens by which JAX orders programs with effects, and waits for them."""

import functools
import threading
from collections.abc import Iterator
from typing import Any

import jax

from shunter.runtime.private_api.backends import side_device
from shunter.runtime.private_api.host_effects import ORDERED
from shunter.runtime.private_api.patches.installing import Change, around
from shunter.runtime.private_api.patches.probes import probe, scalar

# For each device, the token of the last program with effects that a thread other than the main one started.
of_other_threads: dict[Any, Any] = {}


@functools.cache
def _ready_token(devices: tuple[Any, ...]) -> Any:
    from jax._src.dispatch import RuntimeTokenSet

    return RuntimeTokenSet().get_token_input(ORDERED, list(devices))


def order_by_device() -> Iterator[Change]:
    """A device runs its programs in order anyway. So for our effect, only a change of devices waits."""
    from jax._src.dispatch import RuntimeTokenSet

    def token_input(stock: Any, tokens: Any, effect: Any, devices: Any) -> Any:
        last = tokens.current_tokens.get(effect) if effect is ORDERED else None
        if last is not None and tuple(last._buf.sharding._device_assignment) == tuple(devices):
            return _ready_token(tuple(devices))
        return stock(tokens, effect, devices)

    yield RuntimeTokenSet, "get_token_input", around(token_input)


def second_step_takes_a_ready_token() -> bool:
    _ready_token.cache_clear()
    step = jax.jit(lambda x: probe(x, ORDERED))
    step(step(scalar()))
    return _ready_token.cache_info().misses > 0


def share_tokens() -> Iterator[Change]:
    from jax._src.dispatch import RuntimeTokenSet

    def remember(stock: Any, tokens: Any, device: Any, token: Any) -> None:
        if threading.current_thread() is not threading.main_thread():
            of_other_threads[device] = token
        stock(tokens, device, token)

    yield RuntimeTokenSet, "set_output_runtime_token", around(remember)


def tokens_are_shared() -> bool:
    of_other_threads.clear()
    jax.jit(lambda x: probe(x))(scalar())
    return of_other_threads.pop(side_device(), None) is not None
