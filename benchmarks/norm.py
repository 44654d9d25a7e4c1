"""The norms and RoPE, both passes, against XLA."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness import Row, check, race
from shunter import ops


def _normal(seed: int, shape: tuple[int, ...], dtype: Any = jnp.bfloat16) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def _rms_norm(x: jax.Array, scale: jax.Array, residual: jax.Array, implementation: str) -> Any:
    return ops.rms_norm(x, scale, residual=residual, implementation=implementation)


def _row(
    name: str,
    op: Callable[..., Any],
    args: tuple[Any, ...],
    *,
    trained: int,
    tensors: int,
    target: float | None = None,
) -> Row:
    """Times `op` with gradients for its first `trained` arguments. Ours moves `tensors` as big as `x`."""

    @functools.partial(jax.jit, static_argnums=0)
    def both_passes(implementation: str, args: tuple[Any, ...], cotangent: Any) -> Any:
        def fn(*leading: jax.Array) -> Any:
            return op(*leading, *args[trained:], implementation=implementation)

        out, pull_back = jax.vjp(fn, *args[:trained])
        # In a model, other layers lie between the passes and keep XLA from fusing one into the other.
        out, cotangent = jax.lax.optimization_barrier((out, cotangent))
        return out, pull_back(cotangent)

    shapes, tree = jax.tree.flatten(jax.eval_shape(functools.partial(op, implementation="xla"), *args))
    cotangent = tree.unflatten(_normal(10 + i, shape.shape) for i, shape in enumerate(shapes))
    ours, peer = (functools.partial(both_passes, backend, args, cotangent) for backend in ("cutlass", "xla"))
    check(ours(), peer(), 1e-2)
    times = race({"ours": ours, "peer": peer})
    return Row(name, times["ours"], times["peer"], "XLA", target=target, bytes_moved=tensors * args[0].nbytes)


def run() -> Iterator[Row]:
    for rows, features in ((65536, 2048), (16384, 8192)):
        x, scale, size = (
            _normal(0, (rows, features)),
            _normal(1, (features,), jnp.float32),
            f"{rows} × {features}",
        )
        # The residual's gradient is the same array as that of x.
        yield _row(
            f"RMSNorm with residual, {size}",
            _rms_norm,
            (x, scale, _normal(2, x.shape)),
            trained=2,
            tensors=8,
            target=1.2,
        )
        yield _row(f"LayerNorm, {size}", ops.layer_norm, (x, scale, scale[::-1]), trained=3, tensors=5)
    angles = _normal(1, (16, 4096, 32), jnp.float32)
    args = _normal(0, (16, 4096, 32, 64)), jnp.cos(angles), jnp.sin(angles)
    yield _row("Rotary embedding, 65536 × 32 × 64", ops.rotary, args, trained=1, tensors=4)
