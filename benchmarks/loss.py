"""The output head and its loss, with gradients, against XLA on whole logits. Needs about 17 GiB."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax

from benchmarks.harness import Row, check, race
from shunter import ops

TOKENS, FEATURES, VOCABULARY = 16384, 2048, 128256


def _stock(hidden: jax.Array, table: jax.Array, labels: jax.Array) -> jax.Array:
    logits = (hidden @ table.astype(hidden.dtype).T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def run() -> Iterator[Row]:
    keys = jax.random.split(jax.random.key(0), 3)
    args = (
        jax.random.normal(keys[0], (TOKENS, FEATURES), jnp.bfloat16),
        jax.random.normal(keys[1], (VOCABULARY, FEATURES)) * 0.02,
        jax.random.randint(keys[2], (TOKENS,), 0, VOCABULARY),
    )
    ours, peer = (
        jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*args).compile()
        for loss in (functools.partial(ops.linear_cross_entropy, implementation="cutlass"), _stock)
    )
    check(ours(*args), peer(*args), 1e-2)
    times = race({"ours": lambda: ours(*args), "peer": lambda: peer(*args)}, rounds=9, milliseconds=120)
    name, flops = "Head and loss with gradients", 6 * TOKENS * FEATURES * VOCABULARY
    yield Row(name, times["ours"], times["peer"], "XLA", target=1.15, flops=flops)

    used, stock = (step.memory_analysis().temp_size_in_bytes / 2**30 for step in (ours, peer))  # type: ignore[union-attr]
    note = f"XLA takes {stock:.2f} GiB"
    yield Row(
        f"{name}, temporary memory", used, 2.0, "limit", unit="GiB", target=1.0, at_most=True, note=note
    )
