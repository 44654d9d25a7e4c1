"""Ops whose backend runs in NumPy: XLA cannot partition it, nor JAX batch or differentiate it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

import shunter

MESH_TYPES = {
    "auto": (AxisType.Auto, AxisType.Auto),
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}


def make_mesh(kind="auto", shape=(4, 2)):
    return jax.make_mesh(shape, ("data", "tensor"), MESH_TYPES[kind])


def put(array, mesh, *spec):
    return jax.device_put(array, jax.NamedSharding(mesh, jax.P(*spec)))


def collectives_in(compiled):
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return sorted(re.findall(rf" ({kinds})(?:-start)?\(", compiled.as_text()))


def in_numpy(function, shapes, *arrays):
    return jax.pure_callback(lambda *arrays: function(*map(np.asarray, arrays)), shapes, *arrays)


def project(x, w):
    return jnp.einsum("...k,kn->...n", jnp.tanh(x), w)


class Projection:
    """`project` as an op. `seen` holds the name and the operands' shapes of each pass that has run."""

    def __init__(self, vjp=True, residuals="... k, k n", split="k n", **settings):
        self.seen = set()
        self.op = shunter.kernel(project, rule="... k, k n -> ... n", split=split)
        if vjp:
            settings |= {"vjp": (self.fwd, self.bwd), "residuals": residuals}
        self.op.register("numpy", lambda x, w: self.run("forward", x, w)[0], **settings)

    def run(self, name, x, w):
        def compute(x, w):
            self.seen.add((name, x.shape, w.shape))
            return np.tanh(x) @ w, np.tanh(x)

        shapes = [jax.ShapeDtypeStruct(shape, x.dtype) for shape in ((*x.shape[:-1], w.shape[1]), x.shape)]
        return in_numpy(compute, shapes, x, w)

    def fwd(self, x, w):
        out, squashed = self.run("fwd", x, w)
        return out, (squashed, w)

    def bwd(self, residuals, cotangent):
        def compute(squashed, w, cotangent):
            self.seen.add(("bwd", squashed.shape, w.shape))
            rows = tuple(range(squashed.ndim - 1))
            return cotangent @ w.T * (1 - squashed**2), np.tensordot(squashed, cotangent, (rows, rows))

        return in_numpy(
            compute, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in residuals], *residuals, cotangent
        )

    def passes(self):
        return {name for name, *_ in self.seen}

    def shards(self):
        return {tuple(shapes) for _, *shapes in self.seen}


def pulled_back(fn, weights):
    """The value and gradients of `fn` under the fixed cotangent `weights`, which may be on any mesh."""

    def loss(*args):
        out = fn(*args)
        return (out * weights).sum(), out

    return jax.grad(loss, (0, 1), has_aux=True)
