"""Callbacks that reach for the step which runs them. A script, since a mistake here hangs its process."""

import faulthandler
import pickle
import queue
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np

from shunter import host
from shunter.runtime.host import deadlocks

PATIENCE = 300
ON_CPU = jax.default_backend() == "cpu"
QUEUE = 1 << 18  # Floats, given SHUNTER_TAP_QUEUE_MIB=1.
X = jnp.ones((256, 256))  # Large enough that a CPU runs the step on a thread of its own.

READS = {
    **{read.__name__: read for read in (float, int, bool, complex, str, repr, np.array, np.asarray)},
    "item": lambda x: x.item(),
    "tolist": lambda x: x.tolist(),
    "format": lambda x: f"{x:.2f}",
    "pickle": pickle.dumps,
    "memoryview": memoryview,
    "dlpack": lambda x: x.__dlpack__(),
    "address": lambda x: x.unsafe_buffer_pointer(),
    "shard": lambda x: float(x.addressable_shards[0].data),
    "block": lambda x: x.block_until_ready(),
    "block a tree": lambda x: jax.block_until_ready([X, x]),
    "device_get": jax.device_get,
    "device_put": jax.device_put,
    "op": lambda x: x + 1,
    "constant": lambda x: jax.jit(lambda: x + 1)(),
}


def error_of(fn, *args):
    try:
        fn(*args)
    except RuntimeError as error:
        return str(error)
    return ""


def by_call(fn, x):
    return host.call(lambda x: fn() or x, x, x)


def by_fill(fn, x):
    return host.fill(lambda out, x: fn() or np.copyto(out, x), x, x)


def by_tap(fn, x):
    host.tap(lambda _: fn(), jnp.full(QUEUE, x))
    return host.tap(lambda _: None, x)  # Waits for room.


def every_read_of_the_steps_own_result_raises(by):
    results, errors = queue.Queue(), {}

    def reach():
        result = results.get(timeout=PATIENCE)
        errors.update({name: error_of(read, result) for name, read in READS.items()})

    results.put(result := jax.jit(lambda x: by(reach, (x @ x).max()))(X))
    host.flush()
    assert result == 256
    assert [name for name in READS if "still not computed" not in errors[name]] == []


def a_tap_reads_the_result_of_a_slow_step_that_is_not_waiting_for_it():
    results, seen = queue.Queue(), []

    def slowly(x):
        if ON_CPU:
            return by_call(lambda: time.sleep(10 * deadlocks.PATIENCE_SECONDS), (x @ x).max())
        large = jnp.full((8192, 8192), x[0, 0] / 8192)
        return jnp.linalg.matrix_power(large, 1 << 127).max() * 0 + 256

    step = jax.jit(lambda x: slowly(host.tap(lambda _: seen.append(float(results.get(timeout=PATIENCE))), x)))
    results.put(step(X))
    host.flush()
    assert seen == [256]


def a_long_callback_reads_finished_arrays():
    seen = []

    def slow():
        time.sleep(3 * deadlocks.PATIENCE_SECONDS)
        seen.extend([np.asarray(X).sum(), float(jax.jit(lambda: X.sum())())])

    for by in by_call, by_fill, by_tap:
        jax.block_until_ready(jax.jit(by, static_argnums=0)(slow, X[0, 0]))
    host.flush()
    assert seen == [256 * 256] * 6


def a_program_on_the_steps_own_device_raises_or_finishes():
    errors = []
    compiled = jax.jit(jnp.sum).lower(X).compile()
    placed = jax.jit(jnp.sum, out_shardings=X.sharding)
    launches = [lambda: compiled(X), lambda: placed(np.ones(2, "f4"))]
    for launch in launches * 2:  # JAX now has a fast path for each.
        launch()
    step = jax.jit(lambda x: by_call(lambda: errors.extend(map(error_of, launches)), x @ x / 256))
    x = X
    for _ in range(100):  # More than XLA lets be in flight.
        x = step(x)
    assert x[0, 0] == 1
    assert ["starts a program" in error if ON_CPU else not error for error in errors] == [True] * 200


def a_tap_inside_a_callback_arrives():
    seen = []
    inner = jax.jit(lambda: host.tap(lambda x: seen.append(x[0]), jnp.ones(QUEUE))[0])
    for by in by_call, by_tap, by_call:
        jax.block_until_ready(jax.jit(by, static_argnums=0)(lambda: inner() and None, X[0, 0]))
        host.tap(seen.append, 2)
    host.flush()
    assert sorted(seen) == [1, 1, 1, 2, 2, 2]


def leave_a_step_running_from_another_thread():
    def step(x):
        late = by_call(lambda: time.sleep(1), x @ x)
        host.tap(lambda _: print("The last tap came, from a thread that had ended."), late)

    thread = threading.Thread(target=jax.jit(step), args=(X,))
    thread.start()
    thread.join()


faulthandler.dump_traceback_later(PATIENCE if ON_CPU else 90, exit=True)
deadlocks.PATIENCE_SECONDS = 0.05
if ON_CPU:  # On a GPU, a step returns its result only after its calls have run and its taps have room.
    for way in by_call, by_fill, by_tap:
        every_read_of_the_steps_own_result_raises(way)
a_tap_reads_the_result_of_a_slow_step_that_is_not_waiting_for_it()
deadlocks.PATIENCE_SECONDS = 0.2
a_long_callback_reads_finished_arrays()
a_program_on_the_steps_own_device_raises_or_finishes()
a_tap_inside_a_callback_arrives()
leave_a_step_running_from_another_thread()
