"""What the self-checks make their tiny programs from."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import mlir

from shunter.runtime.private_api.backends import side_device
from shunter.runtime.private_api.host_effects import UNORDERED, effects_of


def _lower(ctx: Any, *, effect: core.Effect, while_lowering: Callable[[Any], Any]) -> list[Any]:
    while_lowering(ctx)
    ctx.set_tokens_out(ctx.tokens_in)
    return []


probe_p = core.Primitive("shunter_probe")
probe_p.multiple_results = True
probe_p.def_effectful_abstract_eval(lambda *, effect, **_: ([], effects_of(effect)))
mlir.register_lowering(probe_p, _lower, cacheable=False)


def probe(x: Any, effect: core.Effect = UNORDERED, while_lowering: Callable[[Any], Any] = id) -> Any:
    """Returns `x`. It has a tap's effect, and does nothing."""
    probe_p.bind(effect=effect, while_lowering=while_lowering)
    return x


def scalar() -> jax.Array:
    """A number on a device that no program of the user's waits for."""
    return jax.device_put(np.float32(0), side_device())
