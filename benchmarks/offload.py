"""AdamW with its state on the host: streamed through the GPU, and computed on the host's cores."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.experimental.compute_on import compute_on

import shunter
from benchmarks.harness import Row, check, race

HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
SHAPE = (4096, 8192)
LEAVES = 30  # 1.007e9 parameters.
ADAMW = optax.adamw(1e-3)


def _to(space: jax.memory.Space, state: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.device_put(leaf, space) if leaf.ndim else leaf, state)


def _by_hand(gradients: Any, state: Any, params: Any) -> Any:
    updates, state = ADAMW.update(gradients, _to(DEVICE, state), params)
    return updates, _to(HOST, state)


def _on_host(gradients: Any, state: Any, params: Any) -> Any:
    spaces = (DEVICE, jax.tree.map(lambda leaf: HOST if leaf.ndim else DEVICE, state))

    @compute_on(compute_type="device_host", out_memory_spaces=spaces)
    def update(gradients: Any, state: Any, params: Any) -> Any:
        return ADAMW.update(gradients, _to(DEVICE, state), params)

    return update(gradients, state, params)


def _random(seed: int, leaves: int) -> list[jax.Array]:
    return [jax.random.normal(key, SHAPE) for key in jax.random.split(jax.random.key(seed), leaves)]


def _compiled(update: Callable[..., Any], *args: Any) -> jax.stages.Compiled:
    def step(params: Any, state: Any, gradients: Any) -> Any:
        updates, state = update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1)).lower(*args).compile()


def _check(update: Callable[..., Any]) -> None:
    def trained(update: Callable[..., Any], init: Callable[..., Any]) -> Any:
        start, params = _random(0, 2), _random(0, 2)
        state = init(params)
        step = _compiled(update, params, state, params)
        for seed in (1, 2):
            params, state = step(params, state, _random(seed, 2))
        return jax.tree.map(jnp.subtract, params, start)

    check(trained(update, shunter.offload(ADAMW).init), trained(ADAMW.update, ADAMW.init), 1e-3)


def rates(updates: dict[str, Callable[..., Any]], leaves: int) -> tuple[dict[str, float], dict[str, float]]:
    """Each update's 10⁹ parameters a second and GiB of working memory. They take turns on one state."""
    params, gradients = _random(0, leaves), _random(1, leaves)
    carried = [params, shunter.offload(ADAMW).init(params)]
    steps = {name: _compiled(update, *carried, gradients) for name, update in updates.items()}

    def call(step: jax.stages.Compiled) -> Any:
        carried[:] = step(*carried, gradients)
        return carried

    times = race({name: functools.partial(call, step) for name, step in steps.items()}, rounds=3)
    sizes: dict[str, Any] = {name: step.memory_analysis() for name, step in steps.items()}
    return (
        {name: leaves * SHAPE[0] * SHAPE[1] / time / 1e6 for name, time in times.items()},
        {name: size.temp_size_in_bytes / 2**30 for name, size in sizes.items()},
    )


def _loss(params: list[jax.Array], x: jax.Array) -> jax.Array:
    for weights in params:
        weights = weights.astype(x.dtype) / 64
        x += jnp.tanh(x @ weights) @ weights.T / len(params)
    return jnp.mean(jnp.square(x.astype(jnp.float32)))


def step_times(leaves: int, tokens: int) -> dict[str, float]:
    """A whole step, with its update left to run beside the backward pass, and made to wait for that."""
    tx, x = shunter.offload(ADAMW), jax.random.normal(jax.random.key(2), (tokens, SHAPE[0]), jnp.bfloat16)
    carried = [params := _random(0, leaves), tx.init(params)]

    def contender(wait: Callable[[Any], Any]) -> Callable[[], Any]:
        def update(x: jax.Array, state: Any, params: Any) -> Any:
            return tx.update(wait(jax.grad(_loss)(params, x)), state, params)

        def call() -> Any:
            carried[:] = step(*carried, x)
            return carried

        step = _compiled(update, *carried, x)
        return call

    return race(
        {"beside": contender(lambda x: x), "after": contender(jax.lax.optimization_barrier)}, rounds=3
    )


def link_rate() -> float:
    """The 10⁹ parameters a second that the link allows, with 8 bytes going each way for each."""
    near = jnp.ones((8, *SHAPE))
    far = jax.device_put(near, HOST)
    swap = jax.jit(lambda near, far: (jax.device_put(near, HOST), jax.device_put(far, DEVICE)))
    return near.nbytes / 8 / race({"link": lambda: swap(near, far)}, rounds=3)["link"] / 1e6


def run(leaves: int = LEAVES, tokens: int = 8192) -> Iterator[Row]:
    streamed = shunter.offload(ADAMW).update
    _check(streamed)
    rate, memory = rates({"ours": streamed, "peer": _by_hand}, leaves)
    speed = functools.partial(Row, unit="G parameters/s", higher_is_better=True)
    yield speed(
        "offload(adamw)",
        rate["ours"],
        rate["peer"],
        "moments moved by hand",
        target=1.3,
        note=f"this machine's link allows {link_rate():.2f}",
    )
    yield Row(
        "offload(adamw), working memory", memory["ours"], 1.0, "1 GiB", "GiB", target=1.0, at_most=True,
        note=f"by hand: {memory['peer']:.1f} GiB",
    )  # fmt: skip

    times = step_times(leaves, tokens)
    yield Row(
        "A step with offload(adamw)", times["beside"], times["after"], "the update after the backward pass"
    )

    native = shunter.host_adamw(1e-3).update
    _check(native)
    # A quarter of the size, since the peer takes two seconds for each 10⁹.
    rate, _ = rates({"ours": native, "peer": _on_host}, leaves // 4)
    yield speed("host_adamw", rate["ours"], rate["peer"], 'compute_on("device_host")', target=5.0)
