"""A record lives as long as a program that carries it, and no longer."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shunter
from shunter.runtime import records

X = np.ones((2, 8), np.float32)


def much_later():
    for number in range(records._LATEST):
        records.mark(records.Module(f"other {number}"))
    gc.collect()


def make_step(name):
    """The module is marked while tracing, and the region and the callback while lowering."""

    def inner(x):
        return jnp.sin(shunter.host.call(np.negative, x, x))

    def step(x):
        with records.module_scope(name):
            return shunter.place("host")(inner)(x)

    inner.__name__ = name
    return jax.jit(step)


def kinds_in(text):
    return {type(record).__name__ for record in records.records_in(text)}


def test_records_last_while_their_program_does_and_then_go():
    step = make_step("short_lived")
    with ThreadPoolExecutor() as pool:  # The programs that one thread lowers share an MLIR context.
        lowered = pool.submit(step.lower, X).result()
    much_later()
    text = lowered.compile().as_text()
    assert kinds_in(text) == {"Module", "Region", "Callback"}
    watched = [weakref.ref(r) for r in records.records_in(text) if "short_lived" in repr(r)]
    callbacks = len(records.callbacks)

    del step, lowered
    much_later()
    assert {type(ref()) for ref in watched} == {type(None)}
    assert len(records.callbacks) < callbacks


def test_a_compiled_program_outlives_its_function():
    compiled = make_step("compiled").lower(X).compile()
    gc.collect()
    assert kinds_in(compiled.as_text()) == {"Module", "Region", "Callback"}


@pytest.mark.parametrize("kept", [True, False])
def test_what_the_partitioner_decides_lasts_as_long_as_the_compiled_program(kept):
    op = shunter.kernel(jnp.sin, rule="... -> ...")
    op.register("other", lambda x: jnp.sin(x))
    rows = jax.device_put(X, jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "x"), jax.P("x")))
    compiled = jax.jit(lambda x: op(x)).lower(rows).compile()
    text = compiled.as_text()
    if not kept:
        del compiled
    much_later()
    assert {record.shard_shapes for record in records.records_in(text)} == (
        {("float32[1,8]",)} if kept else set()
    )
