"""What the tests of `fuse` share."""

import collections
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import shunter
from benchmarks import hand_written
from shunter.runtime import records
from tests.support.numerics import normal

SMALL = hand_written.Shape(2, 16, 4, 2, 8, 24, 50, jnp.float32)


def drawn(shapes):
    """Parameters for a hand-written model, with gains that are not all 1."""
    leaves, tree = jax.tree.flatten(shapes)
    return tree.unflatten(
        (x.ndim == 1) + normal(i, x.shape, scale=min(x.shape) ** -0.5) for i, x in enumerate(leaves)
    )


def traced_rows(fused, *args):
    """What `explain` would list under "fusions", without the time that compiling takes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", shunter.FallbackWarning)
        equations = jax.make_jaxpr(fused)(*args).eqns
    marks = (
        mark for equation in equations for mark in records.records_in(str(equation.source_info.name_stack))
    )
    return [row for mark in dict.fromkeys(marks) if isinstance(mark, records.Fusions) for row in mark.rows]


def counts(fused, *args):
    return collections.Counter(row.op for row in traced_rows(fused, *args) if row.fused)


def reasons(fused, *args):
    return " ".join(row.reason for row in traced_rows(fused, *args) if not row.fused)


def assert_equal(plain, fused, *args, tolerance=2e-5):
    """In values, and in the gradients of every float argument for a random cotangent."""
    leaves, tree = jax.tree.flatten(args)
    trained = [i for i, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.floating)]

    def with_gradients(fn, leaves):
        def of_floats(floats):
            given = dict(zip(trained, floats, strict=True))
            return fn(*tree.unflatten(given.get(i, leaf) for i, leaf in enumerate(leaves)))

        out, pull_back = jax.vjp(of_floats, [leaves[i] for i in trained])
        return out, *pull_back(jax.tree.map(lambda x: jnp.zeros_like(x) + normal(99, x.shape, x.dtype), out))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", shunter.FallbackWarning)
        wanted, found = jax.jit(lambda leaves: [with_gradients(fn, leaves) for fn in (plain, fused)])(leaves)
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, wanted)
    for actual, expected in zip(found, wanted, strict=True):
        actual, expected = (
            [np.asarray(x, np.float64) for x in jax.tree.leaves(xs)] for xs in (actual, expected)
        )
        largest = max(map(np.linalg.norm, expected))
        assert np.isfinite(largest)
        for number, (one, other) in enumerate(zip(actual, expected, strict=True)):
            # A gradient that is zero but for rounding has no scale of its own.
            error = np.linalg.norm(one - other) / max(np.linalg.norm(other), 0.02 * largest, 1e-30)
            assert error <= tolerance, f"array {number}: error {error:.3g} > {tolerance}"
