"""Notices a library that has replaced JAX's functions while a model runs, as qwix does for LoRA.

Such an interceptor changes a matmul according to the module that is running, and brings in that module's
state. A kernel would go round it, and a cached trace would serve every layer with the first one's adapter.
So while one is in place, ops run as plain JAX in their caller's trace, and modules run their own code.
"""

import os
from typing import Any

import jax
import jax.numpy as jnp

# What the ops stand in for. Not all of JAX: a shim that brings back an old name must not cost the kernels.
_WATCHED = (
    (jax.lax, ("dot_general", "dot", "ragged_dot", "ragged_dot_general", "rsqrt")),
    (jnp, ("dot", "matmul", "einsum", "tensordot")),
    (jax.nn, ("dot_product_attention", "softmax", "log_softmax", "silu", "gelu", "relu")),
)
# From code too, since `jax.__file__` differs from it where the source was compiled in another folder.
_JAX = os.path.dirname(jax.devices.__code__.co_filename) + os.sep


def reason() -> str | None:
    """Names a function that is replaced at this moment, if one is."""
    for module, names in _WATCHED:
        for name in names:
            if not _is_jaxs(getattr(module, name)):
                return f"a library such as qwix is intercepting {module.__name__}.{name}"
    return None


def _is_jaxs(function: Any) -> bool:
    """By its code, which qwix replaces in place. A copy kept from our import might be a patched one."""
    if type(function).__module__.startswith(("jax.", "jaxlib.")):  # Under `jit` or `custom_jvp`.
        return _is_jaxs(function.__wrapped__)
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename.startswith(_JAX)
