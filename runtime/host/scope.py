"""The surroundings in which a user's function runs. Its JAX work goes to a CPU device of its own."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import set_current_trace

from shunter.runtime import private_api
from shunter.runtime.host import deadlocks, values
from shunter.runtime.private_api import side_device
from shunter.runtime.private_api.patches.waits import thread


def _on_side_device(x: Any) -> Any:
    if not isinstance(x, jax.Array) or x.sharding.device_set == {side_device()}:
        return x
    if values.is_key(x.dtype):
        return jax.random.wrap_key_data(_on_side_device(jax.random.key_data(x)), impl=jax.random.key_impl(x))
    thread.caller.before_read(x)
    return jax.device_put(np.asarray(x), side_device()) if x.committed else x


_moving_trace = private_api.eager_trace_that_maps(_on_side_device)


def in_callback() -> bool:
    return thread.caller is not None


def run(caller: deadlocks.Caller, function: Callable[..., Any], *args: Any) -> Any:
    outer = thread.caller
    thread.caller = outer or caller
    try:
        with jax.default_device(side_device()), set_current_trace(_moving_trace):
            if jax.sharding.get_abstract_mesh().empty:
                return function(*args)
            with private_api.no_mesh():
                return function(*args)
    finally:
        thread.caller = outer
