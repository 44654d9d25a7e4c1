"""Host calls, taps and the CPU AdamW, against JAX's callbacks and torch. Needs about 3 GiB."""

import concurrent.futures
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from benchmarks.harness import Row, check, race
from shunter import host
from shunter.runtime.host import adamw

LARGE = 256 << 20
CHAIN = 20
STRIDE = 1 << 20
PARAMETERS = 1 << 27
STOCK = "pure_callback"

_threads = concurrent.futures.ThreadPoolExecutor(8)


def _copy(out: np.ndarray, x: np.ndarray) -> np.ndarray:
    """One core copies more slowly than the link, so eight share the work."""
    list(_threads.map(np.copyto, np.split(out, 8), np.split(x, 8)))
    return out


def _sample(out: np.ndarray, x: np.ndarray) -> None:
    out[::STRIDE] = x[::STRIDE]


def _timed(x: jax.Array, rounds: int, **functions: Callable[..., jax.Array]) -> dict[str, float]:
    calls = {name: functools.partial(jax.jit(function), x) for name, function in functions.items()}
    for name, call in calls.items():
        every = STRIDE if name == "link" else 1
        check(call()[::every], x[::every], 0)
    # Enough large calls in a turn that its first does not decide it.
    return race(calls, rounds=rounds, milliseconds=200 if x.nbytes == LARGE else 40)


def _calls() -> Iterator[Row]:
    def ours(x: jax.Array) -> jax.Array:
        return host.call(lambda x: x, x, x)

    def peer(x: jax.Array) -> jax.Array:
        """It only returns its argument, which is the least that it can do."""
        return jax.pure_callback(lambda x: x, x, x)

    times = _timed(jnp.ones(1), 7, ours=ours, peer=peer)
    yield Row("host.call, 4 bytes", times["ours"] * 1e3, times["peer"] * 1e3, STOCK, unit="µs", target=3)

    def chained(call: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
        return lambda x: functools.reduce(lambda x, _: call(x), range(CHAIN), x)

    times = _timed(jnp.ones(1), 5, ours=chained(ours), peer=chained(peer))
    each = [times[name] * 1e3 / CHAIN for name in ("ours", "peer")]
    yield Row(f"host.call, 4 bytes, each of {CHAIN} in one step", each[0], each[1], STOCK, unit="µs")

    times = _timed(
        jax.random.normal(jax.random.key(0), (LARGE // 4,)),
        3,
        link=lambda x: host.fill(_sample, x, x),
        fill=lambda x: host.fill(_copy, x, x),
        call=lambda x: host.call(lambda x: _copy(np.empty_like(x), x), x, x),
        peer=peer,
    )
    speeds = {name: 2 * LARGE / milliseconds / 1e6 for name, milliseconds in times.items()}
    for name, key, target, note in (
        ("host.fill, 256 MiB", "link", 30, "all of it crosses both ways; the host writes one value in 4 MiB"),
        ("host.fill, 256 MiB, with a copy on the host", "fill", None, "8 threads copy"),
        ("host.call, 256 MiB, returning a fresh copy", "call", 10, "8 threads copy"),
    ):
        yield Row(
            name, speeds[key], speeds["peer"], STOCK, "GB/s", higher_is_better=True, target=target, note=note
        )


def _taps() -> Iterator[Row]:
    def work(_: Any) -> None:
        until = time.perf_counter() + 0.002
        while time.perf_counter() < until:
            pass

    def chain(tap: Callable[[jax.Array], Any]) -> Callable[[], jax.Array]:
        @jax.jit
        def step(a: jax.Array) -> jax.Array:
            y = a
            for i in range(16):
                y = y @ a
                if i % 4 == 3:
                    tap(y[:1024])
            # XLA fails on a program whose only result is a matmul that `io_callback` also reads.
            return jax.lax.optimization_barrier(y)

        return lambda: step(a)

    a = jax.random.orthogonal(jax.random.key(0), 128).astype(jnp.bfloat16)
    a = jnp.kron(a[:64, :64] * 2**0.5, a)
    steps = {
        "ours": chain(lambda y: host.tap(work, y)),
        "plain": chain(lambda y: None),
        # Without the barrier, XLA fails as it fuses the slice with the callback.
        "stock": chain(lambda y: io_callback(work, None, jax.lax.optimization_barrier(y))),
    }
    check(steps["ours"](), steps["plain"](), 1e-2)
    times = race(steps, rounds=3, milliseconds=250)
    host.flush()
    name, note = "16 matmuls with 4 taps of 16 MiB", f"io_callback takes {times['stock']:.1f} ms"
    yield Row(name, times["ours"], times["plain"], "no tap", target=1.05, at_most=True, note=note)


def _adamw() -> Iterator[Row]:
    import torch

    weights = torch.nn.Parameter(torch.randn(PARAMETERS))
    weights.grad = torch.randn(PARAMETERS)
    optimizer = torch.optim.AdamW([weights], lr=1e-3, weight_decay=0.1, fused=True)

    @jax.jit(donate_argnums=0)
    def step(state: Any, gradient: jax.Array) -> Any:
        count, *arrays = state
        scalars = adamw.scalars(count + 1, learning_rate=1e-3, weight_decay=0.1)
        return count + 1, *adamw.step(scalars, gradient, *arrays)[:3]

    def ours() -> Any:
        nonlocal state
        state = step(state, gradient)
        return state

    with jax.default_device(jax.devices("cpu")[0]):
        gradient, start = jnp.array(weights.grad.numpy()), jnp.array(weights.detach().numpy())
        state = jnp.zeros((), jnp.int32), jnp.zeros_like(start), jnp.zeros_like(start), start + 0
        jax.block_until_ready(state)
        optimizer.step()
        check(ours()[3] - start, jnp.array(weights.detach().numpy()) - start, 1e-3)
        times = race({"ours": ours, "peer": optimizer.step}, milliseconds=100)
    rates = (PARAMETERS / times[name] / 1e6 for name in ("ours", "peer"))
    yield Row("CPU AdamW", *rates, "torch, fused", unit="10⁹ parameters/s", higher_is_better=True, target=1.0)


def run() -> Iterator[Row]:
    yield from _calls()
    yield from _taps()
    yield from _adamw()
